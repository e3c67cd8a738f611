"""Notices writes through `.data`, from any thread and at any time.

A step's mode sees only its own thread, and only until the step ends. Other writes show in a
tensor's version counter, unless they go through `.data`, whose result has a counter of its own. So
`Tensor.data` is replaced by a descriptor that lists each such alias with its storage, and a `Watch`
reads the counters of the aliases that overlap its tensor. Fused optimizers change no counter at
all, so each optimizer's step counts as a write too. `uncounted_writes.py` reports the others.

After `b.data = a.data`, two tensors share memory and neither's counter shows a write to the other.
So a watch also reads the counters of the other *owners*: the tensors whose `.data` was read or set.

All this can go if torch comes to count such writes. That it does not is by design: see the note
"Version Counter Sharing" in
https://github.com/pytorch/pytorch/blob/v2.13.0/c10/core/TensorImpl.h.
"""

import functools
import gc
import math
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from npu_strategy import _runtime
from npu_strategy.parallel import torch_internals
from npu_strategy.parallel.torch_internals import DisableTorchFunction
from npu_strategy.parallel.weak import LiveSet, follow

_ORDINARY = (Tensor, torch.nn.Parameter)
_Span = tuple[float, float]
"""The start and the end of a range of bytes in a storage."""
# After this many aliases of one storage have died, `_replace_counters` searches the heap.
_COUNTERS_PER_SEARCH = 256

suspects: LiveSet["Watch"] = LiveSet()
"""The watches that have met an alias or a write. While there are none, no copy can be stale."""
_all_watches: LiveSet["Watch"] = LiveSet()


