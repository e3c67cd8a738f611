"""Combines the shards' scalars into the one that a single device would have computed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch

from npu_strategy.parallel._crossing import move
from npu_strategy.parallel._reduction import Kind, Reader, Reduction, as_number
from npu_strategy.parallel._tree import Path


@dataclass(frozen=True)
class Shard:
    """What is known of one replica's share of the batch."""

    device: torch.device
    size: int
    reader: Reader = field(default_factory=Reader)
    loss_weight: float | None = None


@dataclass
class Habits:
    """What earlier calls have shown about the value at each path.

    One call is often ambiguous: with shards of two, a 2 may be `len(batch)` or `batch_idx`.
    """

    counts_samples: dict[Path, bool] = field(default_factory=dict)
    differed: set[Path] = field(default_factory=set)
    constant: set[Path] = field(default_factory=set)
    recognised: dict[Path, Kind] = field(default_factory=dict)
    batched: set[Path] = field(default_factory=set)
    needs_watching: bool = False

    def follows_size(
        self, path: Path, values: Sequence[Any], shards: Sequence[Shard], *, if_unsure: bool = False
    ) -> bool:
        """Whether `values` are the shards' sizes, as they have been on every call."""
        if any(value != shard.size for value, shard in zip(values, shards, strict=True)):
            self.counts_samples[path] = False
        elif any(shard.size > 1 for shard in shards):
            self.counts_samples.setdefault(path, True)
        return self.counts_samples.get(path, if_unsure)

    def have_differed(self, path: Path, values: Sequence[Any]) -> bool:
        if not all_equal(values):
            self.differed.add(path)
        return path in self.differed

    def recognise(
        self, path: Path, values: Sequence[Any], shards: Sequence[Shard], tolerance: float = 0
    ) -> list[Reduction] | None:
        """The reductions that gave these values, if each shard was seen to compute its own."""
        is_equal = not self.have_differed(path, values)
        if is_equal and path in self.constant:
            return None
        found = [
            shard.reader.find(as_number(value), tolerance, shard.size)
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
        kind = self.recognised[path] if self.recognised.get(path) in kinds else kinds[0]
        return [reductions[kind] for reductions in found]


def is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim == 0
    return isinstance(value, int | float) or (
        type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
    )


def is_integral(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return hasattr(value, "__index__")


def all_equal(values: Sequence[Any]) -> bool:
    first = values[0]
    if isinstance(first, torch.Tensor):
        return all(torch.equal(first, value.detach().to(first.device)) for value in values[1:])
    return all(value is first or bool(value == first) for value in values[1:])


def combine_as_read(
    values: Sequence[Any], shards: Sequence[Shard], root: torch.device, habits: Habits
) -> Any | None:
    """Combine `values` as they were reduced. None if that is not known."""
    reductions = [shard.reader.read(value) for shard, value in zip(shards, values, strict=True)]
    if getattr(values[0], "grad_fn", None) is None and not shards[0].reader.is_same(values[0]):
        is_computed = isinstance(values[0], torch.Tensor) or reductions[0] is not None
        habits.needs_watching |= is_computed or not all_equal(values)
    # A shard with nothing to learn from often returns a made-up zero.
    if None in reductions and any(reductions):
        pairs = [(r, v) for r, v in zip(reductions, values, strict=True) if r or as_number(v) != 0]
        reductions, values = [r for r, _ in pairs], [v for _, v in pairs]
    known = [reduction for reduction in reductions if reduction is not None]
    if len(known) < len(values) or len({reduction.kind for reduction in known}) != 1:
        return None
    if known[0].kind == "sum" and _ignores_the_batch(known, values, shards):
        return combine("same", values, root)
    return combine_by(known, values, root)


def combine_by(reductions: Sequence[Reduction], values: Sequence[Any], root: torch.device) -> Any:
    kind = reductions[0].kind
    counts = [as_number(each.count()) for each in reductions] if kind == "mean" else None
    return combine(kind, values, root, counts)


def _ignores_the_batch(
    sums: Sequence[Reduction], values: Sequence[Any], shards: Sequence[Shard]
) -> bool:
    """Whether every replica took the same sum, over weights for instance."""
    shape = sums[0].shape
    if not shape or any(other.shape != shape for other in sums):
        return False
    if all(shape[0] == shard.size for shard in shards) or not all_equal(values):
        return False
    # Counts over a masked selection, which is a vector, are often equal by chance.
    return len(shape) > 1 or not as_number(values[0]).is_integer()


def combine(
    kind: Kind, values: Sequence[Any], root: torch.device, weights: Sequence[float] | None = None
) -> Any:
    """Reduce numbers, or tensors of one shape, differentiably. `weights` are for a mean."""
    if kind == "same":
        values = values[:1]
    if kind == "mean":
        if weights is None or not any(weights):
            weights = [1] * len(values)
        # The mean of no targets is NaN, and so might its gradient be: leave that shard out.
        values = [value for value, weight in zip(values, weights, strict=True) if weight]
        weights = [weight for weight in weights if weight]
    if any(isinstance(value, torch.Tensor) and not value.is_cpu for value in values):
        values = [move(v, root) if isinstance(v, torch.Tensor) else v for v in values]
    if kind == "mean" and weights is not None:
        total = math.fsum(weights)
        values = [value * (weight / total) for value, weight in zip(values, weights, strict=True)]
    return reduce(_pairwise(kind, values), values)


def _pairwise(kind: Kind, values: Sequence[Any]) -> Callable[[Any, Any], Any]:
    are_tensors = all(isinstance(value, torch.Tensor) for value in values)
    if kind == "max":
        return torch.maximum if are_tensors else max
    if kind == "min":
        return torch.minimum if are_tensors else min
    return lambda left, right: left + right
