"""Works out an attribute's new value from the values that the replicas gave it."""

from collections.abc import Sequence
from typing import Any

import torch

from npu_strategy.parallel._crossing import bring
from npu_strategy.parallel._merge import Merger
from npu_strategy.parallel._reduction import Kind, as_number
from npu_strategy.parallel._scalars import combine, combine_by, is_integral, is_scalar
from npu_strategy.parallel._split import to_device
from npu_strategy.parallel._tree import (
    Path,
    all_equal,
    fields,
    holds_arrays,
    is_array,
    same_values,
    spell,
)


def assigned(merger: Merger, old: Any, values: Sequence[Any], path: Path) -> Any:
    values = merger.unsqueezed(values, path)
    first = values[0]
    if all(map(is_scalar, values)) and not isinstance(first, bool):
        return statistic(merger, old if is_scalar(old) else 0, values, path)
    if all(map(is_array, values)) and (len(values) == 1 or values[1] is not first):
        return _array(merger, old, values, path)
    if all(value is first for value in values):
        return bring(first, merger.root)
    if all(type(value) is set for value in values):
        return first.union(*values)
    is_record = type(old) is dict and all(
        type(v) is dict and v.keys() == old.keys() for v in values
    )
    if is_record:
        return {
            key: assigned(merger, old[key], [v[key] for v in values], (*path, key)) for key in old
        }
    if (
        isinstance(first, torch.Tensor | bool)
        or fields(first) is not None
        or any(v is None for v in values)
    ):
        return merger.merge(values, path)
    if holds_arrays(first) or (isinstance(first, str) and not all_equal(values)):
        _guessed(merger, path, f"the first device's {type(first).__name__} is kept")
    return first


def _array(merger: Merger, old: Any, values: Sequence[Any], path: Path) -> Any:
    first = values[0]
    if (grown := _grown(merger, old, values, path)) is not None:
        return grown
    keeps_shape = all(value.shape == getattr(old, "shape", None) for value in values)
    if keeps_shape and path not in merger.habits.joined:
        if isinstance(first, torch.Tensor):
            return statistic(merger, old, values, path)
        if first.dtype.kind in "bif":
            old, *values = (torch.tensor(array) for array in (old, *values))
            return statistic(merger, old, values, path).numpy()
    if merger.batch_dimension(values, path) is None and all_equal(values):
        return bring(first, merger.root)
    return merger.arrays(values, path)


def _grown(merger: Merger, old: Any, values: Sequence[Any], path: Path) -> Any | None:
    """After `self.seen = cat([self.seen, x])`, every replica has the old part and its own."""
    is_tensor = isinstance(values[0], torch.Tensor)
    if not is_array(old) or isinstance(old, torch.Tensor) != is_tensor or 0 in old.shape:
        return None
    if any(value.ndim != old.ndim for value in values):
        return None
    dims = {d for value in values for d in range(old.ndim) if value.shape[d] != old.shape[d]}
    if len(dims) != 1:
        return None
    [dim] = dims
    length, lengths = old.shape[dim], [value.shape[dim] for value in values]
    if min(lengths) < length or lengths == merger.sizes:
        return None
    lead = (slice(None),) * dim
    for at_start in (True, False):
        kept = slice(length) if at_start else slice(-length, None)
        new = slice(length, None) if at_start else slice(-length)
        if all(same_values(old, value[(*lead, kept)]) for value in values):
            added = [value[(*lead, new)] for value in values]
            is_known = dim or len({part.shape for part in added}) > 1
            joined = merger.join(added, dim if is_known else None, path)
            old = values[0][(*lead, kept)]
            return merger.concatenate([old, joined] if at_start else [joined, old], dim)
    return None


def statistic(merger: Merger, old: Any, values: Sequence[Any], path: Path) -> Any:
    """The new value of a number, or of a tensor that does not hold samples."""
    first = values[0]
    if is_scalar(first) and (merged := merger.as_read(values, path)) is not None:
        return merged
    if isinstance(first, torch.Tensor) and first.dtype == torch.bool:
        return combine("max", values, merger.root)
    if isinstance(first, torch.Tensor) and not first.is_cpu:
        old, *values = to_device([old, *values], merger.root, move_from_host=True)
        first = values[0]
    if is_scalar(first) and (merged := _incremented(merger, old, values, path)) is not None:
        return merged
    is_count = merger.habits.have_differed(path, values) and is_integral(first)
    if all_equal(values) and (not is_count or len(values) == 1):
        return first
    if is_count:
        _guessed(merger, path, "their increments are added up")
        return old + combine("sum", [value - old for value in values], merger.root)
    _guessed(merger, path, "their mean over samples is kept")
    return combine("mean", values, merger.root, merger.sizes)


def _incremented(merger: Merger, old: Any, values: Sequence[Any], path: Path) -> Any | None:
    """One device's total, if the replicas were seen to add up something known."""
    habits, is_count = merger.habits, is_integral(values[0])
    steps = [value - old for value in values]
    step = as_number(steps[0])
    is_size = habits.follows_size((*path, ("=",)), values, merger.shards)
    if merger.follows_size((*path, ("+=",)), steps):
        return old + combine("sum", steps, merger.root)
    if is_size and step != 1:  # Not a counter that has reached the size.
        return combine("sum", values, merger.root)
    rounding = 0 if is_count else 1e-6 * max(abs(as_number(value)) for value in values)
    likeliest: Kind = "sum" if is_count else "mean"
    known = habits.recognise(path, steps, merger.shards, rounding, likeliest)
    if known and step != 1:
        habits.differed.add(path)
    if known and path in habits.differed:
        return old + combine_by(known, steps, merger.root)
    if known and known[0].kind == "sum":
        _guessed(merger, path, "their increment of 1 is taken once, not as a count")
    size = merger.sizes[0]
    if is_count and step > size > 1 and step % size == 0 and path not in habits.differed:
        _guessed(merger, path, "their equal increments are taken once, not as counts")
    return None


def check_condition(merger: Merger, values: Sequence[Any], path: Path) -> None:
    """For `if loss < self.best: self.best = loss`, which some shards pass and others do not."""
    reduction = merger.shards[0].reader.read(values[0])
    if reduction is not None and reduction.kind in ("mean", "sum"):
        _guessed(merger, path, "only the values of those that changed it are combined")


def _guessed(merger: Merger, path: Path, rule: str) -> None:
    merger.notices.warn(
        f"The replicas set `{spell(path[:1])}`, and {rule}. If that is wrong,"
        " keep the state in a torchmetrics.Metric, or use `npu_dp_forward`."
    )
