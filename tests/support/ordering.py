"""Producers and consumers for ordering tests.

They are non-blocking copies, because an operator drains its streams and so would hide a lost wait.
"""

import itertools
from contextlib import contextmanager

import torch

from npu_strategy import _C, _runtime
from npu_strategy.events import ExternalEvent
from tests.support import simulator

_serial = itertools.count(1)


def open_devices():
    """torch_npu can give out a device's streams only once that device has been current."""
    _runtime.start()
    for device in range(torch.npu.device_count()):
        _runtime.current_stream(device)


@contextmanager
def held_stream(device=0):
    """A stream whose work does not run until the block ends."""
    stream, gate = torch.npu.Stream(device), ExternalEvent()
    gate.wait(stream)
    try:
        yield stream
    finally:
        gate.record(torch.npu.default_stream(device))
        stream.synchronize()


def fresh_values(length=1024):
    """Pinned, and unlike anything that was in device memory before."""
    return torch.full((length,), float(next(_serial))).pin_memory()


def late_copy(target, source, stream, delay=0.05):
    with torch.npu.stream(stream):
        _runtime.raw_stream(stream)
        with simulator.slow_copies(delay):
            target.copy_(source, non_blocking=True)
            _runtime.raw_stream(stream)


def late_upload(stream, delay=0.05):
    """A tensor that the stream will fill after a delay, and the values that it will then have."""
    values = fresh_values()
    with torch.npu.stream(stream):
        tensor = torch.empty(values.shape, device=stream.device)
    late_copy(tensor, values, stream, delay)
    return tensor, values


def read_on(stream, tensor):
    host = torch.empty(tensor.shape, dtype=tensor.dtype).pin_memory()
    with torch.npu.stream(stream):
        host.copy_(tensor, non_blocking=True)
        stream.synchronize()
    return host


@contextmanager
def hidden(*functions):
    """Make the core see a CANN that lacks these optional functions."""
    _runtime.start()
    for function in functions:
        _C.hide_function(function, True)
    try:
        yield
    finally:
        for function in functions:
            _C.hide_function(function, False)
