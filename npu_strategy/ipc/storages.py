"""The device memory behind a shared storage: whose it is, and how it is exported."""

from __future__ import annotations

import mmap
import threading
import weakref
from collections.abc import Callable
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

#: A call of a function that is written in C.
Step = Callable[[], object]

_lock = threading.RLock()
# By device: the segment that small blocks are being cut from, and how much of it is gone.
_slabs: dict[int, tuple[weakref.ref[InUse[_C.ipc.Segment]], int]] = {}
# The segments of torch_npu's that hold a shared block, and so cannot have been freed.
_known_segments: weakref.WeakSet[_Segment] = weakref.WeakSet()


@dataclass(eq=False)
class _Segment:
    """One allocation that an allocator got from CANN."""

    device: int
    base: int
    size: int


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
    #: Set if they are another process's.
    hold: InUse[_C.ipc.Hold] | None = None
    #: If they were another process's and went with it, how that happened.
    lost: str = ""
    #: For a loader's buffer, the streams that ``record_stream`` has named.
    streams: list[Any] | None = None
    _storage: weakref.ref[torch.UntypedStorage] | None = field(default=None, init=False)

    def part(self, offset: int, size: int, keeper: object) -> Memory:
        """Return a range of these bytes, which keeps both them and `keeper` alive."""
        address = self.address + offset
        return Memory(self.device, address, size, (self, keeper), self.base, self.segment_size)

    def storage(self) -> torch.UntypedStorage:
        """Return the one storage over these bytes. It keeps this object alive."""
        with _lock:
            storage = _runtime.follow_storage(self._storage) if self._storage else None
            if storage is None:
                # On torch 2.7 a freed storage's Python object may live on. It must let go of this
                # memory, or the process that sent it could not end.
                if self._storage and (freed := self._storage()) is not None:
                    vars(freed).pop(_OWNER, None)
                storage = self.new_storage()
                run_unbroken(self.steps_to_adopt(storage))
            return storage

    def new_storage(self) -> torch.UntypedStorage:
        """Return a storage over these bytes that cannot be resized, and does not keep them."""
        return _storage_at(self.device, self.address, self.size)

    def as_bytes(self) -> torch.Tensor:
        storage = self.storage()
        empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
        return empty.set_(storage, 0, (self.size,), (1,))

    def mark_lost(self, reason: str) -> None:
        """Make every later use of the storage raise."""
        storage = self.storage()
        if not self.lost:
            _C.ipc.forbid_access(_described(storage))
            self.lost = reason

    def steps_to_adopt(
        self, storage: torch.UntypedStorage, swap: torch.UntypedStorage | None = None
    ) -> list[Step]:
        """Return the steps that make `storage` the one over these bytes, for `run_unbroken`.

        With `swap`, the storage first exchanges its memory with that one's.
        """
        steps = [] if swap is None else [_step_to_swap(storage, swap)]
        steps.append(partial(setattr, storage, _OWNER, self))
        steps.append(partial(setattr, self, "_storage", weakref.ref(storage)))
        return steps

    def publish(self, stream: int | None) -> _C.ipc.Handle:
        """Publish these bytes, and return a message whose reader waits for the stream's work.

        With no stream the memory must be idle, and `revoke_unread` spares the message.
        """

        def publish() -> _C.ipc.Handle:
            if self.hold is not None:
                assert stream is not None
                return _C.ipc.relay(self.hold.resource.handle, self.device, stream)
            offset = self.address - self.base
            return _C.ipc.publish(
                self.device, self.base, self.segment_size, offset, self.size, stream
            )

        return lifetimes.send(self, publish, standing=stream is None)


def run_unbroken(steps: list[Step]) -> None:
    """Run the steps with no bytecode between them, so neither Ctrl-C nor a thread can cut in."""
    list(map(partial.__call__, steps))  # type: ignore[arg-type]


