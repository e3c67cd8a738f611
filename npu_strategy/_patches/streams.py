"""Lets torch's generic streams and events work with those of `torch.npu`, in both directions.

`torch.accelerator.current_stream()` and `torch.Stream()` give generic streams, and torch mixes them
with the device's events itself, as in FSDP 2 and in compiled graphs. Each side's C++ takes the
other's objects for its own. A generic stream sees an NPU's event as never recorded, and does not
wait. torch_npu's event looks for its stream in the memory that follows a generic one.

The first table can go when `torch.Stream` calls the event's own methods, and the second when
torch_npu checks its arguments:
https://github.com/pytorch/pytorch/blob/main/torch/csrc/Stream.cpp
https://github.com/Ascend/pytorch/blob/master/torch_npu/csrc/npu/Event.cpp
"""

import functools
from typing import Any

import torch

from npu_strategy import _runtime
from npu_strategy._applier import Patch, Stock, Table

# `transfer_to_npu` gives the name `torch.Event` to a class of its own.
_GenericEvent = torch._C.Event


def install() -> None:
    TABLE.require()
    if _runtime.torch_npu():
        _torch_npu_table().require()


def _wait_event(stock: Stock, stream: Any, event: Any) -> None:
    """Have any event but a generic one do the waiting itself, as `torch.npu.Stream` does."""
    if type(event) is _GenericEvent:
        stock(stream, event)
    else:
        event.wait(stream)


def _record_event(stock: Stock, stream: Any, event: Any = None) -> Any:
    """Have any event but a generic one record itself."""
    if event is None or type(event) is _GenericEvent:
        return stock(stream, event)
    event.record(stream)
    return event


def _with_npu_stream(stock: Stock, event: Any, stream: Any) -> None:
    stock(event, _runtime.checked_stream(stream))


def _only_to_npu_event(stock: Stock, event: Any, end_event: Any) -> Any:
    if not isinstance(end_event, _runtime.torch_npu()._C._NPUEventBase):
        raise TypeError(
            f"A torch.npu.Event can be timed only against another, and not against {end_event!r}. "
            "Make both events with the same class."
        )
    return stock(event, end_event)


TABLE = Table(
    "torch",
    [
        Patch("torch", "Stream.wait_event", _wait_event),
        Patch("torch", "Stream.record_event", _record_event),
    ],
)


@functools.cache
def _torch_npu_table() -> Table:
    """Return the patches to the base of torch_npu's events, which the built-in lane lacks."""
    wrappers: dict[str, Stock] = {
        "record": _with_npu_stream,
        "wait": _with_npu_stream,
        "elapsed_time": _only_to_npu_event,
    }
    # Only the releases with external events have this method.
    if hasattr(_runtime.torch_npu()._C._NPUEventBase, "reset"):
        wrappers["reset"] = _with_npu_stream
    patches = [Patch("torch_npu._C", f"_NPUEventBase.{name}", wrappers[name]) for name in wrappers]
    return Table("torch_npu", patches)
