"""The device memory behind a shared storage: whose it is, and how it is exported."""

from __future__ import annotations

import mmap
import threading
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch

from npu_strategy import _C, _runtime
from npu_strategy.ipc import lifetimes
from npu_strategy.ipc.lifetimes import InUse

# These match torch_npu's allocator. CANN's kernels may touch 32 bytes past a block's end.
_ALIGNMENT, _TAIL = 512, 32
# Up to this size, blocks share a segment.
_LARGEST_SMALL_BLOCK = 2**20

_OWNER = "_npu_strategy_memory"

_lock = threading.RLock()
# By device: the segment that small blocks are being cut from, and how much of it is gone.
_slabs: dict[int, tuple[weakref.ref[InUse[_C.ipc.Segment]], int]] = {}


class UnmovableError(RuntimeError):
    """CANN cannot export a storage where it is, and torch cannot move it."""

    def __init__(self, expandable: bool) -> None:
        super().__init__(expandable)
        #: It lies in an expandable segment of torch_npu's.
        self.expandable = expandable

    def __str__(self) -> str:
        otherwise = "turn `expandable_segments` off" if self.expandable else "use kind 'caching'"
        return (
            "CANN cannot export this tensor's memory, and this version of torch cannot move a "
            "storage. Allocate the tensor with npu_strategy.ipc.empty(), or in the allocator's "
            f"settings {otherwise}."
        )


@dataclass(eq=False)
class Memory:
    """Bytes that stay where they are for as long as this object lasts."""

    device: int
    address: int
    size: int
    keeper: object
    #: The allocation around them.
    base: int = 0
    segment_size: int = 0
    #: Set if torch_npu has exported that allocation.
    key: bytes = b""
    #: Set if they are another process's.
    hold: InUse[_C.ipc.Hold] | None = None
    #: For a loader's buffer, the streams that ``record_stream`` has named.
    streams: list[Any] | None = None
    _storage: weakref.ref[torch.UntypedStorage] | None = field(default=None, init=False)

    def part(self, offset: int, size: int, keeper: object) -> Memory:
        address = self.address + offset
        return Memory(self.device, address, size, (self, keeper), self.base, self.segment_size)

    def storage(self) -> torch.UntypedStorage:
        """The one storage over these bytes. It keeps this object."""
        with _lock:
            storage = self._storage() if self._storage else None
            if storage is None:
                storage = _storage_at(self.device, self.address, self.size)
                self.adopt(storage)
            storage._fix_weakref()  # type: ignore[attr-defined]
            return storage

    def adopt(
        self, storage: torch.UntypedStorage, swap: torch.UntypedStorage | None = None
    ) -> None:
        """Have the storage keep this object, after it has exchanged its bytes with `swap`."""
        steps = [] if swap is None else [partial(cast(Any, storage)._swap_data_ptr_, swap)]
        steps.append(partial(setattr, storage, _OWNER, self))
        steps.append(partial(setattr, self, "_storage", weakref.ref(storage)))
        # No bytecode runs between these, so Ctrl-C cannot leave a storage whose bytes nobody keeps.
        list(map(partial.__call__, steps))

    def publish(self, stream: int | None) -> _C.ipc.Handle:
        """A message that is ordered after the stream's work.

        With no stream the memory must be idle, and `revoke_unread` spares the message.
        """

        def publish() -> _C.ipc.Handle:
            if self.hold is not None:
                assert stream is not None
                return _C.ipc.relay(self.hold.resource.handle, self.device, stream)
            offset = self.address - self.base
            return _C.ipc.publish(
                self.device, self.base, self.segment_size, offset, self.size, self.key, stream
            )

        return lifetimes.send(self, publish, standing=stream is None)


