"""Rules for reductions and losses. Over the split axis, each device reduces its own piece first."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_strategy.parallel.placement import Decline
from npu_strategy.parallel.rules.call import Call, axes_of, result
from npu_strategy.parallel.rules.elementwise import Apply, along, leader, pointwise
from npu_strategy.parallel.split import Split, copy_to_first, use, wrap
from npu_strategy.parallel.transfers import gather

_Across = Callable[[Call, Split, list[int], bool], Any]
HALF = (torch.float16, torch.bfloat16)


def reduction(across: _Across, position: int = 1, keepdim_position: int = 2) -> Apply:
    """`across` reduces over axes that include the split one."""
    elsewhere = along(position)

    def apply(call: Call) -> Any:
        x = call.input
        axes = axes_of(call.get(position, "dim", call.kwargs.get("axis")), x.ndim)
        if x.cut.axis not in axes:
            return elsewhere(call)
        keepdim = call.get(keepdim_position, "keepdim", call.kwargs.get("keepdims", False))
        return across(call, x, axes, keepdim)

    return apply


def partials(x: Split, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """Each piece reduced with `keepdim`, side by side on the first device."""
    return gather([reduce(piece) for piece in use(x)], x.cut.resized([1] * len(x.pieces)))


def _total(call: Call, x: Split, axes: list[int], keepdim: bool) -> Tensor:
    dtype = wide = call.kwargs.get("dtype")
    is_mean = call.func.__name__ == "mean"
    if (dtype or x.dtype) in HALF or (is_mean and not x.dtype.is_floating_point):
        # Asking torch gives autocast its say, and refuses the mean of integers.
        dtype = call.func(x.pieces[0].new_zeros(1), dtype=dtype).dtype
        wide = torch.float32 if dtype in HALF else dtype
    total = partials(x, lambda p: p.sum(axes, True, dtype=wide)).sum(axes, keepdim, dtype=wide)
    if is_mean:
        total = total / math.prod(x.shape[axis] for axis in axes)
    return total if dtype is None else total.to(dtype)


def _in_two_rounds(reduce: Callable[..., Tensor]) -> _Across:
    def across(call: Call, x: Split, axes: list[int], keepdim: bool) -> Tensor:
        # Ties share the gradient equally, which two rounds would not keep.
        if torch.is_grad_enabled() and x.pieces[0].requires_grad:
            raise Decline
        return reduce(partials(x, lambda piece: reduce(piece, axes, True)), axes, keepdim)

    return across


total = reduction(_total)
any_, all_ = (reduction(_in_two_rounds(reduce)) for reduce in (torch.any, torch.all))
amax, amin = (reduction(_in_two_rounds(reduce)) for reduce in (torch.amax, torch.amin))


def extreme(of_all: Apply) -> Apply:
    """`max` and `min` take another tensor, an axis, or nothing."""
    with_indices = along(1)

    def apply(call: Call) -> Any:
        if isinstance(call.get(1, "other"), Tensor):
            return pointwise(call)
        return (of_all if len(call.args) == 1 and not call.kwargs else with_indices)(call)

    return apply


def _norm(call: Call, x: Split, axes: list[int], keepdim: bool) -> Tensor:
    order, dtype = call.get(1, "ord", 2), call.kwargs.get("dtype")
    if not 1 <= order < math.inf:
        raise Decline
    norm = partial(torch.linalg.vector_norm, ord=order, dim=axes)
    total: Tensor = norm(partials(x, partial(norm, keepdim=True, dtype=dtype)), keepdim=keepdim)
    return total


def _spread(call: Call, x: Split, axes: list[int], keepdim: bool) -> Tensor:
    correction = call.kwargs.get("correction")
    correction = int(call.get(2, "unbiased", True)) if correction is None else correction
    count = math.prod(x.shape[axis] for axis in axes) - correction
    if count <= 0 or x.dtype in HALF or not x.dtype.is_floating_point:
        raise Decline
    with call.mode:
        centred = x - x.mean(axes, True)
        if call.func.__name__ == "var":
            return centred.square().sum(axes, keepdim) / count
        # Unlike a square root, a norm has the gradient at zero that `std` has.
        deviation: Tensor = torch.linalg.vector_norm(centred, 2, axes, keepdim) / math.sqrt(count)
        return deviation


vector_norm, spread = reduction(_norm, 2, 3), reduction(_spread, 1, 3)


def _take_reduction(call: Call) -> str:
    """Make the call give a loss for each element, and return the reduction that it asked for."""
    asked: str = call.kwargs["reduction"]
    is_legacy = any(call.kwargs.get(name) is not None for name in ("size_average", "reduce"))
    if is_legacy or asked not in ("none", "mean", "sum", "batchmean"):
        raise Decline
    call.kwargs = {**call.kwargs, "reduction": "none"}
    return asked


def pointwise_loss(call: Call) -> Any:
    name, asked = call.func.__name__, _take_reduction(call)
    # Only binary cross entropy leaves its weights out of the mean's divisor.
    has_weights = call.kwargs.get("weight") is not None and not name.startswith("binary")
    is_usual = asked != ("mean" if name == "kl_div" else "batchmean")
    if call.args[0].shape != call.args[1].shape or has_weights or not is_usual:
        raise Decline
    losses = pointwise(call)
    with call.mode:
        if asked == "batchmean":
            return losses.sum() / len(losses)
        return losses if asked == "none" else getattr(losses, asked)()


def class_loss(call: Call) -> Any:
    """`cross_entropy` and `nll_loss`, whose mean is over the weights of the targets that count."""
    x, target, asked = call.input, call.args[1], _take_reduction(call)
    if x.ndim < 2 or x.cut.axis == 1 or asked == "batchmean":
        raise Decline
    axis, has_classes = max(x.cut.axis - 1, 0), target.ndim == x.ndim - 1
    if target.shape != ((x.shape[0], *x.shape[2:]) if has_classes else x.shape):
        raise Decline
    targets = call.placement.pieces(target, x.cut.along(axis) if has_classes else x.cut)
    losses = result(call.run_columns(x.cut, [use(x), targets], call.placement.copies), x, axis)
    weight = call.kwargs["weight"]
    with call.mode:
        if asked != "mean" or not has_classes:
            return losses if asked == "none" else getattr(losses, asked)()
        counts = target != call.kwargs["ignore_index"]
        if weight is not None:
            counts = weight[target.long() * counts].float() * counts
        wide = torch.float32 if losses.dtype in HALF else losses.dtype
        return (losses.sum(dtype=wide) / counts.sum()).to(losses.dtype)


def ctc_loss(call: Call) -> Any:
    x, targets, asked = leader(call.args[:1]), call.args[1], _take_reduction(call)
    if x.ndim != 3 or x.cut.axis != 1 or x.cut.blocks > 1 or asked == "batchmean":
        raise Decline
    # The function reads the lengths on the host in any case.
    lengths = [torch.as_tensor(n).cpu() for n in map(copy_to_first, call.args[2:4])]
    if any(n.shape != (x.shape[1],) for n in lengths):
        raise Decline
    cut = x.cut.along(0)
    by_piece = [n.split([size for size in cut.sizes if size]) for n in lengths]
    if targets.ndim == 1:  # All the samples' targets are joined.
        cut = cut.resized([int(n.sum()) for n in by_piece[1]])
    if cut.ranks != x.cut.ranks:
        raise Decline
    columns = [use(x), call.placement.pieces(targets, cut), *by_piece]
    losses = wrap(call.run_columns(x.cut, columns, call.placement.copies), x.cut.along(0))
    with call.mode:
        if asked == "mean":
            return (losses / lengths[1].clamp(min=1).to(losses)).mean()
        return losses if asked == "none" else losses.sum()