def padded(size: int) -> int:
    """Return the bytes that a block of this size takes in a segment."""
    return -(-(size + _TAIL) // _ALIGNMENT) * _ALIGNMENT


def allocate(device: int, size: int) -> Memory:
    """Return exportable memory that no stream has used. It bypasses the device's allocator."""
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


def is_lost(storage: torch.UntypedStorage) -> bool:
    """Whether the storage's bytes were those of a process that has ended."""
    memory: Memory | None = getattr(storage, _OWNER, None)
    if memory is None:
        return False
    hold = memory.hold
    return bool(memory.lost) or (hold is not None and not hold.resource.producer_alive())


def known_memory(storage: torch.UntypedStorage) -> Memory | None:
    """Return the `Memory` of a storage that was shared or received, and has not moved since."""
    memory: Memory | None = getattr(storage, _OWNER, None)
    if memory and memory.lost:
        raise _C.ipc.HandleError(memory.lost)
    if memory and (memory.address, memory.size) == (storage.data_ptr(), storage.nbytes()):
        return memory
    return None


def exportable(tensor: torch.Tensor) -> Memory:
    """Return the memory of the tensor's storage, moving it if CANN cannot export it where it is."""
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
        segment = _exportable_segment(storage.device.index, storage.data_ptr())
        return _moved(storage) if segment is None else _in_place(storage, segment)


def _exportable_segment(device: int, address: int) -> _Segment | None:
    """Return the allocator's segment around the address, or None if CANN cannot export it."""
    extent = _C.segment_of(device, address)
    if extent is None:
        return _segment_of_torch_npu(device, address) if _runtime.torch_npu() else None
    return None if any(number % mmap.PAGESIZE for number in extent) else _Segment(device, *extent)


def _segment_of_torch_npu(device: int, address: int) -> _Segment | None:
    """The segment of torch_npu's caching allocator around the address, if CANN can export it.

    torch_npu's own export is not used: it admits every process that learns the key, and counts
    its readers in a file of /dev/shm that a signal leaves behind.
    """
    _runtime.check_health([device])
    for known in _known_segments:
        if known.device == device and 0 <= address - known.base < known.size:
            return known
    for entry in _runtime.npu().memory_snapshot():
        if entry["device"] == device and 0 <= address - entry["address"] < entry["total_size"]:
            segment = _Segment(device, entry["address"], entry["total_size"])
            if entry["is_expandable"] or not _C.ipc.can_export(device, segment.base, segment.size):
                return None
            _known_segments.add(segment)
            return segment
    return None


def _in_place(storage: torch.UntypedStorage, segment: _Segment) -> Memory:
    """Share a storage where it lies, by taking its block so that the allocator cannot reuse it."""
    device, address, size = storage.device.index, storage.data_ptr(), storage.nbytes()
    # The block goes to a storage that only we have, and the user's can no longer be resized.
    keeper = _storage_at(device, address, size)
    # A tuple drops its last member first, so the segment is forgotten before the block is freed.
    block = InUse(device, (keeper, segment), address, size)
    memory = Memory(device, address, size, block, segment.base, segment.size)
    run_unbroken(memory.steps_to_adopt(storage, swap=keeper))
    return memory


def _moved(storage: torch.UntypedStorage) -> Memory:
    """Copy a storage into exportable memory, and point it and all its tensors there."""
    memory = allocate(storage.device.index, storage.nbytes())
    _runtime.npu().synchronize(memory.device)
    _C.ipc.copy(memory.device, memory.address, storage.data_ptr(), memory.size)
    run_unbroken(memory.steps_to_adopt(storage, swap=memory.new_storage()))
    return memory


def _step_to_swap(first: torch.UntypedStorage, second: torch.UntypedStorage) -> Step:
    """Return a step that exchanges the memory of two storages.

    The core does it for a torch that has no method for that. That branch can go when every torch
    that we support has `_swap_data_ptr_`.
    """
    if hasattr(first, "_swap_data_ptr_"):
        return partial(cast(Any, first)._swap_data_ptr_, second)
    step = partial(_C.ipc.swap_memory, _described(first), _described(second))
    vars(step)["storages"] = first, second  # Their descriptions do not keep them alive.
    return step


def _described(storage: torch.UntypedStorage) -> _C.ipc.TorchStorage:
    data, size = storage.data_ptr(), storage.nbytes()
    return _C.ipc.TorchStorage(storage._cdata, data, size, storage.resizable())


def _new_segment(device: int, size: int) -> InUse[_C.ipc.Segment]:
    """Get a segment from CANN. If memory is short, release what is cached and try once more."""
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
    """Return a storage over bytes that it does not own."""
    # torch_npu takes every NPU storage for its own subclass, which only its own function makes.
    construct = (_runtime.torch_npu() or torch)._C._construct_storage_from_data_pointer
    storage: torch.UntypedStorage = construct(address, torch.device("npu", device), size)
    return storage
