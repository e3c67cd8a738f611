"""Brings copies that a graph has saved up to date, after a write that changed no version counter.

On one device a graph saves the tensor itself, so backward sees such a write, as through `.data`.
Here it saves copies: a weight's on the other devices, or a gathered activation's. Nothing in this
file keeps a copy or its source alive, and nothing is sent again unless there was a write.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_strategy import _runtime
from npu_strategy.parallel import aliases
from npu_strategy.parallel.aliases import Watch, record_of
from npu_strategy.parallel.torch_internals import (
    DisableTorchFunction,
    base_of,
    has_storage,
    version_of,
)
from npu_strategy.parallel.weak import LiveSet, follow

Make = Callable[[list[Tensor]], Sequence[Tensor]]
"""Repeats a transfer: it takes the sources, and returns new copies."""

_tracked: LiveSet["_Copies"] = LiveSet()
_broadcasts: set["_Broadcast"] = set()
_REFRESHING = threading.RLock()


class _Place(NamedTuple):
    """Records where a tensor lay. A graph may save that memory under another tensor, as a view."""

    tensor: "weakref.ref[Tensor]"
    record: weakref.ref[aliases.Record]
    dtype: torch.dtype
    geometry: tuple[Any, torch.Size, tuple[int, ...]]

    @staticmethod
    def of(tensor: Tensor) -> "_Place":
        """Return the place that a tensor has now."""
        record = weakref.ref(record_of(tensor))
        return _Place(weakref.ref(tensor), record, tensor.dtype, _geometry(tensor))

    def memory(self) -> Tensor | None:
        """Return a tensor at this place, with a new version counter, or None if it is freed."""
        record = self.record()
        storage = None if record is None else _runtime.follow_storage(record.storage)
        if storage is None:
            return None
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.geometry)

    def is_left_by(self, tensor: Tensor) -> bool:
        """Say whether `tensor`, which lay here, has been given other memory."""
        return _geometry(tensor) != self.geometry or not (
            has_storage(tensor) and record_of(tensor) is self.record()
        )


def _geometry(tensor: Tensor) -> tuple[Any, torch.Size, tuple[int, ...]]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


class _Copies:
    """The results of one transfer, with the means to make them again."""

    __slots__ = ("__weakref__", "_copies", "_make", "_seen", "_sources", "_version", "_watches")

    def __init__(
        self,
        sources: list[_Place],
        watches: list[Watch],
        copies: Sequence[Tensor],
        make: Make,
        version: int,
        seen: int,
    ) -> None:
        self._sources, self._watches, self._make = sources, watches, make
        self._copies = list(map(_Place.of, copies))
        self._version, self._seen = version, seen
        _tracked.add(self)

    def _writes(self) -> int:
        return sum(map(Watch.writes, self._watches))

    def is_stale(self) -> bool:
        """Say whether a source has been written to since the copies were last made."""
        return self._writes() != self._seen

    def refresh(self) -> None:
        """Give the copies what a graph would now read from their sources on one device."""
        self._seen = self._writes()
        source = follow(self._sources[0].tensor)
        if source is not None and version(source) != self._version:
            return  # An ordinary write. On one device, backward refuses to read that tensor.
        self._write_to_memory()
        if source is not None and not source.is_cpu and self._sources[0].is_left_by(source):
            self._follow_assignment()

    def _write_to_memory(self) -> None:
        """Make the transfer again, into the memory of those copies that are still alive."""
        own = [watch.record for watch in self._watches]
        records = [place.record() for place in self._copies]
        for record in records:  # Copies may have been made of these in turn.
            for watch in record.watches if record is not None and record not in own else ():
                watch.note_write()
        targets = [
            None if record in own else place.memory()
            for place, record in zip(self._copies, records, strict=True)
        ]
        if all(target is None for target in targets):
            return
        for record in own:
            record.rewrites += 1
        sources: list[Any] = [place.memory() for place in self._sources]
        if any(source is None for source in sources):
            if any(watch.held is not None for watch in self._watches):
                return  # `source.data = new` has freed the old memory, and wrote nothing to it.
            raise RuntimeError(
                "npu_dp cannot pass a write through `.data`, or by a collective, on to a gathered"
                " copy that backward has saved. Write to a clone of the tensor, or write after the"
                " backward pass."
            )
        for target, new in zip(targets, self._make(sources), strict=True):
            if target is not None:
                target.copy_(new)

    def _follow_assignment(self) -> None:
        """Repeat `source.data = new` on the copies. Views of them keep the old memory."""
        sources = [follow(place.tensor).detach() for place in self._sources]
        for place, new in zip(self._copies, self._make(sources), strict=True):
            if (copy := follow(place.tensor)) is not None:
                copy.data = new


class _Broadcast:
    """Tracks the copies of a group of tensors, for as long as any of those tensors lives.

    Every step copies every weight, and hardly any is written to before the backward pass. So this
    notes as little as it can, and makes a member's `_Copies` only once there is need. It follows
    the copies and not their memory, which `kept_copies.py` may keep long after any graph.
    """

    def __init__(
        self,
        sources: Sequence[Tensor],
        watches: Sequence[Watch],
        rows: Sequence[Sequence[Tensor]],
        make: Make,
    ) -> None:
        self._watches, self._make = watches, make
        self._sources = [(weakref.ref(s), s.dtype, _geometry(s), version(s)) for s in sources]
        self._rows = [[weakref.ref(copy, self) for copy in row] for row in rows]
        self._deaths, self._count = itertools.count(1), len(rows) * len(sources)
        self._members: dict[int, _Copies] = {}
        self._positions: dict[int, int] = {}
        _broadcasts.add(self)

    def __call__(self, _: object, living: set["_Broadcast"] = _broadcasts) -> None:
        """Note that a copy has died. While Python exits, this module's globals may be gone."""
        if next(self._deaths) == self._count:
            living.discard(self)

    def notice_writes(self) -> None:
        """Begin to track in full each member that has been written to."""
        for position, watch in enumerate(self._watches):
            if watch.writes():
                self._member(position)

    def member_with(self, reference: "weakref.ref[Tensor]") -> _Copies:
        """Track in full the member to one of whose copies this is the reference."""
        if not self._positions:
            self._positions = {id(own): at for row in self._rows for at, own in enumerate(row)}
        return self._member(self._positions[id(reference)])

    def _member(self, position: int) -> _Copies:
        if position not in self._members:
            source, dtype, geometry, version = self._sources[position]
            watch, make = self._watches[position], self._make
            place = _Place(source, weakref.ref(watch.record), dtype, geometry)
            found = [follow(row[position]) for row in self._rows]
            ranks = [rank for rank, copy in enumerate(found) if copy is not None]

            def make_living(sources: list[Tensor]) -> list[Tensor]:
                return list(map(make(sources).__getitem__, ranks))

            living = [copy for copy in found if copy is not None]
            self._members[position] = _Copies([place], [watch], living, make_living, version, 0)
        return self._members[position]


