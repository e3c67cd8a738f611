"""Attention with dropout on pieces, with the mask that one device would have drawn.

Ascend's fused kernel cannot do that. It draws a mask for the samples that it is given, and its
backward draws that mask again from the seed alone, even if the forward pass was handed one. But its
draw is the very one that `dropout` makes for a tensor shaped like the scores: both call
`aclnnDropoutGenMaskV2`, and move the generator on by the same step. See
FlashAttentionKernelNpuOpApi.cpp and NativeDropoutKernelNpuOpApi.cpp in
https://github.com/Ascend/op-plugin/tree/517f2e7d/op_plugin/ops/opapi.

So the first device makes that draw, and each device attends with plain products and its part of the
mask. Ascend 950 draws inside the kernel instead, and other releases may differ too. A trial
therefore compares the two draws once, and where they differ the call runs on the first device.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu_strategy.parallel.placement import Decline
from npu_strategy.parallel.rules import layouts
from npu_strategy.parallel.rules.call import Call, for_each_piece
from npu_strategy.parallel.rules.packed import broadcasts_to
from npu_strategy.parallel.split import use
from npu_strategy.parallel.torch_internals import DisableTorchDispatch
from npu_strategy.parallel.transfers import Cut, npu, scatter

# The fused kernel needs no memory for the scores. Here the first device holds two numbers for each
# while it draws, and the devices keep a byte for each until the backward pass.
_MOST_SCORES = 2**28
# A device needs about 20 bytes for each score that it is working on, so it takes no more at once.
_MOST_AT_ONCE = 2**24
_TRIAL_RATE, _TRIAL_QUERIES, _TRIAL_KEYS = 0.5, 33, 7

Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""Runs one device's function on a query, a key and a value, at a rate of dropout."""

_result_dtypes: dict[Hashable, torch.dtype | None] = {}


