"""Rules for functions that treat the split axis as a batch of independent problems."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from npu_strategy._tree import tensors_in
from npu_strategy.parallel.placement import Decline
from npu_strategy.parallel.rules import layouts, packed
from npu_strategy.parallel.rules.call import Apply, Call, axes_of, for_each_piece, result
from npu_strategy.parallel.split import Split, meta_of, use, wrap
from npu_strategy.parallel.transfers import Cut

# These keywords of the usual activations hold no tensor, and name no device.
_PLAIN_OPTIONS = frozenset({"approximate", "inplace", "negative_slope"})


def leader(tensors: Any) -> Split:
    """Return the split operand whose cut the others must follow, or decline if there is none.

    That is the largest, because cutting a small one again is cheaper. A sharded weight leads only
    other such tensors, since the batch's cut suits the functions that follow.
    """
    splits = [tensor for tensor in tensors if type(tensor) is Split]
    if len(splits) > 1:
        return max(
            splits, key=lambda x: (not x.cut.is_sharded, math.prod(x.shape), x.cut.is_forced)
        )
    if not splits:
        raise Decline
    return splits[0]


def _alike(args: Sequence[Any]) -> list[Any] | None:
    """Return the arguments' columns if they need no placing, as in most pointwise calls.

    That is so if each is a number, or is split just as the first is. Calls whose pieces may not
    show the result's order in memory are left to the general path.
    """
    x = args[0]
    if type(x) is not Split or (x.whole_meta is not None and x.cut.length == len(x.pieces)):
        return None
    columns: list[Any] = []
    for other in args:
        if type(other) in (int, float):
            columns.append(itertools.repeat(other))
        elif other is x or (
            type(other) is Split
            and other.cut == x.cut
            and other.shape == x.shape
            and (other.whole_meta is None or x.cut.length > len(x.pieces))
            and not layouts.is_expanded(other)
        ):
            columns.append(use(other))
        else:
            return None
    return columns


def pointwise(call: Call) -> Any:
    """Run a function whose tensor arguments all broadcast against one another."""
    if _PLAIN_OPTIONS.issuperset(call.kwargs) and (columns := _alike(call.args)):
        func = partial(call.func, **call.kwargs) if call.kwargs else call.func
        return result(for_each_piece(call.input.cut, func, columns), call.input)
    x = call.input if call.is_in_place else leader((*call.args, *call.kwargs.values()))
    if call.kwargs.get("device") is not None:
        if torch.device(call.kwargs["device"]) != x.device:
            raise Decline
        call.kwargs = {**call.kwargs, "device": None}
    from_end = x.cut.axis - x.ndim  # Broadcasting aligns the last axes.
    operands = []

    def place(tensor: Tensor, cut: Cut) -> Any:
        operands.append(tensor)
        return use(x) if tensor is x else call.broadcastable(tensor, cut, tensor.ndim + from_end)

    results = call.run_columns(x.cut, [], place)
    first = results[0]
    if first is NotImplemented:  # Python will now ask the operator's other operand.
        return first
    if first is x.pieces[0]:
        return x
    cut = x.cut.along(first.ndim + from_end)
    # In these two cases the pieces do not show the order in memory that one device would choose.
    if any(tensor is not x and layouts.is_expanded(tensor) for tensor in operands) or (
        cut.length == len(results) and layouts.needs_a_trial(call.func, operands, first, cut.axis)
    ):
        order = layouts.order_in_small(call.func, call.args, call.kwargs)
        return layouts.in_order(results, cut, order)
    return wrap(results, cut)


def where(call: Call) -> Any:
    """Run `where(condition, a, b)`. With one argument it gives indices, and is declined."""
    if len(call.args) + len(call.kwargs) != 3:
        raise Decline
    return pointwise(call)


def rows(own_axes: int | Callable[[Call], int]) -> Apply:
    """Make the rule for a function that works on the last `own_axes` axes of its input.

    Any earlier axis may be the split one. Other tensors are weights, which each device gets whole.
    """

    def apply(call: Call) -> Any:
        own = own_axes if isinstance(own_axes, int) else own_axes(call)
        x = call.split(call.args[0], range(call.args[0].ndim - own))
        return result(call.run(x, call.placement.copies), x)

    return apply


samples = rows(lambda call: max(call.args[0].ndim - 1, 1))
"""The rule for a function that takes only axis 0 for a batch, as `group_norm` does."""


def along(
    parameters: str = "input dim",
    default: Any = None,
    others: Literal["cut", "broadcast", "copied"] = "cut",
) -> Apply:
    """Make the rule for a function that works along some axes, and may drop them, as `softmax`.

    The rule declines if the split axis is among those axes.

    Args:
        parameters: The function's parameters, up to the one that names the axes.
        default: That parameter's default. None means all axes.
        others: Other tensors are `cut` as the input is, `broadcast` against it, or `copied` whole.
    """
    name = parameters.split()[-1]

    def apply(call: Call) -> Any:
        x, given = call.input, call.bind(parameters)
        axes = axes_of(given.get(name, given.get("axis", default)), x.ndim)
        if x.cut.axis in axes:
            raise Decline

        def place(tensor: Tensor, cut: Cut) -> Any:
            if others == "copied" or tensor.ndim == 0:
                return call.placement.copies(tensor, cut)
            if tensor.ndim != x.ndim:
                raise Decline
            if others == "broadcast":
                return call.broadcastable(tensor, cut, cut.axis)
            return call.placement.pieces(tensor, cut)

        results = call.run(x, place)
        first = results[0] if isinstance(results[0], Tensor) else results[0][0]
        dropped = sum(axis < x.cut.axis for axis in axes) if first.ndim < x.ndim else 0
        return result(results, x, x.cut.axis - dropped)

    return apply


def cast(call: Call) -> Any:
    """Run `to` or a relative. The split tensor may be the argument that only lends its dtype."""
    x, *rest = call.args
    if type(x) is Split and len(rest) == 1 and rest[0] is x.dtype and not call.kwargs:
        return x  # Models often cast to the dtype that a tensor already has.
    # A call on empty stand-ins shows which dtype and device the arguments ask for.
    args = [shell(arg, 0) for arg in call.args]
    if type(call.args[0]) is not Split:
        return call.func(*args, **call.kwargs)
    x, probe = call.input, call.func(*args, **call.kwargs)
    if not isinstance(probe, Tensor):  # `x.type()` gives a name.
        return probe
    if call.kwargs.get("memory_format", torch.preserve_format) != torch.preserve_format:
        raise Decline
    if probe is args[0]:
        return x
    if probe.device == x.device:
        return result([piece.to(probe.dtype, copy=True) for piece in use(x)], x)
    if not probe.is_cpu or not meta_of(x).is_contiguous():
        raise Decline
    # Each piece goes straight to the host, so the first device need not hold the whole.
    axis = x.cut.axis
    blocks = [piece.to("cpu", probe.dtype).unflatten(axis, (x.cut.blocks, -1)) for piece in use(x)]
    return torch.cat(blocks, axis + 1).reshape(x.shape).clone()


def shell(x: Any, *shape: int) -> Any:
    """Return an uninitialised plain tensor with the dtype and device of `x`, if `x` is split."""
    return torch.empty(shape, dtype=x.dtype, device=x.device) if type(x) is Split else x


def new_tensor(call: Call) -> Any:
    """Run `x.new_zeros(...)` or a relative, which reads only the dtype and device of `x`."""
    with call.mode:
        return call.func(shell(call.input, 0), *call.args[1:], **call.kwargs)


def new_filled(call: Call) -> Any:
    """Run `x.new_zeros(size)` or a relative, split as `x` is if `size` begins as its shape does.

    Such a tensor is usually about to be filled from split ones, which a whole one would gather.
    Either choice gives the same result.
    """
    x, rest = call.input, call.args[1:]
    size = rest[0] if len(rest) == 1 and isinstance(rest[0], list | tuple) else rest
    count = x.cut.axis + 1
    is_plain = call.kwargs.keys() <= {"dtype"} and all(type(n) is int and n > 0 for n in size)
    if not is_plain or len(size) <= count or tuple(size[:count]) != x.shape[:count]:
        return new_tensor(call)

    def make(piece: Tensor) -> Any:
        return call.func(piece, (*piece.shape[:count], *size[count:]), **call.kwargs)

    return layouts.in_order(for_each_piece(x.cut, make, [x.pieces]), x.cut, [*range(len(size))])


def matrices(call: Call) -> Any:
    """Run a function of matrices, whose operands' earlier axes broadcast against one another."""
    x = leader((*call.args, *call.kwargs.values()))
    if (from_end := x.cut.axis - x.ndim) >= -2:
        raise Decline

    def place(tensor: Tensor, cut: Cut) -> Any:
        return call.broadcastable(tensor, cut, tensor.ndim + from_end)

    results = call.run_columns(x.cut, [], place)
    return result(results, x, results[0].ndim + from_end)


