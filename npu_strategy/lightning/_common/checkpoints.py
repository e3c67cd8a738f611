"""Checkpoints that load on any machine, and the random state that makes a resumed run exact."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from npu_strategy import _tree
from npu_strategy._runtime import npu

RANDOM_STATE = "npu_random_state"


def on_cpu(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A copy of `checkpoint` with no NPU tensor in it. Tied weights are still stored once."""
    copies: dict[object, torch.Tensor] = {}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != "npu":
            return tensor
        if tensor.is_sparse:
            return tensor.detach().cpu()
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if view not in copies:
            copies[view] = tensor.detach().cpu()
        return copies[view]

    return dict(_tree.map_tensors(move, checkpoint))


def random_state(devices: Sequence[torch.device]) -> dict[str, Any]:
    return {
        "cpu": torch.get_rng_state(),
        "npu": [npu().get_rng_state(device) for device in devices],
    }


def restore_random_state(
    state: Mapping[str, Any], devices: Sequence[torch.device], module: Any
) -> None:
    # Until it had this property, Lightning started the loader twice on resuming.
    if not hasattr(module.trainer.fit_loop, "is_resuming"):
        warnings.warn(
            "For a resumed run to shuffle as the unbroken one does, use Lightning 2.5.3 or newer.",
            stacklevel=1,
        )
    torch.set_rng_state(state["cpu"])
    for device, saved in zip(devices, state["npu"], strict=False):
        # torch_npu's generator and the built-in device's cannot read each other's state.
        if saved.shape == npu().get_rng_state(device).shape:
            npu().set_rng_state(saved, device)
