"""Cuts a batch into contiguous shards, one for each device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from npu_strategy.parallel._crossing import move, scatter
from npu_strategy.parallel._habits import Habits
from npu_strategy.parallel._tree import (
    Path,
    fields,
    holds_arrays,
    is_array,
    is_plain_sequence,
    rebuild,
    spell,
)

_REMEDY = "Pass `split_batch=` to say how to split it."


def shard_sizes(samples: int, devices: int, smallest: int = 1) -> list[int]:
    """As even as can be, the larger first, and none below `smallest` unless there is only one."""
    count = max(1, min(devices, samples // smallest))
    size, larger = divmod(samples, count)
    return [size + (rank < larger) for rank in range(count)]


def count_samples(batch: Any) -> int | None:
    """The number of samples in `batch`, by the surest sign that it gives."""
    if is_plain_sequence(batch) and batch and all(isinstance(item, str) for item in batch):
        return len(batch)
    signs = list(_signs(batch, outermost=True))
    return min(signs, key=lambda sign: sign[0])[1] if signs else None


def _signs(value: Any, outermost: bool = False) -> Iterator[tuple[int, int]]:
    """Yield (doubt, number of samples) for each part of `value` that suggests a number."""
    if is_array(value):
        yield 0, len(value)
        return
    _refuse_opaque(value)
    members = fields(value) or {}
    inner = [sign for member in members.values() for sign in _signs(member)]
    if outermost or not is_plain_sequence(value) or not value:
        yield from inner
    elif all(doubt == 1 for doubt, _ in inner):
        # Strings, numbers or lists of them. Several of one length may be columns, but a tensor
        # elsewhere in the batch is the surer sign.
        yield 1, len(value)
    elif len({size for _, size in inner}) > 1 or isinstance(value[0], Mapping):
        yield 2, len(value)  # Ragged: one entry for each sample.
    else:
        yield 3, inner[0][1]


def _refuse_opaque(value: Any) -> None:
    if holds_arrays(value) or isinstance(value, PackedSequence):
        raise TypeError(f"A {type(value).__name__} in the batch has no rows to split. {_REMEDY}")


class Splitter:
    """Splits what has one row or entry for each sample, and gives every shard all of the rest."""

    def __init__(
        self,
        sizes: Sequence[int],
        devices: Sequence[torch.device],
        habits: Habits,
        *,
        move_from_host: bool,
        notify: Callable[[str], None],
    ) -> None:
        self._sizes = list(sizes)
        self._samples = sum(sizes)
        self._slices = [
            slice(end - n, end) for n, end in zip(sizes, accumulate(sizes), strict=True)
        ]
        self._devices = devices[: len(sizes)]
        self._move_from_host = move_from_host
        self._notify = notify
        self._habits = habits

    def split(self, value: Any, path: Path = ("batch",)) -> list[Any]:
        if is_array(value) and self._is_as_long_as_the_batch(value.shape, path):
            return self._split_rows(value)
        if is_array(value):
            self._notify(
                f"{spell(path)} does not have one row for each sample, so every device gets all of"
                " it. If it should be split, pass `split_batch=`."
            )
        if self._lists_samples(value, path):
            return self._place([value[rows] for rows in self._slices])
        members = fields(value)
        if members is None:
            return self._place([value] * len(self._devices))
        columns = {key: self.split(member, (*path, key)) for key, member in members.items()}
        shards = [
            rebuild(value, {key: column[rank] for key, column in columns.items()})
            for rank in range(len(self._devices))
        ]
        # Hugging Face's BatchEncoding answers word_ids() and the like from this list.
        if isinstance(value, Mapping) and (encodings := getattr(value, "_encodings", None)):
            for shard, rows in zip(shards, self._slices, strict=True):
                shard._encodings = encodings[rows]
        return shards

    def _split_rows(self, array: Any) -> list[Any]:
        if self._moves(array):
            return scatter(array, self._devices, self._sizes)
        return self._place([array[rows] for rows in self._slices])

    def _is_as_long_as_the_batch(self, shape: Sequence[int], path: Path) -> bool:
        """Unless it had this shape in a batch of another size."""
        if shape[0] != self._samples:
            self._habits.whole[path] = shape
        return self._habits.whole.get(path) != shape

    def _lists_samples(self, value: Any, path: Path) -> bool:
        """Tell a list of samples from a list of fields, such as `[x, y]` in a batch of two."""
        if not (is_plain_sequence(value) and self._is_as_long_as_the_batch([len(value)], path)):
            return False
        if len(path) == 1:
            return all(isinstance(item, str) for item in value)
        kinds = {type(item) for item in value}
        if len(kinds) > 1 and any(map(is_array, value)):
            return False
        # Three images of three channels are samples if the images of other batches were.
        if not all(map(self._is_batched, value)):
            self._habits.listed.add(path)
        return path in self._habits.listed

    def _is_batched(self, value: Any) -> bool:
        if is_array(value):
            return len(value) == self._samples
        members = fields(value)
        return bool(members) and all(map(self._is_batched, (members or {}).values()))

    def _moves(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and (self._move_from_host or not value.is_cpu)

    def _place(self, shards: Sequence[Any]) -> list[Any]:
        return [
            to_device(shard, device, move_from_host=self._move_from_host)
            for shard, device in zip(shards, self._devices, strict=True)
        ]


def to_device(value: Any, device: torch.device, *, move_from_host: bool) -> Any:
    """`value` with its tensors on `device`, in new containers."""
    if isinstance(value, torch.Tensor):
        return move(value, device) if move_from_host or not value.is_cpu else value
    members = None if isinstance(value, PackedSequence) else fields(value)
    if members is None:
        movable = hasattr(value, "to") and not isinstance(value, torch.nn.Module)
        return value.to(device) if movable else value
    moved = {
        key: to_device(member, device, move_from_host=move_from_host)
        for key, member in members.items()
    }
    return rebuild(value, moved)
