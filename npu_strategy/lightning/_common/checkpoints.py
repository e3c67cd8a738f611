"""Checkpoints that load on any machine, and the random state that makes a resumed run exact."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from npu_strategy import _tree
from npu_strategy._runtime import npu
from npu_strategy.lightning._common.plugins import check_results

RANDOM_STATE = "npu_random_state"


def on_cpu(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A copy of `checkpoint` with no NPU tensor in it. Tied weights are still stored once."""
    copies: dict[object, torch.Tensor] = {}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != "npu":
            return tensor
        view: object = id(tensor)
        # A sparse tensor has no address, and a subclass's need not tell what it holds.
        if tensor.layout == torch.strided and type(tensor) in (torch.Tensor, torch.nn.Parameter):
            place = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride())
            view = (place, tensor.dtype, tensor.is_conj(), tensor.is_neg())
        if view not in copies:
            copies[view] = tensor.detach().cpu()
        return copies[view]

    moved = dict(_tree.map_tensors(move, checkpoint))
    check_results()
    return moved


def random_state(devices: Sequence[torch.device]) -> dict[str, Any]:
    return {
        "cpu": torch.get_rng_state(),
        "npu": [npu().get_rng_state(device) for device in devices],
    }


def random_state_by_rank(device: torch.device) -> list[dict[str, Any]]:
    """A collective. It sends bytes, since torch_npu prints warnings when a tensor is pickled."""
    own = torch.get_rng_state(), npu().get_rng_state(device)
    gathered: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(gathered, [bytearray(state.tolist()) for state in own])
    states = ([torch.frombuffer(data, dtype=torch.uint8) for data in pair] for pair in gathered)
    return [{"cpu": on_host, "npu": [on_device]} for on_host, on_device in states]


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
        else:
            warnings.warn(
                "The checkpoint's NPU random state is that of another kind of generator, and is "
                "not restored. Dropout and the like will differ from the unbroken run's.",
                stacklevel=1,
            )