class Record:
    """What is known of one storage. It is an attribute of the storage, and is freed with it."""

    __slots__ = (
        "__weakref__",
        "aliases",
        "counters",
        "deaths",
        "kept",
        "owners",
        "rewrites",
        "storage",
        "watches",
    )

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = weakref.ref(storage)
        self.aliases: dict[int, tuple[weakref.ref[Tensor], _Span]] = {}
        """The living results of `.data`, by id, each with the bytes that it covers."""
        self.counters: list[tuple[Tensor, _Span]] = []
        """The version counters of dead aliases, which a `detach()` of theirs may still use."""
        self.deaths = 0
        """How many counters were added since the last search for those that are in use."""
        self.owners: dict[int, tuple[Tensor, _Span]] = {}
        """The owners' version counters, by id. A weak reference would break `swap_tensors`."""
        self.watches: LiveSet[Watch] = LiveSet()
        self.kept: list[object] = []
        """Objects that must live as long as the storage does."""
        self.rewrites = 0
        """How often copies that were made of the storage have been written to since."""

    def users(self) -> float:
        """Count the tensors that use the storage. The result is infinite if torch cannot tell."""
        storage = _runtime.follow_storage(self.storage)
        return 0 if storage is None else _runtime.use_count(storage) - 1  # Less `storage` itself.

    def add(self, alias: Tensor, span: _Span) -> None:
        """List an alias without keeping it, or the storage, alive."""
        key, users, record = id(alias), self.users(), weakref.ref(self)
        counter = _counter_of(alias)

        # While Python exits, this module's globals may be gone.
        def on_death(_: object, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
            if not is_exiting() and (own := record()) is not None:
                own.aliases.pop(key, None)
                if own.users() >= users + 1:  # Something that was made meanwhile lives on.
                    own.counters.append((counter, span))
                    own.deaths += 1

        self.aliases[key] = weakref.ref(alias, on_death), span

    def aliases_in(self, span: _Span, tensor_id: int) -> list[Tensor]:
        """List the tensors whose counters would show a write to these bytes of that tensor."""
        if self.users() <= 1:
            self.counters, self.deaths = [], 0
            self.owners = {key: own for key, own in self.owners.copy().items() if key == tensor_id}
        found = [follow(alias) for alias, own in list(self.aliases.values()) if _overlap(own, span)]
        found += [counter for counter, own in list(self.counters) if _overlap(own, span)]
        found += [
            counter
            for key, (counter, own) in self.owners.copy().items()
            if key != tensor_id and _overlap(own, span)
        ]
        return [alias for alias in found if alias is not None and id(alias) != tensor_id]


def _counter_of(tensor: Tensor) -> Tensor:
    """Return a tensor that shares the version counter of `tensor`, and none of its memory."""
    with torch_internals.DisableTorchDispatch():  # This is no business of a dispatch mode's.
        counter = tensor.detach()
        torch_internals.stock_data.__set__(counter, _nothing_on(tensor.device))
    return counter


@functools.cache
def _nothing_on(device: torch.device) -> Tensor:
    """Return an empty tensor on `device`, for a counter to hold in place of real memory."""
    with torch_internals.InferenceMode(False):
        return torch.empty(0, device=device)


def record_of(tensor: Tensor) -> Record:
    """Return the record of the tensor's storage, and make one if there is none."""
    storage = tensor.untyped_storage()
    attributes = vars(storage)
    record: Record = attributes.get("_npu_dp") or attributes.setdefault("_npu_dp", Record(storage))
    return record


def _span(tensor: Tensor) -> _Span:
    """Return a range of bytes in the storage that includes all of the tensor's."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + tensor.nbytes if tensor.is_contiguous() else math.inf


def _overlap(first: _Span, second: _Span) -> bool:
    return first[0] < second[1] and second[0] < first[1]


class Watch:
    """Counts the writes to a tensor's memory that the tensor's own version counter misses.

    It keeps the memory alive only once there is an alias or a write.
    """

    __slots__ = ("__weakref__", "_aliases", "_offset", "_span", "_tensor_id", "held", "record")

    def __init__(self, tensor: Tensor) -> None:
        self.record, self._span, self._tensor_id = record_of(tensor), _span(tensor), id(tensor)
        self.held: Tensor | None = None
        """The watched tensor or an alias of it, once something has told of a write to it."""
        self._aliases: list[Tensor] = []
        self._offset = 0
        self.record.watches.add(self)
        _all_watches.add(self)
        has_other_owners = len(self.record.owners) > (self._tensor_id in self.record.owners)
        if self.record.aliases or self.record.counters or has_other_owners:
            self.update_aliases()

    def writes(self) -> int:
        """Return a number that starts at 0 and grows with each write."""
        if not self._aliases:
            return self._offset
        return self._offset + sum(map(torch_internals.version_of, self._aliases))

    def note_write(self, tensor: Tensor | None = None) -> None:
        """Count a write that no alias shows. `tensor` is the watched one or an alias of it."""
        self._offset += 1
        if tensor is not None:
            self.held = tensor
        suspects.add(self)

    def update_aliases(self) -> None:
        """Hold the aliases that exist now, and let go of those that no one else holds."""
        self._offset = self.writes()
        self._aliases = []
        aliases = self.record.aliases_in(self._span, self._tensor_id)
        self._offset -= sum(map(torch_internals.version_of, aliases))
        self._aliases = aliases
        if aliases:
            suspects.add(self)


def _is_dense_on_npu(tensor: Any) -> bool:
    """Say whether `tensor` is a plain strided NPU tensor, the only kind that is ever copied."""
    return (
        type(tensor) in _ORDINARY
        and not tensor.is_cpu
        and tensor.device.type == "npu"
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and torch_internals.has_storage(tensor)
    )


def _list_alias(alias: Tensor) -> None:
    """Add a tensor to the aliases of its storage, and tell the watches that it overlaps."""
    record, span, has_counter = record_of(alias), _span(alias), not alias.is_inference()
    if has_counter and id(alias) not in record.aliases:
        record.add(alias, span)
    for watch in record.watches:
        if not _overlap(watch._span, span):
            continue
        if has_counter:
            watch.update_aliases()
        else:
            watch.note_write()


def _root_of(tensor: Tensor) -> Tensor:
    """Return the tensor that `tensor` is a view of, or `tensor` itself if it is no view."""
    return tensor if (base := torch_internals.base_of(tensor)) is None else base


def _list_owner(tensor: Tensor) -> None:
    """Keep the version counter of a tensor whose memory may be written to under other counters."""
    owner = _root_of(tensor)
    if _is_dense_on_npu(owner) and not owner.is_inference():
        with torch_internals.InferenceMode(False):
            record_of(owner).owners[id(owner)] = _counter_of(owner), _span(owner)


def _list_sharer(tensor: Tensor) -> None:
    """List a tensor that the garbage collector knows, and whose storage has other users."""
    tensor = follow(weakref.ref(tensor))  # Perhaps only C++ held it.
    if type(tensor) is Tensor:
        _list_alias(tensor)
    else:
        _list_owner(tensor)


def _replace_counters() -> None:
    """List the living tensors in place of the counters of dead aliases, which would pile up.

    Only a search can tell which counters are still in use. One search serves all storages.
    """
    tensors = [found for found in gc.get_objects() if type(found) in _ORDINARY]
    # The search misses what `gc.freeze` has hidden. A counter is older than its users.
    seen = set(map(id, tensors))
    records = set()
    for tensor in filter(_is_dense_on_npu, tensors):
        record = vars(tensor.untyped_storage()).get("_npu_dp")
        if record is not None and record.deaths:
            records.add(record)
            _list_sharer(tensor)
    for record in records:
        record.deaths = 0
        record.counters = [each for each in record.counters if id(each[0]) not in seen]


class _Data:
    """Stands in for `Tensor.data`, and lists what each read or assignment makes an alias of."""

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:  # `__torch_function__` knows the attribute by torch's own descriptor.
            return torch_internals.stock_data
        alias = torch_internals.stock_data.__get__(tensor)
        with DisableTorchFunction():
            if _is_dense_on_npu(alias):
                _list_owner(tensor)
                _list_alias(alias)
                if record_of(alias).deaths >= _COUNTERS_PER_SEARCH:
                    _replace_counters()
        return alias

    def __set__(self, tensor: Tensor, value: Tensor) -> None:
        with DisableTorchFunction():
            watches = [watch for watch in _watches_on(tensor) if watch._tensor_id == id(tensor)]
            if _is_dense_on_npu(tensor):
                record_of(tensor).owners.pop(id(tensor), None)
        torch_internals.stock_data.__set__(tensor, value)
        with DisableTorchFunction():
            for watch in watches:
                watch.note_write(tensor)
            if _is_dense_on_npu(value):
                _list_owner(tensor)
                if record_of(value).users() > 2:  # `value` may be a `detach()` of a third tensor.
                    _list_owner(value)
                _list_alias(_root_of(value))


def data_unlisted(tensor: Tensor) -> Tensor:
    """Return `tensor.data`, for an alias whose writes no watch should count."""
    alias: Tensor = torch_internals.stock_data.__get__(tensor)
    return alias


def _after_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Count a write to each parameter, in whatever way the optimizer has made it."""
    note_writes(weight for group in optimizer.param_groups for weight in group["params"])


def note_writes(tensors: Iterable[Tensor]) -> None:
    """Count a write to the memory of these tensors, wherever that is being watched."""
    if torch.compiler.is_compiling() or not _all_watches:  # Compiled code changes the counters.
        return
    with DisableTorchFunction(), torch_internals.DisableTorchDispatch():
        for tensor in tensors:
            for watch in _watches_on(tensor):
                if watch._tensor_id == id(tensor):
                    watch.note_write(tensor)
                else:  # The memory must last until the copies have been given its new values.
                    watch.note_write(tensor.detach() if watch.held is None else None)


def _watches_on(tensor: Tensor) -> list[Watch]:
    """List the watches on any of a tensor's memory."""
    if not _is_dense_on_npu(tensor):
        return []
    span = _span(tensor)
    return [watch for watch in record_of(tensor).watches if _overlap(watch._span, span)]


def install() -> None:
    """Replace `Tensor.data`, and list the tensors that may be aliases from before."""
    torch_internals.never_compile(_Data.__get__)
    torch_internals.never_compile(_Data.__set__)
    if "data" not in vars(Tensor):
        register_optimizer_step_post_hook(_after_optimizer_step)
        Tensor.data = _Data()  # type: ignore[assignment]
    with DisableTorchFunction():
        for found in gc.get_objects():
            if _is_dense_on_npu(found) and record_of(found).users() > 1:
                _list_sharer(found)
