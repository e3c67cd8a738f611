"""torch.distributed's ``hccl`` backend in the built-in lane."""

import ctypes
import math
import os
import socket
import sys
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import torch.distributed as dist

from npu_strategy import _env
from npu_strategy._backend import fresh_store
from npu_strategy._build import build
from npu_strategy._sim import libraries
from npu_strategy._sim.builtin import module as npu

_NEVER = 2**31 - 1  # seconds


def register() -> None:
    """Name the backend. It is compiled when the first group is made."""
    if dist.is_available():
        dist.Backend.register_backend("hccl", _create, devices=["npu"])
        dist.is_hccl_available = lambda: True  # type: ignore[attr-defined]


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Make a process group: over the simulator's HCCL on one host, and over gloo between hosts."""
    npu.init()  # A barrier allocates in C++, which would not wait for the allocator to be chosen.
    on_one_host, between_hosts = _factories()
    if _env.is_on(_env.SHAPES_ONLY):  # The other ranks do not run.
        return on_one_host(store, rank, size, _exec_timeout(timeout))
    store = fresh_store(store, rank, size)
    store.set(f"host/{rank}", _host())
    if len({store.get(f"host/{peer}") for peer in range(size)}) > 1:
        gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        return between_hosts(gloo, _exec_timeout(timeout))
    return on_one_host(store, rank, size, _exec_timeout(timeout))


@cache
def _factories() -> Any:
    """Build and load the process group's library, and return its two constructors."""
    entry = ctypes.PyDLL(str(build(libraries.process_group()))).npu_strategy_backend_factories
    entry.restype = ctypes.py_object
    return entry()


def _host() -> str:
    """Return text that is equal for ranks that can share memory and were launched as one node."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    machine = boot.read_text() if boot.exists() else socket.gethostname()
    namespaces = [Path("/proc/self/ns", kind).stat().st_ino for kind in ("pid", "net")]
    nodes = [os.environ.get(name) for name in ("GROUP_RANK", "NODE_RANK", "SLURM_NODEID")]
    return repr((machine, namespaces, next(filter(None, nodes), "0")))


def _exec_timeout(timeout: timedelta) -> int:
    """Return a collective's timeout in seconds: as under torch_npu, the group's or HCCL's."""
    written = os.environ.get("HCCL_EXEC_TIMEOUT") or "1836"
    if not written.isdecimal():
        raise ValueError(f"HCCL_EXEC_TIMEOUT={written} is not a whole number of seconds.")
    # torch_npu's watchdog lets the default timeout stretch to HCCL's.
    own = _NEVER if timeout == dist.default_pg_timeout else math.ceil(timeout.total_seconds())
    return min(max(own, 1), int(written) or _NEVER)


def finish_queued_work() -> None:
    """Wait for this rank's queued collectives before the process ends."""
    # Peers may still be reading from this process. After a crash they should fail instead.
    has_group = _factories.cache_info().currsize and dist.is_initialized()
    if has_group and npu.is_initialized() and not hasattr(sys, "last_value"):
        npu.synchronize()
