"""Teaches ``multiprocessing`` to send NPU tensors. Everything else is sent as before."""

import functools
import pickle
import threading
from collections.abc import Callable
from multiprocessing import queues
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from npu_strategy import _C, runtime

# How many objects of a message `put` looks at, in search of tensors.
_MOST_INSPECTED = 4096
# Their threads pickle what other threads have handed to them.
_PICKLING_LATER = ("multiprocessing.queues", "multiprocessing.pool")

_feeder = threading.local()


def install() -> None:
    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    for kind in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, functools.partial(_reduce, reducers[kind]))
    storage = torch.UntypedStorage
    ForkingPickler.register(storage, functools.partial(_reduce_storage, reducers[storage]))
    for queue in (queues.Queue, queues.JoinableQueue):
        queue.put = _sharing_first(queue.put)  # type: ignore[method-assign]
    npu = torch.get_device_module("npu")
    npu.ipc_collect = _collecting_after(getattr(npu, "ipc_collect", None))
    storage.is_shared = _true_on_npus(storage.is_shared)  # type: ignore[method-assign,assignment]


@functools.cache
def watch_record_stream() -> None:
    """The allocators ignore it for a loader's buffers, which are not theirs."""
    from npu_strategy.ipc import _memory

    stock = torch.Tensor.record_stream

    @functools.wraps(stock)
    def record_stream(self: torch.Tensor, s: Any) -> None:
        stock(self, s)
        memory = _memory.known(self.untyped_storage()) if torch._C._has_storage(self) else None
        if memory is not None and memory.streams is not None:
            memory.streams.append(runtime.checked_stream(s))

    torch.Tensor.record_stream = record_stream  # type: ignore[method-assign,assignment]


def _reduce(stock: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
    if tensor.device.type != "npu":
        return stock(tensor)
    from npu_strategy.ipc import _tensors

    if (handle := getattr(_feeder, "handles", {}).pop(id(tensor), None)) is None:
        target = getattr(threading.current_thread(), "_target", None)
        if getattr(target, "__module__", None) in _PICKLING_LATER:
            # The sender's stream is not known here, so wait for all of them.
            torch.get_device_module("npu").set_device(tensor.device)
            torch.get_device_module("npu").synchronize(tensor.device)
        if (handle := _handle_of(tensor)) is None:
            return stock(tensor)
    # A loader's last batches outlive the worker that made them, and its memory does not.
    return (_tensors.open_copy if _in_worker() else _tensors.Handle.open), (handle,)


def _reduce_storage(stock: Callable[[Any], Any], storage: torch.UntypedStorage) -> Any:
    if storage.device.type == "npu":
        raise RuntimeError(
            "Cannot share a bare NPU storage, or an NPU tensor of a subclass other than Parameter. "
            "Send tensor.as_subclass(torch.Tensor)."
        )
    return stock(storage)


def _handle_of(tensor: torch.Tensor) -> Any:
    """None if only torch_npu's own mechanism can send it."""
    from npu_strategy.ipc import _memory, _tensors

    try:
        return _tensors.share(tensor)
    except _memory.UnmovableError as error:
        if _in_worker():
            copy = _tensors.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            return _tensors.share(copy.copy_(tensor.detach()).requires_grad_(tensor.requires_grad))
        if error.expandable:
            return None
        raise


def _in_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def _sharing_first(stock: Callable[..., None]) -> Callable[..., None]:
    """A queue pickles later, on a thread that knows nothing of the caller's streams."""

    @functools.wraps(stock)
    def put(self: object, obj: object, block: bool = True, timeout: float | None = None) -> None:
        tensors = _npu_tensors_in(obj) if _C.started() else None
        if not tensors:
            return stock(self, obj, block, timeout)
        message = _Message(obj, tensors)
        try:
            for identity, tensor in tensors.items():
                if handle := _handle_of(tensor):
                    message.handles[identity] = handle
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


def _true_on_npus(stock: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Older versions of torch say so of no device but CUDA."""

    @functools.wraps(stock)
    def is_shared(self: torch.UntypedStorage) -> bool:
        return self.device.type == "npu" or stock(self)

    return is_shared


def _collecting_after(stock: Callable[[], object] | None) -> Callable[[], None]:
    def ipc_collect() -> None:
        """Free the memory that was sent to other processes, and that none of them holds."""
        from npu_strategy.ipc import _tensors

        _tensors.collect()
        if stock is not None:
            stock()

    return ipc_collect
