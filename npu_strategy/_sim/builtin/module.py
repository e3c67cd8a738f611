"""``torch.npu`` in the built-in lane: the part of torch_npu's that training code calls."""

# ruff: noqa: F401, F403
import torch

from npu_strategy._C import in_bad_fork as _is_in_bad_fork
from npu_strategy._sim.builtin import amp, memory, random
from npu_strategy._sim.builtin.devices import (
    can_device_access_peer,
    current_device,
    device,
    device_count,
    device_of,
    get_device_name,
    get_device_properties,
    is_available,
    is_bf16_supported,
    set_device,
    synchronize,
)
from npu_strategy._sim.builtin.lazy import call_at_start as _lazy_call
from npu_strategy._sim.builtin.lazy import init, is_initialized
from npu_strategy._sim.builtin.memory import *
from npu_strategy._sim.builtin.options import *
from npu_strategy._sim.builtin.random import *
from npu_strategy._sim.builtin.streams import (
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    is_current_stream_capturing,
    set_stream,
    stream,
)

_lazy_init = init


def get_amp_supported_dtype() -> list[torch.dtype]:
    bfloat16 = [torch.bfloat16] if is_bf16_supported() else []
    return [torch.float16, *bfloat16, torch.float32]


def ipc_collect() -> None:
    """Free what was shared and is no longer held. The patch for sharing does all the work."""


def is_autocast_enabled() -> bool:
    return torch.is_autocast_enabled("npu")


def set_autocast_enabled(enable: bool) -> None:
    torch.set_autocast_enabled("npu", enable)


def get_autocast_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("npu")


def set_autocast_dtype(dtype: torch.dtype) -> None:
    torch.set_autocast_dtype("npu", dtype)


def __getattr__(name: str) -> object:
    # Activation checkpointing restores the device's random state only if this is true.
    if name == "_initialized":
        return is_initialized()
    if name == "default_generators":
        return random.default_generators()
    raise AttributeError(
        f"The built-in torch.npu has no {name!r}. For all of torch_npu's interface on the "
        "simulator, install torch-npu."
    )
