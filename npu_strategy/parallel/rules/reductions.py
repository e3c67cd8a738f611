"""Rules for reductions and losses. Over the split axis, each device reduces its own piece first."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_strategy.parallel.placement import Decline
from npu_strategy.parallel.rules.call import Apply, Call, axes_of, result
from npu_strategy.parallel.rules.elementwise import along, pointwise
from npu_strategy.parallel.split import Split, copy_to_first, use, wrap
from npu_strategy.parallel.transfers import gather

_Across = Callable[[Call, Split, list[int], bool], Any]
HALF = (torch.float16, torch.bfloat16)


def reduction(across: _Across, up_to_dim: str = "input dim", after_dim: str = "keepdim") -> Apply:
    """Make the rule for a reduction.

    Args:
        across: Reduces over axes that include the split one. It gets the call, the input, the axes
            and `keepdim`. Over other axes, each device simply reduces its piece.
        up_to_dim: The function's parameters, up to `dim`.
        after_dim: The parameters that follow, up to `keepdim`.
    """
    elsewhere = along(up_to_dim)

    def apply(call: Call) -> Any:
        x, given = call.input, call.bind(f"{up_to_dim} {after_dim}")
        axes = axes_of(given.get("dim", given.get("axis")), x.ndim)
        if x.cut.axis not in axes:
            return elsewhere(call)
        return across(call, x, axes, given.get("keepdim", given.get("keepdims", False)))

    return apply


def partials(x: Split, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """Reduce each piece, with `keepdim`, and put the results side by side on the first device."""
    return gather([reduce(piece) for piece in use(x)], x.cut.resized([1] * len(x.pieces)))


def _needs_gradient(x: Split) -> bool:
    return torch.is_grad_enabled() and x.pieces[0].requires_grad


def _total(call: Call, x: Split, axes: list[int], keepdim: bool, is_mean: bool = False) -> Tensor:
    """Sum or average across the devices. Half precision is summed in float32, as on one."""
    dtype = wide = call.kwargs.get("dtype")
    if (dtype or x.dtype) in HALF or (is_mean and not x.dtype.is_floating_point):
        # Asking torch gives autocast its say, and refuses the mean of integers.
        dtype = call.func(x.pieces[0].new_zeros(1), dtype=dtype).dtype
        wide = torch.float32 if dtype in HALF else dtype
    total = partials(x, lambda p: p.sum(axes, True, dtype=wide)).sum(axes, keepdim, dtype=wide)
    if is_mean:
        total = total / math.prod(x.shape[axis] for axis in axes)
    return total if dtype is None else total.to(dtype)


def _in_two_rounds(reduce: Callable[..., Tensor]) -> _Across:
    """Make an `across` for a reduction that can be applied again to its own partial results."""

    def across(call: Call, x: Split, axes: list[int], keepdim: bool) -> Tensor:
        # Ties share the gradient equally, which two rounds would not keep.
        if _needs_gradient(x):
            raise Decline
        return reduce(partials(x, lambda piece: reduce(piece, axes, True)), axes, keepdim)

    return across


total, mean = reduction(_total), reduction(partial(_total, is_mean=True))
any_, all_ = (reduction(_in_two_rounds(reduce)) for reduce in (torch.any, torch.all))
amax, amin = (reduction(_in_two_rounds(reduce)) for reduce in (torch.amax, torch.amin))


def extreme(of_all: Apply) -> Apply:
    """Make the rule for `max` or `min`, which takes another tensor, an axis, or nothing."""
    with_indices = along()

    def apply(call: Call) -> Any:
        if isinstance(call.bind("input other").get("other"), Tensor):
            return pointwise(call)
        return (of_all if len(call.args) == 1 and not call.kwargs else with_indices)(call)

    return apply


def _norm(call: Call, x: Split, axes: list[int], keepdim: bool) -> Tensor:
    """Take the norm of the pieces' norms, which is the whole's for a finite order from 1 up."""
    order, dtype = call.bind("x ord").get("ord", 2), call.kwargs.get("dtype")
    if not 1 <= order < math.inf:
        raise Decline
    if order != 1 and _needs_gradient(x):
        # The derivatives of a piece's norm divide by a power of it, and one piece may be all zeros
        # or tiny where the whole is not.
        if order != 2 or not x.dtype.is_floating_point:
            raise Decline
        return _root_of_squares(x, axes, keepdim, dtype)
    norm = partial(torch.linalg.vector_norm, ord=order, dim=axes)
    total: Tensor = norm(partials(x, partial(norm, keepdim=True, dtype=dtype)), keepdim=keepdim)
    return total


def _root_of_squares(x: Split, axes: list[int], keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    """Compute the Euclidean norm across the devices. Half precision is squared in float32."""
    result_dtype = x.dtype
    if dtype is not None or x.dtype in HALF:  # Asking torch gives autocast its say.
        result_dtype = torch.linalg.vector_norm(x.pieces[0].new_zeros(1), dtype=dtype).dtype
    wide = torch.promote_types(result_dtype, torch.float32)
    squares = partials(x, lambda piece: piece.to(wide).square().sum(axes, True)).sum(axes, keepdim)
    # At zero a norm's gradient is zero, where a square root's is infinite.
    return torch.where(squares != 0, squares, squares.detach()).sqrt().to(result_dtype)


def _spread(call: Call, x: Split, axes: list[int], keepdim: bool, is_variance: bool) -> Tensor:
    """Compute a variance or a standard deviation across the devices, from the whole's mean."""
    given = call.bind("input dim unbiased")
    if (correction := given.get("correction")) is None:
        correction = int(given.get("unbiased", True))
    count = math.prod(x.shape[axis] for axis in axes) - correction
    if count <= 0 or 0 in x.shape or x.dtype in HALF or not x.dtype.is_floating_point:
        raise Decline
    # The backward pass of `std` reads the very tensor that it returned, and the steps below do not.
    if not is_variance and _needs_gradient(x):
        raise Decline
    with call.mode:
        centred = x - x.mean(axes, True)
        # This takes out the first mean's rounding, so that a constant has a spread of exactly zero.
        centred = centred - centred.detach().mean(axes, True)
        # Dividing first keeps the squares from overflowing where the result does not.
        centred = centred / math.sqrt(count)
        if is_variance:
            return centred.square().sum(axes, keepdim)
        # A deviation's square may still be out of range, so the largest one is scaled to 1.
        scale = centred.abs().amax(axes, True).clamp(min=torch.finfo(x.dtype).tiny)
        deviation: Tensor = torch.linalg.vector_norm(centred / scale, 2, axes, True) * scale
        return deviation if keepdim else deviation.squeeze(axes)


