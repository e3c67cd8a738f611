"""Copies the weights to every device, and sums their gradients on the way back.

The copies hang in the autograd graph under the module's own parameters. So gradient hooks,
accumulation, scaling and clipping all see ordinary gradients, at the ordinary time.
"""

import operator
from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from npu_strategy import comm
from npu_strategy.comm import uses_hccl
from npu_strategy.parallel._crossing import ONE_AT_A_TIME, Gradients, cross, move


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
            with ONE_AT_A_TIME:
                rows: Sequence[Sequence[Tensor]] = plan.broadcast(tensors, count)
            if tensors is trained and torch.is_grad_enabled():
                rows = cross(tensors, rows, partial(_add_up, plan, self._reductions))
            else:
                # New objects, since assigning to `.data` would part a copy from the plan for good.
                rows = [rows[0], *([tensor.detach() for tensor in row] for row in rows[1:])]
            for by_id, row in zip(found, rows, strict=True):
                by_id.update(zip(map(id, tensors), row, strict=True))
        return found


def _add_up(plan: comm.Plan, reductions: Counter[str], rows: list[Gradients]) -> Gradients:
    if not torch.is_grad_enabled():
        reductions["HCCL" if uses_hccl(plan.devices) else "device copies"] += 1
        return plan.reduce_add(rows)
    # `create_graph=True` needs sums that can be differentiated in turn.
    root = torch.device("npu", plan.devices[0])
    columns = [
        [move(gradient, root) for gradient in column if gradient is not None]
        for column in zip(*rows, strict=True)
    ]
    return [sum(column[1:], column[0]) if column else None for column in columns]
