"""Merges what the replicas return into what a single device would have returned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from npu_strategy.parallel._crossing import bring, gather, move
from npu_strategy.parallel._formulas import Formulas
from npu_strategy.parallel._habits import Habits, Shard, are_extents
from npu_strategy.parallel._notices import Notices
from npu_strategy.parallel._reduction import Kind, as_number
from npu_strategy.parallel._scalars import (
    combine,
    combine_by,
    combine_known,
    is_integral,
    is_scalar,
)
from npu_strategy.parallel._tree import (
    Path,
    all_equal,
    fields,
    is_array,
    is_plain_sequence,
    leaves,
    rebuild,
    spell,
)

OUTPUT: Path = ("output",)
_GUESSES = {"mean": "mean over samples", "sum": "sum", "max": "maximum", "min": "minimum"}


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
        values = self.unsqueezed(values, path)
        first, is_loss = values[0], self._is_loss(values, path)
        if all(map(is_scalar, values)):
            return self.loss(values) if is_loss else self.scalar(values, path)
        is_text = self.always_rows and isinstance(first, str) and len(path) == 3  # One sample.
        if all(value is first for value in values) and not is_text:
            return bring(first, self.root)
        if self.is_training_step and is_loss and first.numel() == 1:  # Not a row.
            return self.loss([value.reshape(()) for value in values]).reshape(first.shape)
        if all(map(is_array, values)):
            return self.arrays(values, path)
        if isinstance(first, PackedSequence):
            raise TypeError(f"{spell(path)} is a PackedSequence. Pad it before returning it.")
        if all(map(is_plain_sequence, values)) and self._lists_samples(values, path):
            return bring(type(first)(chain.from_iterable(values)), self.root)
        members = [fields(value) for value in values]
        if all(found is not None for found in members):
            return self._containers(first, [found or {} for found in members], path)
        if all(isinstance(value, torch.Size) for value in values):
            return torch.Size(self.merge([tuple(value) for value in values], path))
        if isinstance(first, torch.device):
            return first
        is_constant = isinstance(first, str | bytes) and not is_text and all_equal(values)
        return first if is_constant else list(values)

    def _is_loss(self, values: Sequence[Any], path: Path) -> bool:
        """Whether a gradient may start here. A step has one such place; `forward` has any."""
        is_placed = path in (OUTPUT, (*OUTPUT, "loss")) or (
            path[:1] == OUTPUT and not self.is_training_step
        )
        return is_placed and any(getattr(value, "requires_grad", False) for value in values)

    def unsqueezed(self, values: Sequence[Any], path: Path) -> Sequence[Any]:
        """Give a shard of one sample back the dimension that `squeeze()` took."""
        if 1 not in self.sizes or not all(hasattr(value, "ndim") for value in values):
            return values
        dim, rank = self.habits.joined.get(path, (None, None))
        if self.sizes[0] > 1 and values[0].shape[:1] == (self.sizes[0],):
            dim, rank = 0, values[0].ndim
        return [
            value[None] if (size, dim, rank) == (1, 0, value.ndim + 1) else value
            for value, size in zip(values, self.sizes, strict=True)
        ]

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
        is_plausible = set(self.sizes) == {1} and not self._has_statistics(values[0])
        follows = self.habits.follows_size(
            (*path, len), lengths, self.shards, if_unsure=is_plausible
        )
        if (follows and not are_batches) or self._are_selected(values):
            self.habits.listed.add(path)
            return True
        # Rows of ten classes, in shards of ten.
        return follows and path in self.habits.listed

    def _has_statistics(self, value: Any) -> bool:
        reader = self.shards[0].reader
        return any(
            reader.watched(leaf)
            or (isinstance(leaf, torch.Tensor) and leaf.grad_fn and not leaf.ndim)
            for leaf in leaves(value)
        )

    def _are_selected(self, values: Sequence[Sequence[Any]]) -> bool:
        """Whether lists of integers are labels, of which each shard has as many by chance."""
        items = list(chain.from_iterable(values))
        if len(values[0]) < 2 or not all(is_scalar(item) and is_integral(item) for item in items):
            return False
        numbers = [[int(item) for item in value] for value in values]
        return not all_equal(numbers) and not all(
            shard.reader.find(number, 0)
            for shard, row in zip(self.shards, numbers, strict=True)
            for number in row
        )

    def _holds_rows(self, value: Any, size: int) -> bool:
        if isinstance(value, Mapping) and self.always_rows:
            return False
        if is_array(value):
            return len(value) == size
        members = [item for item in (fields(value) or {}).values() if not is_scalar(item)]
        return bool(members) and all(self._holds_rows(item, size) for item in members)

    def arrays(self, values: Sequence[Any], path: Path) -> Any:
        first, shard = values[0], self.shards[0]
        if shard.reader.is_same(first) or shard.reader.is_weight(first):
            self.habits.whole[path] = first.shape
            return bring(first, self.root)
        # Equal labels may be chance; equal floats are weights, or something made from them.
        may_be_whole = isinstance(first, torch.Tensor) and first.is_floating_point()
        may_be_whole &= not self.always_rows and path not in self.habits.joined
        dim = self.batch_dimension(values, path)
        is_like_whole = dim is None or self.habits.whole.get(path) == first.shape
        if may_be_whole and is_like_whole and all_equal(values):
            self.habits.whole[path] = first.shape
            return bring(first, self.root)
        return self.join(values, dim, path)

    def join(self, values: Sequence[Any], dim: int | None, path: Path) -> Any:
        pairs = zip(values, self.sizes, strict=True)
        if dim is None and not self.always_rows and any(len(value) % n for value, n in pairs):
            self.notices.inform(
                f"`{spell(path)}` has no dimension that follows the batch, and its shards are"
                " joined along the first. If it is a statistic of the batch, compute it with a"
                " torchmetrics.Metric, or outside the modules that `npu_dp_forward` splits."
            )
        self.habits.joined[path] = dim or 0, values[0].ndim
        return self.concatenate(values, dim or 0)

    def batch_dimension(self, values: Sequence[Any], path: Path) -> int | None:
        """The dimension that varies with the shard, if the shapes show one."""
        shapes = [tuple(value.shape) for value in values]
        extents = [list(extent) for extent in zip(*shapes, strict=False)]
        varying = [dim for dim, extent in enumerate(extents) if len(set(extent)) > 1]
        # Dimension 1 is for sequences and recurrent states that are not batch-first.
        fitting = [d for d in range(2 if len(extents) == 3 else 1) if extents[d] == self.sizes]
        before, rank = self.habits.joined.get(path, (None, None))
        before = before if rank == len(extents) else None
        is_ragged = varying and fitting and varying[0] not in (*fitting, before)
        if len(varying) > 1 or len(set(map(len, shapes))) > 1 or is_ragged:
            raise ValueError(
                f"{spell(path)} has the shapes {shapes} on the devices, which cannot be joined."
                " Pad it to a length that does not depend on the shard, or make it a list."
            )
        if varying:
            return varying[0]
        if fitting and before not in fitting:
            return fitting[0]
        return 0 if before is None and are_extents(extents[0], self.shards) else before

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

    def as_read(self, values: Sequence[Any], path: Path) -> Any | None:
        """Combine scalars as they were made. None if that is not known."""
        first, reader = values[0], self.shards[0].reader
        merged = self._as_reduced(values)
        if not (self.habits.needs_watching or reader.can_be_read_unwatched(first)):
            is_computed = isinstance(first, torch.Tensor) or reader.watched(first) is not None
            self.habits.needs_watching = is_computed or not all_equal(values)
        if merged is None:
            merged = Formulas(self.shards, self.root, self.habits).redo(values, path)
        return merged

    def _as_reduced(self, values: Sequence[Any]) -> Any | None:
        reductions = [s.reader.read(value) for s, value in zip(self.shards, values, strict=True)]
        return combine_known(reductions, values, self.shards, self.root)

    def as_told(self, values: Sequence[Any]) -> Any | None:
        """Combine losses by the user's `loss_reduction`, if there is one."""
        if self.loss_reduction is None:
            return None
        weights = [s.size if s.loss_weight is None else s.loss_weight for s in self.shards]
        return combine(self.loss_reduction, values, self.root, weights)

    def loss(self, values: Sequence[Any]) -> Any:
        merged = self.as_told(values)
        if merged is None:
            merged = self._as_reduced(values)
        if merged is not None:
            return merged
        if self.is_training_step or not all_equal(values):
            self._say_that_the_loss_is_unknown()
        return combine("mean", values, self.root, self.sizes)

    def _say_that_the_loss_is_unknown(self) -> None:
        self.notices.inform(
            "The loss is not a plain mean, sum or cross-entropy, so its shards are weighted as a"
            " mean over samples. If it is not one, pass `loss_reduction='sum'` or a function that"
            " gives a shard's weight, or compute it once for the whole batch with `npu_dp_forward`."
            " `verify=True` compares the first batch with one device, and `loss_reduction='mean'`"
            " turns this message off."
        )

    def scalar(
        self, values: Sequence[Any], path: Path, weights: Sequence[float] | None = None
    ) -> Any:
        """Combine scalars. `weights` replace the shards' sizes if this is taken for a mean."""
        if (merged := self.as_read(values, path)) is not None:
            return merged
        is_named_loss = path == OUTPUT or "loss" in str(path[-1]).lower()
        is_number = is_integral(values[0]) or not isinstance(values[0], torch.Tensor)
        if is_number and (merged := self._number(values, path)) is not None:
            return merged
        if is_named_loss and (merged := self.as_told(values)) is not None:
            return merged
        is_count = is_integral(values[0]) and path in self.habits.differed
        kind = self.fallback or ("sum" if is_count else "mean")
        if kind != "sum" and all_equal(values):
            return combine("same", values, self.root)
        if is_named_loss and kind == "mean":
            self._say_that_the_loss_is_unknown()
        else:
            self.notices.inform(
                f"`{spell(path)}` is not a plain mean, sum, maximum or minimum, so the shards'"
                f" {_GUESSES[kind]} is taken. If that is wrong, as for a median or an F1 score,"
                " compute it with a torchmetrics.Metric, or use `npu_dp_forward`."
            )
        return combine(kind, values, self.root, weights or self.sizes)

    def _number(self, values: Sequence[Any], path: Path) -> Any | None:
        """Combine what Python has worked out, if the values show how."""
        numbers = [v.item() if isinstance(v, torch.Tensor) else v for v in values]
        if isinstance(numbers[0], bool):
            return combine(self.fallback or "max", values, self.root, self.sizes)
        if self.follows_size(path, numbers):
            return combine("sum", values, self.root)
        # Counts may be equal by chance, so it is not enough to see whether they differ.
        is_count = is_integral(values[0])
        if not is_count and self.fallback != "sum" and all_equal(numbers):
            return None
        tolerance = 0 if is_count else 1e-6 * max(map(abs, numbers))
        likeliest: Kind = "sum" if is_count else self.fallback or "mean"
        known = self.habits.recognise(path, numbers, self.shards, tolerance, likeliest)
        if known is None or (is_count and known[0].kind == "mean"):
            return None
        return combine_by(known, values, self.root)

    def follows_size(self, path: Path, numbers: Sequence[Any]) -> bool:
        follows = self.habits.follows_size(path, numbers, self.shards)
        if path not in self.habits.counts_samples and as_number(numbers[0]) == 1:
            self.notices.inform(
                f"With one sample on each device, `{spell(path)}` may count samples or be a"
                " constant. It is taken for a constant. Larger batches show which it is."
            )
        return follows
