"""Faults, delays and leak counts for the test process's own simulator."""

import ctypes
import re
from contextlib import contextmanager

from npu_strategy._sim.libraries import SIMULATOR, load_simulator

_armed = False


class Census(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint64) for name in ("allocations", "streams", "events")]


def _call(function, *arguments):
    simulator = load_simulator()
    assert getattr(simulator, function)(*arguments) == 0, simulator.npusimLastError()


def _arm(function, *arguments):
    global _armed
    _armed = True
    _call(function, *arguments)


def clear_faults():
    global _armed
    if _armed:
        _call("npusimSetFaults", b"")
        _call("npusimSetJitter", ctypes.c_int64(0), ctypes.c_uint64(0))
        _armed = False


@contextmanager
def fault(function, *, nth=1, count=1, code=0, delay=0.0):
    """Fail or delay (in seconds) calls of a function, or of "*". A count of 0 means all.

    Yields a function that says how many calls were hit.
    """
    _arm("npusimSetFaults", f"{function}:{nth}:{count}:{code}:{int(delay * 1e6)}".encode())
    try:
        yield load_simulator().npusimFaultHits
    finally:
        _call("npusimSetFaults", b"")


def fail_call(nth, code, _worker=None):
    """Fail the nth call from now on, of whichever function. It can be a `worker_init_fn`."""
    _arm("npusimSetFaults", f"*:{nth}:1:{code}:0".encode())


@contextmanager
def counted_calls():
    """Yields a dict, which after the block says how often each function was called."""
    simulator, counts = load_simulator(), {}
    names = set(re.findall(rb"(?<=\0)(?:acl|Hccl)\w+(?=\0)", SIMULATOR.read_bytes()))
    names = sorted(name for name in names if hasattr(simulator, name.decode()))
    _arm("npusimSetFaults", b",".join(name + b":1:0:0:0" for name in names))
    yield counts
    counts |= {name.decode(): n for name in names if (n := simulator.npusimCallsSeen(name))}
    clear_faults()


def opened_devices():
    """Those on which this process has a context."""
    is_open = load_simulator().npusimDeviceIsOpen
    is_open.restype = ctypes.c_bool
    return [device for device in range(64) if is_open(device)]


def slow_copies(delay=0.05):
    """Hold up every asynchronous copy. On torch_npu, read `npu_stream` before leaving the block."""
    return fault("aclrtMemcpyAsync", count=0, delay=delay)


def jitter(longest, seed=0):
    """Delay every queued task at random, until the test ends."""
    _arm("npusimSetJitter", ctypes.c_int64(int(longest * 1e6)), ctypes.c_uint64(seed))


def census():
    counts = Census()
    _call("npusimCensus", ctypes.byref(counts))
    return {name: getattr(counts, name) for name, _ in Census._fields_}