def padded(size: int) -> int:
    return -(-(size + _TAIL) // _ALIGNMENT) * _ALIGNMENT


def allocate(device: int, size: int) -> Memory:
    """Exportable memory that no stream has used. It does not come from the device's allocator."""
    room = padded(size)
    if room > _LARGEST_SMALL_BLOCK:
        segment, used = _new_segment(device, room), 0
    else:
        with _lock:
            reference, used = _slabs.get(device, (lambda: None, 0))
            if (slab := reference()) is None or used + room > slab.resource.size:
                slab, used = _new_segment(device, room), 0
            _slabs[device] = weakref.ref(slab), used + room
        segment = slab
    base = segment.resource.base
    return Memory(device, base + used, size, segment, base, segment.resource.size)


def known_memory(storage: torch.UntypedStorage) -> Memory | None:
    memory: Memory | None = getattr(storage, _OWNER, None)
    if memory and (memory.address, memory.size) == (storage.data_ptr(), storage.nbytes()):
        return memory
    return None


def exportable(tensor: torch.Tensor) -> Memory:
    """The memory of the tensor's storage, which is moved if CANN cannot export it where it is."""
    storage = tensor.untyped_storage()
    with _lock:
        if memory := known_memory(storage):
            return memory
        if _runtime.in_plain_format(tensor) is not tensor:
            raise RuntimeError(
                "Cannot share a tensor that is in one of Ascend's private formats. Convert it with "
                "torch_npu.npu_format_cast(tensor, 2)."
            )
        if not storage.resizable():
            raise RuntimeError(
                "Cannot share a tensor whose memory belongs to another library. Send a clone."
            )
        segment = _C.segment_of(storage.device.index, storage.data_ptr())
        if segment is None and _runtime.torch_npu():
            return _from_torch_npu(storage) or _moved(storage, expandable=True)
        if segment is None or any(number % mmap.PAGESIZE for number in segment):
            return _moved(storage, expandable=False)
        return _in_place(storage, *segment)


def _in_place(storage: torch.UntypedStorage, base: int, segment_size: int) -> Memory:
    device, address, size = storage.device.index, storage.data_ptr(), storage.nbytes()
    if not hasattr(storage, "_swap_data_ptr_"):
        return Memory(device, address, size, storage, base, segment_size)
    # The block goes to a storage that only we have, so that `resize_` cannot free it.
    keeper = _storage_at(device, address, size)
    memory = Memory(device, address, size, InUse(device, keeper, address, size), base, segment_size)
    memory.adopt(storage, swap=keeper)
    return memory


def _moved(storage: torch.UntypedStorage, *, expandable: bool) -> Memory:
    if not hasattr(storage, "_swap_data_ptr_"):
        raise UnmovableError(expandable)
    memory = allocate(storage.device.index, storage.nbytes())
    _runtime.npu().synchronize(memory.device)
    _C.ipc.copy(memory.device, memory.address, storage.data_ptr(), memory.size)
    memory.adopt(storage, swap=_storage_at(memory.device, memory.address, memory.size))
    return memory


class _TorchNpuCounter:
    """While it lasts, torch_npu believes that one consumer has the block, and keeps it."""

    def __init__(self, file: bytes, slot: int) -> None:
        self._native = _runtime.torch_npu()._C
        self._place = file, slot

    def __del__(self) -> None:
        if _C.ipc.may_release():
            self._native._release_ipc_counter_npu(*self._place)
            try:
                self._native._npu_ipc_collect()  # Freeing a block may use the task queue.
            except RuntimeError as error:
                _runtime.raise_in_main_thread(error)


def _from_torch_npu(storage: torch.UntypedStorage) -> Memory | None:
    """Takes the key of a block in torch_npu's caching allocator. The rest is done by our ledger."""
    _runtime.check_health([storage.device.index])  # Or else the next call might never return.
    device, handle, size, offset, file, slot, *_ = cast(Any, storage)._share_npu_()
    address = storage.data_ptr()
    counter = InUse(device, _TorchNpuCounter(file, slot), address, size)
    # A version, the kind of segment, and the key. An expandable segment has no key.
    if handle[:2] != b"\1c":
        return None
    key = handle[2:].partition(b"\0")[0]
    memory = Memory(device, address, size, counter, base=address - offset, key=key)
    memory.adopt(storage)
    return memory


def _new_segment(device: int, size: int) -> InUse[_C.ipc.Segment]:
    _runtime.open_device(device)
    try:
        segment = _C.ipc.Segment(device, size)
    except _C.OutOfMemory:
        lifetimes.collect()
        _runtime.npu().empty_cache()
        try:
            segment = _C.ipc.Segment(device, size)
        except _C.OutOfMemory as error:
            raise torch.OutOfMemoryError(str(error)) from None
    return InUse(device, segment, segment.base, segment.size)


def _storage_at(device: int, address: int, size: int) -> torch.UntypedStorage:
    # torch_npu takes every NPU storage for its own subclass, which only its own function makes.
    construct = (_runtime.torch_npu() or torch)._C._construct_storage_from_data_pointer
    storage: torch.UntypedStorage = construct(address, torch.device("npu", device), size)
    return storage
