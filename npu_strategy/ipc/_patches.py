"""Teaches ``multiprocessing`` to send NPU tensors. Everything else is sent as before."""

import functools
import pickle
import threading
from collections.abc import Callable
from multiprocessing import queues
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from npu_strategy import _C

# How many objects of a message `put` looks at, in search of tensors.
_MOST_INSPECTED = 4096

_feeder = threading.local()


def install() -> None:
    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    for kind in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, functools.partial(_reduce, reducers[kind]))
    for queue in (queues.Queue, queues.JoinableQueue):
        queue.put = _sharing_first(queue.put)  # type: ignore[method-assign]
    torch.get_device_module("npu").ipc_collect = _collecting_after(
        getattr(torch.get_device_module("npu"), "ipc_collect", None)
    )


def _reduce(stock: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
    if tensor.device.type != "npu":
        return stock(tensor)
    from npu_strategy.ipc import _tensors

    handle = getattr(_feeder, "handles", {}).pop(id(tensor), None) or _tensors.share(tensor)
    # A loader's last batches outlive the worker that made them, and its memory does not.
    in_worker = torch.utils.data.get_worker_info() is not None
    return (_tensors.open_copy if in_worker else _tensors.Handle.open), (handle,)


def _sharing_first(stock: Callable[..., None]) -> Callable[..., None]:
    """A queue pickles later, on a thread that knows nothing of the caller's streams."""

    @functools.wraps(stock)
    def put(self: object, obj: object, block: bool = True, timeout: float | None = None) -> None:
        tensors = _npu_tensors_in(obj) if _C.started() else None
        if not tensors:
            return stock(self, obj, block, timeout)
        from npu_strategy.ipc import _tensors

        message = _Message(obj, tensors)
        try:
            for identity, tensor in tensors.items():
                message.handles[identity] = _tensors.share(tensor)
            return stock(self, message, block, timeout)
        except BaseException:
            message.revoke_unsent()
            raise

    return put


class _Message:
    """Arrives as the object itself."""

    def __init__(self, obj: object, tensors: dict[int, torch.Tensor]) -> None:
        self._obj = obj
        self._tensors = tensors  # keeps their ids from being reused
        self.handles: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        _feeder.handles = dict(self.handles)
        try:
            pickled = bytes(ForkingPickler.dumps(self._obj))
            self.handles = _feeder.handles
            return pickle.loads, (pickled,)
        finally:
            del _feeder.handles
            self.revoke_unsent()

    def revoke_unsent(self) -> None:
        for handle in self.handles.values():
            handle.revoke()


def _npu_tensors_in(obj: object) -> dict[int, torch.Tensor]:
    found = {}
    objects = [obj]
    for item in objects:
        if type(item) in (torch.Tensor, torch.nn.Parameter):
            assert isinstance(item, torch.Tensor)
            if item.device.type == "npu":
                found[id(item)] = item
        elif isinstance(item, (list, tuple, dict)) and len(objects) + len(item) <= _MOST_INSPECTED:
            objects.extend(item.values() if isinstance(item, dict) else item)
    return found


def _collecting_after(stock: Callable[[], object] | None) -> Callable[[], None]:
    def ipc_collect() -> None:
        """Free the memory that was sent to other processes, and that none of them holds."""
        from npu_strategy.ipc import _tensors

        _tensors.collect()
        if stock is not None:
            stock()

    return ipc_collect
