"""Merges what the replicas return into what a single device would have returned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from npu_strategy.parallel._crossing import gather, move
from npu_strategy.parallel._notices import Notices
from npu_strategy.parallel._reduction import Kind
from npu_strategy.parallel._scalars import (
    Habits,
    Shard,
    all_equal,
    combine,
    combine_as_read,
    is_integral,
    is_scalar,
)
from npu_strategy.parallel._tree import Path, fields, is_array, is_plain_sequence, rebuild, spell

OUTPUT: Path = ("output",)


def _is_loss(values: Sequence[Any], path: Path) -> bool:
    """Whether scalars are the output itself, its "loss", or first in a tuple."""
    is_placed = path in (OUTPUT, (*OUTPUT, "loss"), (*OUTPUT, 0))
    return is_placed and any(getattr(value, "requires_grad", False) for value in values)


@dataclass(frozen=True)
class Merger:
    """Each method takes one value from each of `shards`, and the path at which they were found."""

    shards: Sequence[Shard]
    root: torch.device
    habits: Habits
    notices: Notices
    loss_reduction: Kind | None = None
    """How the user says that the loss is reduced."""
    fallback: Kind | None = None
    """How to combine a scalar whose reduction is not known. By default its type decides."""
    is_training_step: bool = False
    always_rows: bool = False
    """Whether arrays are known to hold samples, as a metric's arguments do."""

    @property
    def sizes(self) -> list[int]:
        return [shard.size for shard in self.shards]

    def among(self, indices: Sequence[int]) -> "Merger":
        return replace(self, shards=[self.shards[index] for index in indices])

    def merge(self, values: Sequence[Any], path: Path) -> Any:
        present = [index for index, value in enumerate(values) if value is not None]
        if not present:
            return None
        if len(present) < len(values):
            self.notices.warn(
                f"{spell(path)} is None on some devices only. It is merged from the others, as if"
                " their samples were the whole batch."
            )
            return self.among(present).merge([values[index] for index in present], path)
        first = values[0]
        if all(map(is_scalar, values)):
            return self.loss(values, path) if _is_loss(values, path) else self.scalar(values, path)
        if all(value is first for value in values):
            return first
        if self.is_training_step and _is_loss(values, path) and first.numel() == 1:  # Not a row.
            return self.loss([value.reshape(()) for value in values], path).reshape(first.shape)
        if all(map(is_array, values)):
            return self.arrays(values, path)
        if isinstance(first, PackedSequence):
            raise TypeError(f"{spell(path)} is a PackedSequence. Pad it before returning it.")
        if all(map(is_plain_sequence, values)) and self._lists_samples(values, path):
            return type(first)(chain.from_iterable(values))
        members = [fields(value) for value in values]
        if all(found is not None for found in members):
            return self._containers(first, [found or {} for found in members], path)
        if all(isinstance(value, torch.Size) for value in values):
            return torch.Size(self.merge([tuple(value) for value in values], path))
        if isinstance(first, torch.device):
            return first
        comparable = isinstance(first, str | bytes)
        same = all_equal(values) if comparable else all(value is first for value in values)
        return first if same else list(values)

    def _containers(self, like: Any, members: Sequence[dict[Any, Any]], path: Path) -> Any:
        merged = {}
        for key in dict.fromkeys(chain.from_iterable(members)):
            owners = [index for index, found in enumerate(members) if key in found]
            merger = self if len(owners) == len(members) else self.among(owners)
            merged[key] = merger.merge([members[index][key] for index in owners], (*path, key))
        return rebuild(like, merged)

    def _lists_samples(self, values: Sequence[Sequence[Any]], path: Path) -> bool:
        """Tell lists of samples, to be joined, from lists of fields, to be merged one by one."""
        lengths = [len(value) for value in values]
        if self.habits.have_differed((*path, len), lengths):
            return True
        if not lengths[0]:
            return False
        items = list(chain.from_iterable(values))
        is_uniform = len({(type(item), getattr(item, "ndim", None)) for item in items}) == 1
        is_text = is_uniform and isinstance(items[0], str)
        is_opaque = not (is_scalar(items[0]) or is_array(items[0])) and fields(items[0]) is None
        if not is_uniform or (type(values[0]) is tuple and not is_text):
            return False
        if is_opaque and not all_equal(values):
            return True
        are_batches = all(
            self._holds_rows(item, shard.size)
            for value, shard in zip(values, self.shards, strict=True)
            for item in value
        )
        is_loss = isinstance(items[0], torch.Tensor) and items[0].ndim == 0
        follows = self.habits.follows_size(
            (*path, len), lengths, self.shards, if_unsure=not is_loss
        )
        return follows and not are_batches

    def _holds_rows(self, value: Any, size: int) -> bool:
        if isinstance(value, Mapping) and self.always_rows:
            return False
        if is_array(value):
            return len(value) == size
        members = [item for item in (fields(value) or {}).values() if not is_scalar(item)]
        return bool(members) and all(self._holds_rows(item, size) for item in members)

    def arrays(self, values: Sequence[Any], path: Path) -> Any:
        if self.shards[0].reader.is_same(values[0]):
            return values[0]
        dim = self.batch_dimension(values, path)
        # Equal labels may be chance; equal floats are weights, or something made from them.
        is_float = isinstance(values[0], torch.Tensor) and values[0].is_floating_point()
        if dim is None and is_float and not self.always_rows and all_equal(values):
            return values[0]
        return self.concatenate(values, dim or 0)

    def batch_dimension(self, values: Sequence[Any], path: Path) -> int | None:
        """The dimension that varies with the shard, if the shapes show one."""
        shapes = [tuple(value.shape) for value in values]
        extents = list(zip(*shapes, strict=False))
        varying = [dim for dim, extent in enumerate(extents) if len(set(extent)) > 1]
        if len(varying) > 1 or len(set(map(len, shapes))) > 1:
            raise ValueError(
                f"{spell(path)} has the shapes {shapes} on the devices, which cannot be joined."
                " Pad it to a length that does not depend on the shard, or make it a list."
            )
        if varying:
            return varying[0]
        if list(extents[0]) == self.sizes:
            return 0
        # Sequences and recurrent states that are not batch-first.
        return 1 if len(extents) == 3 and list(extents[1]) == self.sizes else None

    def concatenate(self, values: Sequence[Any], dim: int) -> Any:
        if not isinstance(values[0], torch.Tensor):
            import numpy

            return numpy.concatenate(values, dim)
        if all(value.is_cpu for value in values):
            return torch.cat(list(values), dim)
        # A shard with nothing to report may make an empty tensor of any dtype, on the host.
        if any(value.is_cpu or value.dtype != values[0].dtype for value in values):
            return torch.cat([move(value, self.root) for value in values], dim)
        return gather(values, self.root, dim)

    def as_read(self, values: Sequence[Any]) -> Any | None:
        return combine_as_read(values, self.shards, self.root, self.habits)

    def as_told(self, values: Sequence[Any]) -> Any | None:
        """Combine losses by the user's `loss_reduction`, if there is one."""
        if self.loss_reduction is None:
            return None
        weights = [s.size if s.loss_weight is None else s.loss_weight for s in self.shards]
        return combine(self.loss_reduction, values, self.root, weights)

    def loss(self, values: Sequence[Any], path: Path) -> Any:
        merged = self.as_told(values)
        if merged is None:
            merged = self.as_read(values)
        if merged is not None:
            return merged
        self.notices.inform(
            "The loss is not a plain mean, sum or cross-entropy, so its shards are weighted as a"
            " mean over samples. If it is not one, pass `loss_reduction='sum'` or a function that"
            " gives a shard's weight, or compute it once for the whole batch with `npu_dp_forward`."
            " `verify=True` compares the first batch with one device, and `loss_reduction='mean'`"
            " turns this message off."
        )
        return combine("mean", values, self.root, self.sizes)

    def scalar(
        self, values: Sequence[Any], path: Path, weights: Sequence[float] | None = None
    ) -> Any:
        """Combine scalars. `weights` replace the shards' sizes if this is taken for a mean."""
        if (merged := self.as_read(values)) is not None:
            return merged
        is_named_loss = path == OUTPUT or "loss" in str(path[-1]).lower()
        if is_named_loss and (merged := self.as_told(values)) is not None:
            return merged
        kind = self.fallback
        if is_integral(values[0]) or not isinstance(values[0], torch.Tensor):
            numbers = [v.item() if isinstance(v, torch.Tensor) else v for v in values]
            if isinstance(numbers[0], bool):
                kind = kind or "max"
            elif self.habits.follows_size(path, numbers, self.shards) or (
                is_integral(values[0]) and self._are_counts(numbers, path)
            ):
                kind = "sum"
            elif kind in (None, "mean") and all_equal(numbers):
                kind = "same"
        return combine(kind or "mean", values, self.root, weights or self.sizes)

    def _are_counts(self, numbers: Sequence[float], path: Path) -> bool:
        """Counts may be equal by chance, so it is not enough to see whether they differ."""
        known = self.habits.recognise(path, numbers, self.shards)
        if known is not None and known[0].kind == "sum":
            return True
        return self.fallback is None and path in self.habits.differed
