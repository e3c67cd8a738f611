"""The part of ``torch.npu.memory`` that is about allocators: plug-ins, pools and raw blocks."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.types import Device

from npu_strategy import _C, _config
from npu_strategy._backend import allocator
from npu_strategy._sim.builtin import history, lazy
from npu_strategy._sim.builtin.devices import current_device, index_of
from npu_strategy._sim.builtin.streams import current_stream

_HOOKS = {
    "set_init_fn": "init",
    "set_reset_fn": "reset",
    "set_memory_fraction_fn": "memory_fraction",
    "set_base_alloc_fn": "base_alloc",
    "set_reset_peak_status_fn": "reset_peak",
}
_pool_numbers = itertools.count(1)


def get_allocator_backend() -> str:
    lazy.init()
    return _C.allocator_backend()


def caching_allocator_alloc(size: int, device: Device = None, stream: Any = None) -> int:
    lazy.init()
    index = index_of(device)
    stream = current_stream(index) if stream is None else stream
    try:
        return _C.allocate(size, index, stream if isinstance(stream, int) else stream.npu_stream)
    except _C.OutOfMemory as error:
        raise torch.OutOfMemoryError(str(error)) from None


def caching_allocator_delete(mem_ptr: int) -> None:
    _C.free(mem_ptr)


class _Hooks:
    """Has torch_npu's setters, which take the address of a C function."""

    def __init__(self, plugin: allocator.Plugin) -> None:
        self.plugin = plugin

    def __getattr__(self, name: str) -> Callable[[int], None]:
        if name in _HOOKS:
            return lambda address: setattr(self.plugin, _HOOKS[name], address)
        raise AttributeError(
            f"A plug-in has no {name!r} here. Streams, statistics and pools are handled for it; "
            f"its hooks are {', '.join(_HOOKS)}."
        )


class NPUPluggableAllocator:
    def __init__(self, path_to_so_file: str, alloc_fn_name: str, free_fn_name: str) -> None:
        plugin = allocator.Plugin.load(path_to_so_file, alloc=alloc_fn_name, free=free_fn_name)
        self._hooks = _Hooks(plugin)

    def allocator(self) -> _Hooks:
        return self._hooks


def change_current_allocator(replacement: NPUPluggableAllocator, /) -> None:
    if lazy.is_initialized():
        raise RuntimeError(
            "Can't swap an already initialized allocator. Change it before the first use of an NPU."
        )
    configured = _config.current().allocator
    section = type(configured).model_construct(kind="plugin", limit=configured.limit)
    allocator.choose(section, replacement.allocator().plugin)


class MemPool:
    """A pool on the current device."""

    def __init__(
        self, allocator: _Hooks | None = None, use_on_oom: bool = False, no_split: bool = False
    ) -> None:
        if use_on_oom or no_split:
            raise NotImplementedError("use_on_oom and no_split need torch_npu's caching allocator.")
        lazy.init()
        self.id, self._device = (0, next(_pool_numbers)), current_device()
        _C.hold_pool(self._device, self.id, None if allocator is None else allocator.plugin)
        weakref.finalize(self, _C.release_pool, self._device, self.id)

    def use_count(self) -> int:
        return _C.pool_holders(self._device, self.id)

    def snapshot(self) -> list[dict[str, Any]]:
        return history.memory_snapshot(self.id)


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, device: Device = None) -> Iterator[None]:
    index = index_of(device)
    _C.begin_pool_for_thread(index, pool.id)
    try:
        yield
    finally:
        _C.end_pool(index, pool.id)
        _C.release_pool(index, pool.id)
