"""Copies the weights to every device, and sums their gradients on the way back.

The copies hang in the autograd graph under the module's own parameters. So gradient hooks,
accumulation, scaling and clipping all see ordinary gradients, at the ordinary time.
"""

import operator
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from npu_strategy import comm
from npu_strategy.comm._transport import uses_hccl


class _Copies:
    """Lasting copies of a list of tensors, remade when the list changes."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._tensors: Sequence[Tensor] = ()
        self._plan: comm.Plan | None = None

    def plan(self, tensors: Sequence[Tensor]) -> comm.Plan:
        # A replaced tensor gets new copies even if it fits: a graph may have saved the old ones.
        is_same = len(tensors) == len(self._tensors) and all(
            map(operator.is_, tensors, self._tensors)
        )
        if self._plan is None or not is_same or not self._plan.fits(tensors):
            self._plan = None
            self._plan = comm.Plan(tensors, self._devices)
            self._tensors = tensors
        return self._plan


class Weights:
    """One module's parameters and buffers on all the devices."""

    def __init__(self, devices: Sequence[torch.device], reductions: Counter[str]) -> None:
        """`reductions` counts the sums of gradients, by what carried them."""
        self._reductions = reductions
        # Apart, so that only gradients are reduced, and a buffer that is replaced on every step
        # does not cost new copies of the parameters.
        self._trained, self._frozen, self._buffers = (_Copies(devices) for _ in range(3))

    def broadcast(
        self, parameters: Sequence[Tensor], buffers: Sequence[Tensor], count: int
    ) -> list[dict[int, Tensor]]:
        """For each of the first `count` devices, its tensors by the `id` of the original."""
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        frozen = [parameter for parameter in parameters if not parameter.requires_grad]
        found: list[dict[int, Tensor]] = [{} for _ in range(count)]
        for copies, tensors in (
            (self._trained, trained),
            (self._frozen, frozen),
            (self._buffers, buffers),
        ):
            if not tensors:
                continue
            plan = copies.plan(tensors)
            if tensors is trained and torch.is_grad_enabled():
                flat = _Broadcast.apply(plan, count, self._reductions, *tensors)
                rows = _in_rows(flat, len(tensors))
            else:
                rows = plan.broadcast(tensors, count)
            for by_id, row in zip(found, rows, strict=True):
                by_id.update(zip(map(id, tensors), row, strict=True))
        return found


def _in_rows(flat: Sequence[Any], width: int) -> list[list[Any]]:
    return [list(flat[start : start + width]) for start in range(0, len(flat), width)]


class _Broadcast(torch.autograd.Function):
    # Reentrant checkpointing runs a backward pass of its own from each device's thread.
    _reducing = threading.Lock()

    @staticmethod
    def forward(
        ctx: Any, plan: comm.Plan, count: int, reductions: Counter[str], *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        # Zeros in place of None would let weight decay and momentum move unused parameters.
        ctx.set_materialize_grads(False)
        npu = torch.get_device_module("npu")
        ctx.plan, ctx.width, ctx.reductions = plan, len(parameters), reductions
        ctx.streams = [npu.current_stream(device) for device in plan.devices[:count]]
        return tuple(
            [tensor.detach() for row in plan.broadcast(parameters, count) for tensor in row]
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        rows = _in_rows(gradients, ctx.width)
        npu = torch.get_device_module("npu")
        with ExitStack() as stack, _Broadcast._reducing:
            # Autograd restores the forward pass's stream on one device only.
            for device, stream in reversed(list(zip(ctx.plan.devices, ctx.streams, strict=False))):
                if stream != npu.current_stream(device):
                    stack.enter_context(npu.stream(stream))
            if torch.is_grad_enabled():
                root = torch.device("npu", ctx.plan.devices[0])
                sums = [_add_differentiably(column, root) for column in zip(*rows, strict=True)]
            else:
                sums = ctx.plan.reduce_add(rows)
                ctx.reductions["HCCL" if uses_hccl(ctx.plan.devices) else "device copies"] += 1
        return None, None, None, *sums


def _add_differentiably(gradients: Sequence[Tensor | None], root: torch.device) -> Tensor | None:
    """For `create_graph=True`."""
    present = [gradient.to(root) for gradient in gradients if gradient is not None]
    return sum(present[1:], present[0]) if present else None