def version(tensor: Tensor) -> int:
    """Return the value of a tensor's version counter, or -1 for one that has no counter."""
    return -1 if tensor.is_inference() else version_of(tensor)


def track(
    sources: Sequence[Tensor], copies: Sequence[Tensor], make: Make, watch: Watch | None = None
) -> None:
    """Keep `copies`, which equal `make(sources)`, up to date for as long as their memory lives.

    Args:
        sources: The tensors that may be written to.
        copies: What a graph may save in their place.
        make: It must not hold any tensor.
        watch: A watch on the only source, if the caller has one.
    """
    watches = [watch] if watch else list(map(Watch, sources))
    places, seen = list(map(_Place.of, sources)), sum(map(Watch.writes, watches))
    tracked = _Copies(places, watches, copies, make, version(sources[0]), seen)
    own = [watch.record for watch in watches]
    for record in map(record_of, copies):
        if record not in own:
            record.kept.append(tracked)


def track_broadcast(
    sources: Sequence[Tensor],
    watches: Sequence[Watch],
    rows: Sequence[Sequence[Tensor]],
    make: Make,
) -> None:
    """Keep `rows[rank][position]` up to date for as long as that tensor or a view of it lives.

    Args:
        sources: The tensors that may be written to.
        watches: One on each source, which has seen no write yet.
        rows: What a graph may save in place of the sources. None of them is a view.
        make: It takes one source and returns its copies, and must not hold any tensor.
    """
    _Broadcast(sources, watches, rows, make)


def tracker_of(saved: Tensor) -> object:
    """Return what to hold, so that a hook's alias of a saved tensor is kept up to date too."""
    with DisableTorchFunction():
        base = base_of(saved)
        for reference in weakref.getweakrefs(saved if base is None else base):
            if type(reference) is weakref.ref and type(reference.__callback__) is _Broadcast:
                return reference.__callback__.member_with(reference)
    return None


def refresh() -> None:
    """Bring every tracked copy up to date. Call this before a backward pass reads any."""
    if not aliases.suspects:
        return
    with _REFRESHING, DisableTorchFunction(), torch.no_grad():
        while stale := _stale():
            for copies in stale:
                copies.refresh()


def _stale() -> list[_Copies]:
    """List the copies whose sources have been written to since they were last made."""
    for broadcast in _broadcasts.copy():
        broadcast.notice_writes()
    return [copies for copies in _tracked if copies.is_stale()]
