"""``torch.npu.memory``: statistics, limits and the cache."""

import re
from typing import Any

import torch
from torch.types import Device

from npu_strategy import _C
from npu_strategy._sim.builtin import lazy
from npu_strategy._sim.builtin.allocators import (
    MemPool,
    NPUPluggableAllocator,
    caching_allocator_alloc,
    caching_allocator_delete,
    change_current_allocator,
    get_allocator_backend,
    use_mem_pool,
)
from npu_strategy._sim.builtin.devices import index_of
from npu_strategy._sim.builtin.history import (  # noqa: F401
    _dump_snapshot,
    _record_memory_history,
    _snapshot,
    memory_snapshot,
)

__all__ = [
    "MemPool",
    "NPUPluggableAllocator",
    "caching_allocator_alloc",
    "caching_allocator_delete",
    "change_current_allocator",
    "empty_cache",
    "get_allocator_backend",
    "get_per_process_memory_fraction",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
    "use_mem_pool",
]

# The settings that torch_npu lets a running program change, each with the values that it takes.
_CHANGEABLE = re.compile(
    r"expandable_segments:(True|False)|(max_split_size_mb|max_non_split_rounding_mb):\d+"
)


def empty_cache() -> None:
    torch.accelerator.empty_cache()


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Free and total bytes."""
    return torch._C._accelerator_getMemoryInfo(_started(device))


def memory_stats(device: Device = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(index_of(device)) if lazy.is_initialized() else {}


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    return torch._C._accelerator_getDeviceStats(index_of(device)) if lazy.is_initialized() else {}


def memory_allocated(device: Device = None) -> int:
    return _stat(device, "allocated_bytes.all.current")


def max_memory_allocated(device: Device = None) -> int:
    return _stat(device, "allocated_bytes.all.peak")


def memory_reserved(device: Device = None) -> int:
    return _stat(device, "reserved_bytes.all.current")


def max_memory_reserved(device: Device = None) -> int:
    return _stat(device, "reserved_bytes.all.peak")


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    stats = memory_stats(_started(device))
    lines = [f"{f'npu:{index_of(device)} (simulated), MiB':<28}{'current':>10}{'peak':>10}"]
    for name in ("allocated", "active", "requested", "reserved"):
        now, peak = (stats[f"{name}_bytes.all.{when}"] / 2**20 for when in ("current", "peak"))
        lines.append(f"{name:<28}{now:>10.1f}{peak:>10.1f}")
    return "\n".join(lines)


def reset_peak_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(_started(device))


reset_max_memory_allocated = reset_peak_memory_stats


def reset_accumulated_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(_started(device))


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError(f"The fraction must be a float, not {type(fraction).__name__}.")
    if not 0 <= fraction <= 1:
        raise ValueError(f"The fraction must be between 0 and 1, not {fraction}.")
    _, total = mem_get_info(device)
    _C.set_memory_limit(index_of(device), int(fraction * total))


def get_per_process_memory_fraction(device: Device = None) -> float:
    _, total = mem_get_info(device)
    return _C.memory_limit(index_of(device)) / total


def _set_allocator_settings(settings: str) -> None:
    """Check the settings. They tune torch_npu's allocator, and so change nothing here."""
    for entry in filter(None, settings.replace(" ", "").split(",")):
        if not _CHANGEABLE.fullmatch(entry):
            raise ValueError(
                f"_set_allocator_settings() does not take {entry!r}. It takes expandable_segments "
                "with True or False, and max_split_size_mb or max_non_split_rounding_mb in MiB."
            )


def _stat(device: Device, key: str) -> int:
    return int(memory_stats(device).get(key, 0))


def _started(device: Device) -> int:
    """Start the device, and return its index."""
    lazy.init()
    return index_of(device)
