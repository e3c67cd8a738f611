"""Choosing the allocator, and its statistics, limit and streams."""

from typing import Any, Literal

import torch
from torch.types import Device

from npu_strategy import _C, _runtime
from npu_strategy._backend import allocator
from npu_strategy._config import Allocator, load


def use_allocator(kind: Literal["caching", "direct", "arena", "plugin"], **settings: Any) -> None:
    """Choose this process's allocator, before the first use of an NPU.

    Args:
        kind: As in the configuration's ``allocator`` section, which this replaces.
        settings: That section's other keys, such as ``limit="6GiB"``.

    Raises:
        ConfigError: A setting is invalid, a plug-in cannot be loaded, or it is too late.
    """
    section = checked_section(kind=kind, **settings)
    _runtime.require()
    allocator.choose(section)


def checked_section(**settings: Any) -> Allocator:
    """Return the settings as an ``allocator`` section, checked as those of a file are."""
    return load({"allocator": settings}).allocator


def started_npu() -> Any:
    """Start the device and return ``torch.npu``, unless its allocator cannot be asked safely."""
    _runtime.start()
    npu = _runtime.npu()
    if allocator.is_foreign_plugin():
        raise RuntimeError(
            "torch_npu aborts the process if it is asked about a plug-in that "
            "change_current_allocator() installed. Install it with "
            "npu_strategy.memory.use_allocator('plugin', library=..., alloc=..., free=...)."
        )
    return npu


def stats(device: Device = None) -> dict[str, int]:
    """Return what ``torch.npu.memory_stats`` does, such as ``"allocated_bytes.all.peak"``."""
    return dict(started_npu().memory_stats(_runtime.npu_index(device)))


def reset_peaks(device: Device = None) -> None:
    """Set every peak to its current value."""
    started_npu().reset_peak_memory_stats(_runtime.npu_index(device))


def empty_cache() -> None:
    """Wait for the work on freed blocks, and return what can be returned to the devices."""
    started_npu().empty_cache()


def set_limit(limit: int | float | str, device: Device = None) -> None:
    """Cap what the allocator takes of a device. An arena keeps its reservation.

    Args:
        limit: Bytes, a size such as ``"6GiB"``, or a share such as ``0.8`` or ``"80%"``.
        device: By default the current one.
    """
    parsed = checked_section(limit=limit).limit
    if parsed is None:
        raise TypeError("The limit cannot be None. To lift it, pass '100%'.")
    npu, index = started_npu(), _runtime.npu_index(device)
    _runtime.open_device(index)
    with npu.device(index):
        _, capacity = npu.mem_get_info(index)
        npu.set_per_process_memory_fraction(parsed.bytes(capacity) / capacity, index)


def record_stream(tensor: torch.Tensor, stream: Any) -> None:
    """Keep the tensor's memory, once it is freed, until the stream's work up to then has run."""
    _check_tensor(tensor)
    tensor.record_stream(_runtime.checked_stream(stream))


def erase_stream(tensor: torch.Tensor, stream: Any) -> None:
    """Withdraw a `record_stream`, once the tensor's own stream has waited for that one."""
    _check_tensor(tensor)
    stream = _runtime.checked_stream(stream)
    if allocator.core_in_charge():
        address = tensor.untyped_storage().data_ptr()
        _C.erase_stream(
            tensor.get_device(), address, stream.device_index, _runtime.raw_stream(stream)
        )
    else:
        _runtime.torch_npu().erase_stream(tensor, stream)


def _check_tensor(tensor: object) -> None:
    started_npu()
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"Expected a tensor, not {type(tensor).__name__}.")
    if tensor.device.type != "npu":
        raise ValueError(f"Expected a tensor on an NPU, not on {tensor.device}.")
