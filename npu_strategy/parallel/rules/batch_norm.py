"""The rule for BatchNorm, whose statistics in training are those of the whole batch.

It is made of the five operators of `nn.SyncBatchNorm`, so a device launches three kernels in each
pass. The devices send their statistics to the first, which combines them and sends them back.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_strategy.parallel.broadcasts import broadcast
from npu_strategy.parallel.crossing import Gradients, cross
from npu_strategy.parallel.placement import Decline
from npu_strategy.parallel.rules import layouts
from npu_strategy.parallel.rules.call import Call
from npu_strategy.parallel.rules.elementwise import samples
from npu_strategy.parallel.split import Split, use
from npu_strategy.parallel.transfers import Cut, filled, gather, scatter

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class _Statistics(NamedTuple):
    """What one device needs to normalise its piece, all in float32."""

    mean: Tensor
    inverse_std: Tensor
    #: For each piece, its number of values in a channel.
    counts: Tensor
    weight: Tensor | None
    bias: Tensor | None


def batch_norm(call: Call) -> Any:
    """Run `batch_norm`. In evaluation the samples do not meet, and nothing is exchanged."""
    options = call.bind("input running_mean running_var")
    running = options["running_mean"], options["running_var"]
    if not options["training"]:
        return samples(call)
    x, weight, bias = call.input, options["weight"], options["bias"]
    if x.ndim < 2 or x.cut.axis == 1 or x.dtype not in _DTYPES or 0 in x.shape:
        raise Decline
    if (running[0] is None) != (running[1] is None) or options["eps"] <= 0:
        raise Decline
    if not all(_is_vector_for(x, t) for t in (*running, weight, bias) if t is not None):
        raise Decline
    pieces = use(x)
    if running[0] is not None:
        call.placement.forget(running)
    with torch.no_grad():
        combined = _combine(pieces, x.cut, running, options["momentum"], options["eps"])
        affine = [None if vector is None else vector.float() for vector in (weight, bias)]
        statistics = [_Statistics(*own) for own in _send([*combined, *affine], x.cut)]
        outputs = [
            torch.batch_norm_elemt(
                piece, own.weight, own.bias, own.mean, own.inverse_std, options["eps"]
            )
            for piece, own in zip(pieces, statistics, strict=True)
        ]
    inputs = [*pieces, *(vector for vector in (weight, bias) if vector is not None)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        saved = _Save.apply(*inputs)  # type: ignore[no-untyped-call]
        backward = _Backward(saved.grad_fn, statistics, x.cut, options["eps"])
        rows = cross([saved, *inputs], [[output] for output in outputs], x.cut.devices, backward)
        outputs = [output for (output,) in rows]
    return layouts.in_order(outputs, x.cut, _order_of_output(x))


def _order_of_output(x: Split) -> list[int]:
    """Return the order that one device's operator gives, which `batch_norm_elemt` may not."""
    order = layouts.order_of(x)
    if order == sorted(order):
        return order
    arguments = x, None, None, None, None, True, 0.0, 1e-5
    return layouts.order_in_small(torch.native_batch_norm, arguments, {})


def _is_vector_for(x: Split, tensor: Tensor) -> bool:
    """Say whether `tensor` is a plain vector with one value for each channel of `x`."""
    is_plain = type(tensor) is not Split and tensor.dtype in (x.dtype, torch.float32)
    return is_plain and tensor.shape == x.shape[1:2] and tensor.device == x.device


def _combine(
    pieces: Sequence[Tensor], cut: Cut, running: Sequence[Any], momentum: float, eps: float
) -> list[Tensor]:
    """Give the whole batch's mean, inverse deviation and counts, and update the running ones."""
    # aclnnBatchNormStats is the only one of the five that refuses bfloat16, on the 910B family
    # (https://gitcode.com/cann/ops-nn). The cast can go once every supported chip takes it.
    local = [
        torch.batch_norm_stats(piece.float() if piece.dtype == torch.bfloat16 else piece, eps)
        for piece in pieces
    ]
    means, inverse_stds = _collect(local, cut).unbind(1)
    sizes = [math.prod(piece.shape) // piece.shape[1] for piece in pieces]
    # From pinned memory, so that the host need not wait for the device.
    counts = torch.tensor(sizes, dtype=torch.float32, device="cpu").pin_memory()
    counts = counts.to(means.device, non_blocking=True)
    # Through `.data`, since torch's own kernel does not change these tensors' versions.
    running = [None if tensor is None else tensor.data for tensor in running]
    # Of its first argument the operator reads only the dtype and the number of channels.
    mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
        means, means, inverse_stds, running[0], running[1], momentum, eps, counts
    )
    return [mean, inverse_std, counts]