def searchsorted(call: Call) -> Any:
    """Run `searchsorted`, with one sorted sequence for all the values or one for each row."""
    if len(call.args) != 2 or not isinstance(call.args[1], Tensor):
        raise Decline
    sequences, values = call.args
    if sequences.ndim == 1:
        x = leader([values])
        columns = [call.placement.copies(sequences, x.cut), use(x)]
        return result(call.run_columns(x.cut, columns, call.placement.copies), x)
    x = leader(call.args)
    operands = tensors_in((call.args, call.kwargs))
    if x.cut.axis == x.ndim - 1 or any(operand.ndim != x.ndim for operand in operands):
        raise Decline
    return result(call.run_columns(x.cut, [], call.placement.pieces), x)


def scatter_into_whole(call: Call) -> Any:
    """Run `whole.scatter_(dim, index, number)`, if the whole takes fewer bytes than a split index.

    Sparse attention makes its mask so. The devices write to their own rows, which are gathered.
    """
    if len(call.args) != 4 or call.kwargs:
        raise Decline
    whole, dim, index, number = call.args
    if type(index) is not Split or not isinstance(number, int | float) or whole.requires_grad:
        raise Decline
    if whole.ndim != index.ndim or 2 * whole.nbytes > index.shape.numel() * index.dtype.itemsize:
        raise Decline
    if index.cut.axis in axes_of(dim, whole.ndim):
        raise Decline
    columns = [call.placement.pieces(whole, index.cut), use(index)]
    written = for_each_piece(index.cut, lambda own, at: own.scatter(dim, at, number), columns)
    with call.mode:
        return whole.copy_(wrap(written, index.cut))


