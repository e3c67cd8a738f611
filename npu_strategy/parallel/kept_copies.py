"""Keeps copies of weights for a later call, or for the code that a backward pass runs again.

The invariant: **a kept copy is used only after its bytes have been compared with the weight's**, on
the devices, in the call or the backward pass that uses it. From just before that comparison, it is
guarded as a copy that was just sent is.

So it does not matter who wrote to a weight in between, or how. Nothing less would do. torch_npu's
operators and torch's collectives leave version counters alone, and its kernels write through a
storage's constant address, which copy-on-write does not notice. Another process, a replayed graph
or native code needs no tensor at all, so neither a count of users nor the dispatcher sees it.

Everything else here only saves work: a `_Mark` that has changed spares the comparison.

A comparison makes the host wait, so the caller keeps only what is likely to be used again. The
copies of one weight are written together or not at all, so one of them is compared for all. The
only later write to any is that of `saved_copies.py`, and it changes the mark.
"""

import functools
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from npu_strategy.parallel import saved_copies
from npu_strategy.parallel.aliases import Record, record_of
from npu_strategy.parallel.crossing import Streams

# A weight that this many comparisons in a row found changed, as a moving average is in each step,
# is kept only in one call of `_CALLS_PER_TRIAL`.
_MISSES_ALLOWED, _CALLS_PER_TRIAL = 2, 16


class _Mark(NamedTuple):
    """What can be known of a weight without reading it."""

    version: int
    rewrites: int
    address: int
    shape: torch.Size
    dtype: torch.dtype


def _mark(weight: Tensor) -> _Mark:
    version, rewrites = saved_copies.version(weight), record_of(weight).rewrites
    return _Mark(version, rewrites, weight.data_ptr(), weight.shape, weight.dtype)


class _Kept(NamedTuple):
    """The copies of one weight. A weak reference to the weight would break `swap_tensors`."""

    copies: Sequence[Tensor]
    """One for each device but the first. They are in no graph."""
    mark: _Mark
    streams: Streams
    """The copies were written on these, and their memory belongs to these."""
    memory: weakref.ref[Record]
    """Drops the copies when the weight's memory is freed."""


class KeptCopies:
    """Copies of weights, by the weights' ids. It keeps no weight alive, nor a weight's memory."""

    def __init__(self) -> None:
        self._kept: dict[int, _Kept] = {}
        self._misses: dict[int, int] = {}
        self._calls = 0

    def __bool__(self) -> bool:
        return bool(self._kept)

    def __contains__(self, weight: Tensor) -> bool:
        return id(weight) in self._kept

    def is_promising(self, weight: Tensor) -> bool:
        """Say whether the latest comparisons give hope that a kept copy would be used."""
        is_restless = self._misses.get(id(weight), 0) >= _MISSES_ALLOWED
        return not is_restless or self._calls % _CALLS_PER_TRIAL == 0

    def keep(self, weight: Tensor, copies: Sequence[Tensor], streams: Streams) -> None:
        """Keep the copies of a weight that the devices after the first have."""
        key, owner = id(weight), weakref.ref(self)

        def drop(_: object) -> None:
            if (own := owner()) is not None:
                own._kept.pop(key, None)

        memory = weakref.ref(record_of(weight), drop)
        self._kept[key] = _Kept(copies, _mark(weight), streams, memory)

    def candidates(self, weights: Mapping[int, Tensor]) -> dict[int, Sequence[Tensor]]:
        """Return the copies that may still equal these weights, by id, and drop all others.

        The caller must compare them before it uses any, and call `note` with each result.
        """
        found, are_current = {}, functools.cache(Streams.are_current)
        for key, kept in self._kept.copy().items():
            if key in weights and kept.mark == _mark(weights[key]) and are_current(kept.streams):
                found[key] = kept.copies
            else:
                self._kept.pop(key, None)
        return found

    def note(self, key: int, is_equal: bool) -> None:
        """Take the result of a comparison, and drop the copies if they differed."""
        if is_equal:
            self._misses.pop(key, None)
        elif self._kept.pop(key, None):
            self._misses[key] = self._misses.get(key, 0) + 1

    def end_call(self, wanted: Collection[int]) -> None:
        """Drop the copies of all weights but those that have these ids."""
        self._calls += 1
        for key in self._kept.copy().keys() - wanted:
            self._kept.pop(key, None)

    def clear(self) -> None:
        """Drop all the copies."""
        self._kept.clear()