@dataclass(frozen=True)
class Problem:
    """What one call asks of every piece. Tensors are `[batch, heads, sequence, size]`."""

    scale: float
    rate: float
    dtype: torch.dtype
    """The result's, to which the operands are rounded first."""
    ahead: int | None = None
    """If attention is causal, how many keys a query sees beyond the one at its own position."""

    def scores(self, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
        """Compute the scores in float32. `mask` is added, or is true where a key is seen."""
        scores = (query.float() * self.scale) @ key.float().mT
        if self.ahead is not None:
            everything = scores.new_ones(scores.shape[-2:], dtype=torch.bool)
            scores = scores.masked_fill(everything.triu(self.ahead + 1), -math.inf)
        if mask is None:
            return scores
        return scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask

    def weights(self, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
        """Compute the softmax of the scores. A query that sees no key gets zeros."""
        scores = self.scores(query, key, mask)
        if mask is None and (self.ahead or 0) >= 0:
            return scores.softmax(-1)
        is_blind = scores.detach().amax(-1, keepdim=True) == -math.inf
        return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)

    def statistics(self, query: Tensor, key: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Compute each query's highest score, and the sum that its softmax is divided by."""

        def side_by_side(query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
            scores = self.scores(query, key, mask)
            top = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
            return torch.cat([top, (scores - top).exp().sum(-1, keepdim=True)], -1)

        with torch.no_grad(), torch.autocast("npu", enabled=False):
            both = _in_parts(side_by_side, query, for_each_head(key, query), mask)
        return both[..., :1], both[..., 1:]


def _in_parts(function: Callable[..., Tensor], query: Tensor, key: Tensor, *others: Any) -> Tensor:
    """Call `function` on a few samples or heads at a time, and join its results."""
    batch, heads, queries, _ = query.shape
    if batch * heads == 1 or batch * heads * queries * key.shape[2] <= _MOST_AT_ONCE:
        return function(query, key, *others)
    axis = -4 if batch > 1 else -3

    def halves(tensor: Tensor | None) -> Sequence[Any]:
        if tensor is None or tensor.ndim < -axis or tensor.shape[axis] == 1:
            return tensor, tensor
        return tensor.chunk(2, axis)

    parts = zip(*map(halves, (query, key, *others)), strict=True)
    return torch.cat([_in_parts(function, *part) for part in parts], axis)


class _Attention(torch.autograd.Function):
    """Attention that computes its weights again in backward, and so need not keep them."""

    @staticmethod
    def forward(ctx: Any, problem: Problem, *tensors: Any) -> Any:
        query, key, value, mask, kept = tensors
        ctx.problem = problem
        ctx.save_for_backward(*tensors)
        with torch.autocast("npu", enabled=False):
            output = (problem.weights(query, key, mask) * kept) @ value.float()
        return (output / (1 - problem.rate)).to(problem.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        problem, (query, key, value, mask, kept) = ctx.problem, ctx.saved_tensors
        with torch.autocast("npu", enabled=False):
            weights = problem.weights(query, key, mask)
            gradient = gradient.float() / (1 - problem.rate)
            d_value = (weights * kept).mT @ gradient
            d_weights = (gradient @ value.float().mT) * kept
            d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True))
            d_query = (d_scores @ key.float()) * problem.scale
            d_key = (d_scores.mT @ query.float()) * problem.scale
        # Autograd casts each gradient to its operand's dtype, and sums a broadcast mask's.
        return None, d_query, d_key, d_value, d_scores if ctx.needs_input_grad[4] else None, None


def scaled_dot_product_attention(call: Call, given: dict[str, Any]) -> Any:
    """Run torch's attention with dropout, split along the batch. `given` has its arguments."""
    operands = query, key, value = given["query"], given["key"], given["value"]
    mask, is_causal = given.get("attn_mask"), bool(given.get("is_causal"))
    require_plain([each.shape for each in operands], given["dropout_p"])
    if key.shape[1] != query.shape[1] and not given.get("enable_gqa"):
        raise Decline
    scores = (*query.shape[:3], key.shape[2])
    if mask is not None and (is_causal or mask.ndim < 2 or not broadcasts_to(mask.shape, scores)):
        raise Decline
    if any(each is not None and each.device != query.device for each in (key, value, mask)):
        raise Decline
    mask_dtype = None if mask is None else mask.dtype
    fused = mask_dtype in (None, torch.bool)

    def on_one_device(query: Tensor, key: Tensor, value: Tensor, rate: float) -> Any:
        seen = mask_dtype and key.new_ones(query.shape[2], key.shape[2], dtype=mask_dtype)
        return call.func(query, key, value, seen, rate, is_causal)

    x = call.split(query, [0])
    backends = torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.math_sdp_enabled()
    dtype = result_dtype(("torch", mask_dtype, is_causal, backends), on_one_device, operands, fused)
    scale = query.shape[3] ** -0.5 if given.get("scale") is None else given["scale"]
    problem = Problem(scale, given["dropout_p"], dtype, 0 if is_causal else None)
    columns = [use(x), *(call.placement.pieces(each, x.cut) for each in (key, value))]
    columns.append(place_mask(call, mask, x.cut))
    # One device keeps no mask of the caller's for backward, so the caller may write to it. Nor do
    # torch's plain products keep the query or the key. They add a mask without rounding it.
    if mask is not None:
        is_cast = mask.is_floating_point() and torch.is_autocast_enabled("npu")
        copy = partial(Tensor.to, dtype=dtype if is_cast else mask.dtype, copy=True)
        columns[3] = for_each_piece(x.cut, copy, [columns[3]])
    fused &= dtype != torch.float32 or not (query.shape[3] % 4 or value.shape[3] % 4)
    if not fused:
        columns[:3] = [for_each_piece(x.cut, Tensor.clone, [column]) for column in columns[:3]]
    return layouts.in_order(attend(problem, x.cut, columns, fused), x.cut, [0, 1, 2, 3])


def place_mask(call: Call, mask: Tensor | None, cut: Cut) -> Sequence[Any]:
    """Give each piece its part of a mask that broadcasts against the scores, if there is one."""
    return [None] * len(cut.ranks) if mask is None else call.broadcastable(mask, cut, mask.ndim - 4)


def for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    """Repeat a key's or a value's heads, if several of the query's share each."""
    group = query.shape[1] // shared.shape[1]
    return shared if group == 1 else shared.repeat_interleave(group, 1)


def attend(problem: Problem, cut: Cut, columns: Sequence[Sequence[Any]], fused: bool) -> list[Any]:
    """Draw one device's mask, and return each piece's output.

    Args:
        problem: What the call asks for.
        cut: Along the batch.
        columns: The pieces of the query, the key, the value and the mask, which may be None.
        fused: Whether one device would run Ascend's fused kernel, and not torch's plain products.
    """
    shape = (cut.length, *columns[0][0].shape[1:3], columns[1][0].shape[2])
    kept = scatter(_draw(shape, problem.rate, problem.dtype, npu(cut.devices[0]), fused), cut)
    kept[0] = kept[0].clone()  # Backward saves it, and a view would keep the whole mask.

    def on_a_piece(query: Tensor, key: Tensor, value: Tensor, mask: Any, own: Tensor) -> Any:
        key, value = for_each_head(key, query), for_each_head(value, query)
        operands = [each.to(problem.dtype) for each in (query, key, value)]
        return _in_parts(partial(_Attention.apply, problem), *operands, mask, own)

    return for_each_piece(cut, on_a_piece, [*columns, kept])


def _draw(
    shape: Sequence[int], rate: float, dtype: torch.dtype, device: torch.device, fused: bool
) -> Tensor:
    """Return where attention keeps its weights. CANN rounds the rate to the dtype that it gets."""
    if fused:
        rate = 1 - torch.tensor(1 - rate, dtype=torch.float32, device="cpu").item()
    else:
        dtype = torch.float32
    with torch.get_device_module("npu").device(device):
        return functional.dropout(torch.ones(shape, dtype=dtype, device=device), rate) != 0


def require_plain(shapes: Sequence[Sequence[int]], rate: float) -> None:
    """Decline a query, key and value of these shapes if they are unusual, invalid or too large."""
    if any(len(shape) != 4 or 0 in shape for shape in shapes) or not 0 < rate < 1:
        raise Decline
    (batch, heads, queries, size), key, value = shapes
    if (key[0], key[3]) != (batch, size) or key[:3] != value[:3] or heads % key[1]:
        raise Decline
    if batch * heads * queries * key[2] > _MOST_SCORES:
        raise Decline


def result_dtype(
    form: Hashable, function: Attend, operands: Sequence[Tensor], fused: bool
) -> torch.dtype:
    """Return the dtype of one device's result, or decline if its mask is not the one we would draw.

    Args:
        form: All else that may decide which kernel `function` runs. Each form has one trial.
        function: One device's attention, which hides no key at or before a query's own position.
        operands: A query, a key and a value, of which only dtypes and head sizes count.
        fused: See `attend`.
    """
    autocast = torch.is_autocast_enabled("npu") and torch.get_autocast_dtype("npu")
    key = form, autocast, *((each.dtype, each.shape[3]) for each in operands)
    if key not in _result_dtypes:
        device = operands[0].device
        generator = torch.get_device_module("npu").default_generators[device.index]
        state = generator.get_state()
        try:
            with DisableTorchDispatch(), torch.no_grad():
                _result_dtypes[key] = _trial(function, operands, generator, fused)
        finally:
            generator.set_state(state)
    if (dtype := _result_dtypes[key]) is None:
        raise Decline
    return dtype


def _trial(
    function: Attend, operands: Sequence[Tensor], generator: torch.Generator, fused: bool
) -> torch.dtype | None:
    """Make both draws from one state. With equal scores and unit values, the output is the mask."""
    device, keys = operands[0].device, min(_TRIAL_KEYS, operands[2].shape[3])
    query, key, value = (
        torch.zeros(3, 2, length, like.shape[3], dtype=like.dtype, device=device)
        for like, length in zip(operands, (_TRIAL_QUERIES, keys, keys), strict=True)
    )
    value += torch.eye(*value.shape[2:], device="cpu").to(value)
    before = generator.get_state()
    with torch.get_device_module("npu").device(device):
        output = function(query, key, value, _TRIAL_RATE)
    after = generator.get_state()
    generator.set_state(before)
    kept = _draw((*query.shape[:3], keys), _TRIAL_RATE, output.dtype, device, fused)
    # The later queries see all the keys, even if attention is causal.
    differences = ((output[..., :keys] != 0) != kept)[:, :, keys:].sum().item()
    return None if differences or not torch.equal(after, generator.get_state()) else output.dtype
