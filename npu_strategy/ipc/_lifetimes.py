"""Keeps shared memory while other processes or queued work may use it, and lets go afterwards.

One background thread does the waiting, so dropping a tensor never blocks.
"""

import atexit
import contextlib
import multiprocessing.util
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from npu_strategy import _C

T = TypeVar("T")

_POLL_SECONDS = 0.02
# With few messages out, looking at all of them is cheaper than waiting for the thread to do so.
_FEW_MESSAGES = 32


class _Message(NamedTuple):
    handle: _C.ipc.Handle
    kept: Any
    standing: bool


# By slot of this process's ledger.
_sent: dict[int, _Message] = {}
_sent_lock = threading.Lock()
# `__del__` may interrupt any code, so these two take no lock.
_dropped: deque[tuple[int, object]] = deque()
_wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
_release_lock = threading.Lock()
_thread: threading.Thread | None = None
_exiting = False


class InUse(Generic[T]):
    """A resource that is let go only after all the work that its device has queued by then."""

    def __init__(self, device: int, resource: T) -> None:
        self.device = device
        self.resource = resource
        watch()

    def __del__(self, dropped: Any = _dropped, wakeups: Any = _wakeups) -> None:
        dropped.append((self.device, self.__dict__.pop("resource")))
        wakeups.put(None)


def send(kept: object, publish: Callable[[], _C.ipc.Handle], standing: bool) -> _C.ipc.Handle:
    """Keep an object for as long as the message that ``publish`` makes is unread or held."""
    watch()
    if 0 < len(_sent) <= _FEW_MESSAGES:
        _forget_released()
    with _sent_lock:
        handle = publish()
        if not _sent:
            _wakeups.put(None)
        _sent[handle.slot] = _Message(handle, kept, standing)
    return handle


def kept_for(hold: _C.ipc.Hold) -> Any:
    return _sent[hold.handle.slot].kept


def revoke_unread() -> None:
    """All but the loaders' buffers, which stay on offer until their loader is done with them."""
    with _sent_lock:
        for message in _sent.values():
            if not message.standing:
                _C.ipc.revoke(message.handle)
    collect()


def collect() -> None:
    """Let go of all that can go. Waits for the devices concerned."""
    # Letting go of what this process sent to itself can make more of it free.
    while _C.started() and (_forget_released() | _release_dropped()):
        pass


def watch() -> None:
    global _thread
    if _thread is None:
        with _release_lock:
            if _thread is None:
                _thread = threading.Thread(target=_work, name="npu_strategy.ipc", daemon=True)
                _thread.start()
                # Later than torch_npu's, so it runs while the device is still there.
                atexit.register(_at_exit)


def _forget_released() -> bool:
    with _sent_lock:
        released = [_sent.pop(slot) for slot in _C.ipc.collect()]
    return bool(released)


def _release_dropped() -> bool:
    npu = torch.get_device_module("npu")
    with _release_lock:
        dropped = [_dropped.popleft() for _ in range(len(_dropped))]
        for device in {device for device, _ in dropped}:
            # A failed device runs nothing more, and keeps its error for the user's next call.
            with contextlib.suppress(RuntimeError):
                if threading.current_thread() is _thread:
                    npu.set_device(device)  # or it would go back to device 0, and start that
                npu.synchronize(device)
        count = len(dropped)
        dropped.clear()
    return count > 0


def _work() -> None:
    while True:
        with contextlib.suppress(queue.Empty):
            _wakeups.get(timeout=_POLL_SECONDS if _sent else None)
            while True:
                _wakeups.get_nowait()
        if _exiting:
            return
        collect()


def _at_exit() -> None:
    global _exiting
    if not _C.started():
        return
    if _sent:
        # It waits for the children, which may have our tensors, but would do so too late.
        multiprocessing.util._exit_function()  # type: ignore[attr-defined]
    _exiting = True
    _wakeups.put(None)
    assert _thread is not None
    _thread.join(timeout=10)
    _C.ipc.begin_exit()
