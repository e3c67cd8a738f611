"""Streams and events, with torch_npu's names."""

from __future__ import annotations

from typing import Any

import torch
from torch.types import Device

from npu_strategy._sim.builtin import devices, lazy

_PRIVATE_USE = torch._C._autograd.DeviceType.PrivateUse1.value
_DEFAULT_STREAM_ID = 0


class Stream(torch.Stream):
    """A queue of work on one device. New ones come from a pool of 32."""

    def __new__(cls, device: Device = None, priority: int = 0, **identity: int) -> Stream:
        lazy.init()
        if not identity:
            pooled = torch.Stream(torch.device("npu", devices.index_of(device)), priority=priority)
            identity = _identity(pooled.device_index, pooled.stream_id)
        return super().__new__(cls, **identity)

    @property
    def npu_stream(self) -> int:
        return int(self.native_handle)  # type: ignore[attr-defined]

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: torch.Stream) -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def __repr__(self) -> str:
        return f"<torch.npu.Stream device={self.device} npu_stream={self.npu_stream:#x}>"


class Event(torch.Event):
    """A point in a stream's work. It belongs to the device that first records it."""

    # torch.Event times only against its exact class, so a plain one is recorded beside this one.
    _timer: torch.Event | None

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Event:
        if interprocess:
            raise NotImplementedError("For interprocess events, use npu_strategy.Event.")
        event = super().__new__(cls, "npu", blocking=blocking)
        event._timer = torch.Event("npu", enable_timing=True) if enable_timing else None
        return event

    @property
    def device(self) -> torch.device | None:  # type: ignore[override]
        return super().device if self.event_id else None

    def record(self, stream: torch.Stream | None = None) -> None:
        if self._timer is not None:
            self._timer.record(_checked(stream))
        super().record(_checked(stream))

    def wait(self, stream: torch.Stream | None = None) -> None:
        super().wait(_checked(stream))

    def elapsed_time(self, end_event: torch.Event) -> float:
        """Milliseconds. Unlike CUDA's, it waits for both events."""
        if not isinstance(end_event, Event):
            raise TypeError(f"Expected a torch.npu.Event, not {type(end_event).__name__}.")
        if self._timer is None or end_event._timer is None:
            raise RuntimeError("Both events must be created with enable_timing=True.")
        if self.device is None or end_event.device is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        self.synchronize()
        end_event.synchronize()
        return self._timer.elapsed_time(end_event._timer)


class StreamContext:
    """Makes a stream, and its device, current for a block. ``None`` changes nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._previous: list[torch.Stream] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._previous += [current_stream(), current_stream(self.stream.device)]
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            set_stream(self._previous.pop())
            set_stream(self._previous.pop())


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(_checked(stream))


def current_stream(device: Device = None) -> Stream:
    lazy.init()
    current = torch.accelerator.current_stream(devices.index_of(device))
    return Stream(**_identity(current.device_index, current.stream_id))


def default_stream(device: Device = None) -> Stream:
    return Stream(**_identity(current_stream(device).device_index, _DEFAULT_STREAM_ID))


def is_current_stream_capturing() -> bool:
    """Always false: the simulator has no graph capture."""
    return False


def _identity(device_index: int, stream_id: int) -> dict[str, int]:
    return {"stream_id": stream_id, "device_index": device_index, "device_type": _PRIVATE_USE}


def _checked(stream: object) -> torch.Stream:
    if stream is None:
        return current_stream()
    if not isinstance(stream, torch.Stream) or stream.device.type != "npu":
        raise TypeError(f"Expected a torch.npu.Stream, not {stream!r}.")
    return stream
