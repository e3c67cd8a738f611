"""A differentiable broadcast from the first device, whose backward sums the gradients there."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_strategy import comm
from npu_strategy.parallel import idle_weights
from npu_strategy.parallel.crossing import Gradients, cross
from npu_strategy.parallel.transfers import Cut, filled, gather, transferring


def broadcast(
    tensors: Sequence[Tensor], devices: tuple[int, ...], on_sum: Callable[[], None] | None = None
) -> list[Sequence[Tensor]]:
    """Copy tensors of the first device to every device, and return `copies[rank][position]`.

    Either all of them require a gradient or none does, and if there are several, all are leaves.
    The copies hang in the graph under the originals. So gradient hooks, accumulation, scaling and
    clipping all see ordinary gradients, at the ordinary time.
    """
    with transferring():
        rows = comm.broadcast_coalesced(tensors, devices)
        rows[0] = list(map(Tensor.detach, tensors))

    group = tensors if len(tensors) > 1 else ()  # A lone tensor may be large, and need not live on.

    def backward(rows: list[Gradients]) -> Gradients:
        if on_sum is not None:
            on_sum()
        if not torch.is_grad_enabled() and all(g is not None for row in rows for g in row):
            return _add_up(rows, devices)
        sums = _add_up_with_care(rows, Cut(devices, 0, (1,) * len(devices)))
        for weight, gradient in zip(group, sums, strict=False):
            if gradient is None and weight.requires_grad and weight.is_leaf:
                idle_weights.mute(weight)
        return sums

    return cross(tensors, rows, devices, backward)


def _add_up(rows: Iterable[Any], devices: tuple[int, ...]) -> Sequence[Tensor]:
    """Sum each weight's gradients on the first device. There is one row for each device."""
    with transferring():
        return comm.reduce_add_coalesced(rows, devices[0])


def _add_up_with_care(rows: list[Gradients], each: Cut) -> Gradients:
    """Sum the devices' gradients where some are missing, or where the sum needs a derivative."""
    columns = zip(*rows, strict=True)
    stacks = [filled([g if g is None else g[None] for g in column], each) for column in columns]
    if torch.is_grad_enabled():
        return [gather(stack, each).sum(0) if stack else None for stack in stacks]
    used = [[gradient[0] for gradient in stack] for stack in stacks if stack]
    sums = iter(_add_up(zip(*used, strict=True), each.devices))
    return [next(sums) if stack else None for stack in stacks]