def concatenate(call: Call, stacks: bool = False) -> Any:
    """Run `cat`, or `stack` if `stacks`. Joining along the split axis makes more blocks."""
    given = call.bind("tensors dim")
    x = leader(tensors := given["tensors"])
    [axis] = axes_of(given.get("dim", given.get("axis", 0)), x.ndim + stacks)
    if not stacks:  # torch skips these, whatever the others' shape. Only their dtype counts.
        tensors = [t for t in tensors if t.shape != (0,) or t.dtype != x.dtype]
    if any(tensor.ndim != x.ndim for tensor in tensors):
        raise Decline
    if not stacks and packed.follow_one_another(tensors, axis):
        return packed.joined(tensors, axis)
    cuts, cut = [x.cut] * len(tensors), x.cut
    if stacks:
        cut = cut.along(cut.axis + (axis <= cut.axis))
    elif axis == cut.axis:
        cuts = [cut._replace(blocks=max(t.shape[axis] // sum(cut.sizes), 1)) for t in tensors]
        cut = cut._replace(blocks=sum(each.blocks for each in cuts))
    columns = [call.placement.pieces(*pair) for pair in zip(tensors, cuts, strict=True)]
    return wrap(for_each_piece(cut, lambda *row: call.func(row, axis), columns), cut)


def repeat(call: Call) -> Any:
    """Run `repeat` or `tile`. Repeating along the split axis makes more blocks."""
    x = call.input
    results = call.run(x, call.placement.copies)
    axis = x.cut.axis + results[0].ndim - x.ndim
    blocks = results[0].shape[axis] // x.cut.sizes[x.cut.ranks[0]]
    if not blocks:
        raise Decline
    return wrap(results, x.cut.along(axis)._replace(blocks=blocks))


def repeat_interleave(call: Call) -> Any:
    """Run `repeat_interleave` with one count for all. Repeated rows stay on their device."""
    x, given = call.input, call.bind("input repeats dim")
    times, dim = given.get("repeats"), given.get("dim")
    if dim is None or type(times) is not int or times < 1:
        raise Decline
    [axis] = axes_of(dim, x.ndim)
    sizes = tuple(size * times for size in x.cut.sizes) if axis == x.cut.axis else x.cut.sizes
    return wrap([p.repeat_interleave(times, axis) for p in use(x)], x.cut._replace(sizes=sizes))


def flip(call: Call) -> Any:
    """Run `flip` along other axes than the split one."""
    if len(call.args) > 2:  # The method takes its axes one by one, too.
        call.args = (call.args[0], call.args[1:])
    return along("input dims")(call)
