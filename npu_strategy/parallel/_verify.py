"""`verify=True`: runs a batch whole and in shards, and compares the losses and the gradients."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from npu_strategy.parallel._replica import Replica, Survey
from npu_strategy.parallel._tree import map_tensors

if TYPE_CHECKING:
    from npu_strategy.parallel._engine import Call, Engine

_Rehearse = Callable[["Call", Survey, bool], tuple[Any, list[Tensor]]]

# Relative to the norm. Wide enough for another order of summation, which a wrong weight exceeds.
_TOLERANCE = 1e-3
_HALF_TOLERANCE = 5e-2


def turn_dropout_off(replicas: Sequence[Replica]) -> None:
    for replica in replicas:
        for module in replica.modules:
            state = vars(module)
            if isinstance(module, nn.modules.dropout._DropoutNd):
                state["p"] = 0.0
            # Attention and recurrent layers keep their rate as a number.
            state.update({k: 0.0 for k, v in state.items() if "drop" in k and type(v) is float})


def compare(call: "Call", survey: Survey, rehearse: _Rehearse, engine: "Engine") -> None:
    npu = torch.get_device_module("npu")

    def random_state() -> list[Tensor]:
        return [torch.get_rng_state(), *map(npu.get_rng_state, engine.devices)]

    indices = [device.index for device in engine.devices]
    with torch.random.fork_rng(indices, device_type="npu"):
        before = random_state()
        whole = _measure(call, survey, rehearse, whole=True)
        if not all(map(torch.equal, before, random_state())):
            engine.notices.warn(
                "`verify=True` cannot compare this step with one device, because it draws random"
                " numbers other than dropout's."
            )
            return
        split = _measure(call, survey, rehearse, whole=False)

    is_half = torch.is_autocast_enabled("npu") or any(
        p.element_size() < 4 for p in survey.parameters
    )
    tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE
    value, gradient = (_difference(a, b) for a, b in zip(whole, split, strict=True))
    if not (value <= tolerance and gradient <= tolerance):
        cause = (
            "BatchNorm normalises each shard by itself; use `npu_ddp` with `sync_batchnorm=True`."
            if survey.has_batch_norm
            else "Set `loss_reduction` to 'sum' or to a function that gives a shard's weight. If"
            " the loss compares samples with each other, use `npu_dp_forward`."
        )
        raise RuntimeError(
            f"`verify=True`: in shards, the result of `{call.name}` differs from one device's by"
            f" {value:.1%} and its gradient by {gradient:.1%}. {cause}"
        )
    engine.notices.inform(f"Verified: the first batch of `{call.name}` matches one device.")


def _measure(
    call: "Call", survey: Survey, rehearse: _Rehearse, *, whole: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """The differentiable results of a call and the gradients of their sum, on the host."""
    batch = map_tensors(lambda t: t.detach().clone().requires_grad_(t.requires_grad), call.batch)
    output, leaves = rehearse(replace(call, batch=batch), survey, whole)
    results: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            results.append(tensor)
        return tensor

    map_tensors(collect, output.get("loss", output) if isinstance(output, Mapping) else output)
    with torch.autocast("npu", enabled=False):
        torch.autograd.backward(results, [torch.ones_like(result) for result in results])
    gradients = [
        torch.zeros(leaf.shape) if leaf.grad is None else leaf.grad.cpu()
        for leaf in leaves
        if leaf.requires_grad
    ]
    return [result.detach().cpu() for result in results], gradients


def _difference(expected: Sequence[Tensor], found: Sequence[Tensor]) -> float:
    if [tensor.shape for tensor in expected] != [tensor.shape for tensor in found]:
        return float("inf")

    def norm(tensors: Sequence[Tensor]) -> float:
        return float(sum(tensor.abs().double().square().sum() for tensor in tensors) ** 0.5)

    error = norm([a - b for a, b in zip(expected, found, strict=True)])
    return error / max(norm(expected), 1e-12)
