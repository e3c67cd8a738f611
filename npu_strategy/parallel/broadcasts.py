"""A differentiable broadcast from the first device, whose backward sums the gradients there."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_strategy import comm
from npu_strategy.parallel import idle_weights
from npu_strategy.parallel.crossing import Gradients, cross
from npu_strategy.parallel.transfers import Cut, filled, gather, transferring

AddUp = Callable[[Sequence[Tensor], list[Gradients]], Gradients]
"""Takes tensors and each device's row of gradients for their copies, and returns the tensors'."""


def broadcast(tensors: Sequence[Tensor], devices: tuple[int, ...]) -> list[Sequence[Tensor]]:
    """Copy tensors of the first device to every device, and return `copies[rank][position]`."""
    return attach_copies(tensors, send(tensors, devices), devices)


def send(tensors: Sequence[Tensor], devices: tuple[int, ...]) -> list[Sequence[Tensor]]:
    """Return `copies[rank][position]`, in no graph. The first row shares the tensors' memory."""
    with transferring():
        _, *others = comm.broadcast_coalesced(tensors, devices)
        return [list(map(Tensor.detach, tensors)), *others]


def attach_copies(
    tensors: Sequence[Tensor],
    rows: Sequence[Sequence[Tensor]],
    devices: tuple[int, ...],
    own_sum: AddUp | None = None,
) -> list[Sequence[Tensor]]:
    """Hang each device's row of copies in the graph under the originals, and return the rows.

    So gradient hooks, accumulation, scaling and clipping all see ordinary gradients. Either all the
    tensors require a gradient or none does, and if there are several, all are leaves.
    """
    # A lone tensor that is no weight may be large, and need not live on.
    group = tensors if own_sum or len(tensors) > 1 else ()

    def backward(rows: list[Gradients]) -> Gradients:
        sums = own_sum(group, rows) if own_sum else add_up(rows, devices)
        for weight, gradient in zip(group, sums, strict=False):
            if gradient is None and weight.requires_grad and weight.is_leaf:
                idle_weights.mute(weight)
        return sums

    return cross(tensors, rows, devices, backward)


def add_up(rows: list[Gradients], devices: tuple[int, ...]) -> Gradients:
    """Sum each tensor's gradients on the first device. There is one row for each device."""
    if not torch.is_grad_enabled() and all(g is not None for row in rows for g in row):
        return _reduce(rows, devices)
    return _add_up_with_care(rows, Cut(devices, 0, (1,) * len(devices)))


def _reduce(rows: Iterable[Any], devices: tuple[int, ...]) -> Sequence[Tensor]:
    with transferring():
        return comm.reduce_add_coalesced(rows, devices[0])


def _add_up_with_care(rows: list[Gradients], each: Cut) -> Gradients:
    """Sum the devices' gradients where some are missing, or where the sum needs a derivative."""
    columns = zip(*rows, strict=True)
    stacks = [filled([g if g is None else g[None] for g in column], each) for column in columns]
    if torch.is_grad_enabled():
        return [gather(stack, each).sum(0) if stack else None for stack in stacks]
    used = [[gradient[0] for gradient in stack] for stack in stacks if stack]
    sums = iter(_reduce(zip(*used, strict=True), each.devices))
    return [next(sums) if stack else None for stack in stacks]