def _collect(rows: Sequence[Sequence[Tensor]], cut: Cut) -> Tensor:
    """Gather each piece's vectors on the first device, as `[piece, vector, channel]`."""
    one_row_each = cut.along(0).resized([1] * len(rows))
    return gather([torch.stack(list(row))[None] for row in rows], one_row_each)


def _send(vectors: Sequence[Tensor | None], cut: Cut) -> list[list[Any]]:
    """Give each piece's device a copy of the vectors, in one transfer. None stays None."""
    present = [vector for vector in vectors if vector is not None]
    rows = broadcast([torch.cat(present)], cut.devices)
    received = []
    for rank in cut.ranks:
        parts = iter(rows[rank][0].split([len(vector) for vector in present]))
        received.append([None if vector is None else next(parts) for vector in vectors])
    return received


class _Save(torch.autograd.Function):
    """Saves tensors as an operator would: with hooks, checks for writes, and release after use.

    Its result is only a token that keeps the node in the graph. The node lies before the crossing
    and not behind it, because a piece has a gradient even if nothing uses its own output.
    """

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty(0, dtype=torch.float32, device="cpu")

    @staticmethod
    def backward(ctx: Any, *token: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


@dataclass(frozen=True)
class _Backward:
    """Maps the outputs' gradients to those of the token, the pieces, the weight and the bias."""

    saver: Any
    statistics: list[_Statistics]
    cut: Cut
    eps: float

    def __call__(self, rows: list[Gradients]) -> Gradients:
        saved, count = self.saver.saved_tensors, len(self.statistics)
        gradients = filled([gradient for (gradient,) in rows], self.cut)
        if gradients is None:
            return [None] * (1 + len(saved))
        pieces, vectors = saved[:count], saved[count:]
        has = self.statistics[0].weight is not None, self.statistics[0].bias is not None
        weight = vectors[0] if has[0] else None
        if torch.is_grad_enabled():
            of_pieces, of_affine = self._on_first_device(gradients, pieces, weight, has)
        else:
            of_pieces, of_affine = self._on_all_devices(gradients, pieces, weight)
        wanted = [gradient for gradient, is_there in zip(of_affine, has, strict=True) if is_there]
        of_vectors = [g.to(vector.dtype) for g, vector in zip(wanted, vectors, strict=True)]
        return [None, *of_pieces, *of_vectors]

    def _on_all_devices(
        self, gradients: Sequence[Tensor], pieces: Sequence[Tensor], weight: Tensor | None
    ) -> tuple[Gradients, Sequence[Tensor]]:
        """Return the pieces' gradients and those of the weight and the bias, with two transfers."""
        operands = [
            (gradient, piece, own.mean, own.inverse_std)
            for gradient, piece, own in zip(gradients, pieces, self.statistics, strict=True)
        ]
        local = [
            torch.batch_norm_backward_reduce(*each, own.weight, True, True, True)
            for each, own in zip(operands, self.statistics, strict=True)
        ]
        plain_sum, centred_sum, *of_affine = _collect(local, self.cut).sum(0).unbind()
        if not self.saver.needs_input_grad[0]:
            return [None] * len(pieces), of_affine
        # The weight is sent again, since backward on one device would see a write through `.data`.
        sent = _send([None if weight is None else weight.float(), plain_sum, centred_sum], self.cut)
        of_pieces = [
            torch.batch_norm_backward_elemt(*each, *received, own.counts)  # type: ignore[call-arg]
            for each, received, own in zip(operands, sent, self.statistics, strict=True)
        ]
        return of_pieces, of_affine

    def _on_first_device(
        self,
        gradients: Sequence[Tensor],
        pieces: Sequence[Tensor],
        weight: Tensor | None,
        has: tuple[bool, bool],
    ) -> tuple[Gradients, Sequence[Tensor]]:
        """Do as `_on_all_devices`, on gathered tensors, for a pass that is itself differentiated.

        The five operators have no derivative, and `native_batch_norm_backward` has one.
        """
        x, gradient = gather(pieces, self.cut), gather(gradients, self.cut)
        # Backends differ in what they keep for the backward operator, so the forward one makes it.
        with torch.no_grad():
            _, *kept = torch.native_batch_norm(x, weight, None, None, None, True, 0.0, self.eps)
        of_x, *of_affine = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, None, None, *kept, True, self.eps, [True, *has]
        )
        return scatter(of_x, self.cut), of_affine
