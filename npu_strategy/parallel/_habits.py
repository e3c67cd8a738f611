"""What is known of each shard, and what earlier calls have shown.

One call is often ambiguous: with shards of two, a 2 may be `len(batch)` or `batch_idx`. The small
last batch of an epoch is the most ambiguous of all, and is read as the ones before it were.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch

from npu_strategy.parallel._reader import Reader
from npu_strategy.parallel._reduction import Kind, Reduction, as_number
from npu_strategy.parallel._tree import Path, all_equal, is_array, leaves


class Shard:
    """One replica's share of the batch."""

    def __init__(
        self,
        batch: Any,
        size: int,
        device: torch.device,
        weights: Mapping[int, torch.Tensor],
        loss_weight: float | None,
    ) -> None:
        self.size = size
        self.device = device
        self.loss_weight = loss_weight
        self.reader = Reader(size, weights.values())
        self.extents = {size}
        """How many samples, tokens, pixels or elements it has."""
        for leaf in leaves(batch):
            if is_array(leaf) and len(leaf) == size:
                self.extents.update(accumulate(leaf.shape, operator.mul))


@dataclass
class Habits:
    """What is known of the value at each path, from the calls of one method."""

    calls: int = 0
    needs_watching: bool = False
    counts_samples: dict[Path, bool] = field(default_factory=dict)
    differed: set[Path] = field(default_factory=set)
    constant: set[Path] = field(default_factory=set)
    recognised: dict[Path, Kind] = field(default_factory=dict)
    listed: set[Path] = field(default_factory=set)
    """Lists with an entry for each sample."""
    whole: dict[Path, Sequence[int]] = field(default_factory=dict)
    """The shapes of what has nothing to do with the number of samples."""
    joined: dict[Path, tuple[int, int]] = field(default_factory=dict)
    """For arrays of samples, the samples' dimension and the number of dimensions."""

    def follows_size(
        self, path: Path, values: Sequence[Any], shards: Sequence[Shard], *, if_unsure: bool = False
    ) -> bool:
        """Whether `values` count their shards' samples or elements, as on every call so far."""
        if not are_extents(values, shards):
            self.counts_samples[path] = False
        elif any(shard.size > 1 for shard in shards):
            self.counts_samples.setdefault(path, True)
        return self.counts_samples.get(path, if_unsure)

    def have_differed(self, path: Path, values: Sequence[Any]) -> bool:
        if not all_equal(values):
            self.differed.add(path)
        return path in self.differed

    def recognise(
        self,
        path: Path,
        values: Sequence[Any],
        shards: Sequence[Shard],
        tolerance: float,
        likeliest: Kind,
    ) -> list[Reduction] | None:
        """The reductions that gave these values, if each shard was seen to compute its own."""
        is_equal = not self.have_differed(path, values)
        if is_equal and path in self.constant:
            return None
        found = [
            shard.reader.find(as_number(value), tolerance)
            for value, shard in zip(values, shards, strict=True)
        ]
        kinds = [kind for kind in found[0] if all(kind in other for other in found)]
        if not kinds:
            if is_equal:
                self.constant.add(path)
            return None
        self.needs_watching = True
        # For one sample, a mean is also a sum.
        if len(kinds) == 1:
            self.recognised[path] = kinds[0]
        kind = next(k for k in (self.recognised.get(path), likeliest, *kinds) if k in kinds)
        return [reductions[kind] for reductions in found]


def are_extents(values: Sequence[Any], shards: Sequence[Shard]) -> bool:
    each = as_number(values[0]) / shards[0].size
    return all(
        as_number(value) == each * shard.size and each * shard.size in shard.extents
        for value, shard in zip(values, shards, strict=True)
    )