vector_norm = reduction(_norm, "x ord dim")
var = reduction(partial(_spread, is_variance=True), after_dim="unbiased keepdim")
std = reduction(partial(_spread, is_variance=False), after_dim="unbiased keepdim")


def _take_reduction(call: Call) -> str:
    """Make the call give a loss for each element, and return the reduction that it asked for."""
    asked: str = call.kwargs["reduction"]
    is_legacy = any(call.kwargs.get(name) is not None for name in ("size_average", "reduce"))
    if is_legacy or asked not in ("none", "mean", "sum", "batchmean"):
        raise Decline
    call.kwargs = {**call.kwargs, "reduction": "none"}
    return asked


def pointwise_loss(call: Call, mean: str = "mean", takes_weight: bool = False) -> Any:
    """Run a loss that is computed for each element, and reduce it as asked.

    Args:
        call: A loss from `torch.nn.functional`.
        mean: The loss's usual way to average. The other makes it warn or raise, and is declined.
        takes_weight: Whether `weight` only scales the terms. Otherwise it changes the divisor too.
    """
    given, asked = call.bind("input target"), _take_reduction(call)
    if given["input"].shape != given["target"].shape or asked not in ("none", "sum", mean):
        raise Decline
    if given.get("weight") is not None and not takes_weight:
        raise Decline
    losses = pointwise(call)
    with call.mode:
        if asked == "batchmean":
            return losses.sum() / len(losses)
        return losses if asked == "none" else getattr(losses, asked)()


def class_loss(call: Call) -> Any:
    """Run `cross_entropy` or `nll_loss`, whose mean is over the weights of the counted targets."""
    x, target, asked = call.input, call.bind("input target")["target"], _take_reduction(call)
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
        labels = target.long()  # As bytes, 156 would equal the -100 that is ignored by default.
        counts = labels != call.kwargs["ignore_index"]
        if weight is not None:
            # An ignored target reads the first weight, which may be infinite, so it is not scaled.
            counts = weight[labels * counts].float().masked_fill(~counts, 0)
        wide = torch.float32 if losses.dtype in HALF else losses.dtype
        return (losses.sum(dtype=wide) / counts.sum()).to(losses.dtype)


def ctc_loss(call: Call) -> Any:
    """Run `ctc_loss`, whose input has its batch on axis 1."""
    given = call.bind("log_probs targets input_lengths target_lengths")
    x, targets, asked = call.input, given["targets"], _take_reduction(call)
    if x.ndim != 3 or x.cut.axis != 1 or x.cut.blocks > 1 or asked == "batchmean":
        raise Decline
    # The function reads the lengths on the host in any case.
    lengths = [given["input_lengths"], given["target_lengths"]]
    lengths = [torch.as_tensor(copy_to_first(n)).cpu() for n in lengths]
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
