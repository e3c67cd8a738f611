"""Carries what the replicas did to their attributes back to the module."""

import operator
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import torch

from npu_strategy.parallel._merge import Merger
from npu_strategy.parallel._reduction import as_number
from npu_strategy.parallel._replica import HOOKS, Replica, Survey
from npu_strategy.parallel._scalars import all_equal, combine, combine_by, is_integral, is_scalar
from npu_strategy.parallel._split import to_device
from npu_strategy.parallel._tree import Path, fields, spell

_MISSING: Any = object()
# A recurrent layer's view of its own parameters, which it refreshes by itself.
_DERIVED = ("_flat_weights", "_flat_weight_refs")
STRUCTURE_ADVICE = (
    "A step runs on replicas, so it cannot freeze, unfreeze, add or replace layers. Do that in a"
    " hook such as `on_train_batch_start`, or use `npu_dp_forward`."
)


def _same_items(left: Iterable[Any], right: Iterable[Any]) -> bool:
    return all(map(operator.is_, left, right))


def _unchanged(before: Any, after: Any) -> bool:
    if len(before) != len(after):
        return False
    if isinstance(before, dict):
        return _same_items(before.values(), after.values()) and _same_items(before, after)
    return before == after if isinstance(before, set) else _same_items(before, after)


class WriteBack:
    def __init__(self, survey: Survey, replicas: Sequence[Replica], merger: Merger) -> None:
        self._survey = survey
        self._replicas = replicas
        self._merger = merger

    def apply(self) -> None:
        first = self._replicas[0]
        for parameter in self._survey.parameters:
            # A change in place reaches the parameter by itself. One of `.data` does not.
            if (alias := first.counterparts[id(parameter)]).data_ptr() != parameter.data_ptr():
                parameter.data = alias.data
        for tensor, version, name in first.versions:
            self._tensor(tensor, version, (f"self.{name}",))
        for entries in zip(*(replica.containers for replica in self._replicas), strict=True):
            original, _, _, name = entries[0]
            if name not in _DERIVED:
                before, after = [entry[2] for entry in entries], [entry[1] for entry in entries]
                self._container(original, before, after, (f"self.{name}", id(original)))
        changes = [replica.changes() for replica in self._replicas]
        for index in sorted(set(chain.from_iterable(changes))):
            module = self._survey.modules[index]
            self._structure(vars(module), vars(first.modules[index]))
            after = [vars(replica.modules[index]) for replica in self._replicas]
            before = [found.get(index, now) for found, now in zip(changes, after, strict=True)]
            self._mapping(vars(module), before, after, (type(module).__name__, index), True)

    def _structure(self, state: dict[str, Any], replica: dict[str, Any]) -> None:
        """Buffers and hooks follow the first replica."""
        known = self._replicas[0].counterparts
        for group in ("_parameters", "_modules"):
            if len(state[group]) != len(replica[group]):
                raise RuntimeError(STRUCTURE_ADVICE)
            for name, member in state[group].items():
                if replica[group].get(name) is not known.get(id(member), member):
                    raise RuntimeError(STRUCTURE_ADVICE)
        if replica["_buffers"] or state["_buffers"]:
            state["_buffers"].clear()
            state["_buffers"].update(replica["_buffers"])
        for group in HOOKS:
            if (state[group] or replica[group]) and state[group].keys() != replica[group].keys():
                hooks = {key: state[group].get(key, hook) for key, hook in replica[group].items()}
                state[group].clear()
                state[group].update(hooks)

    def _tensor(self, tensor: torch.Tensor, version: int, path: Path) -> None:
        copies = [replica.counterparts[id(tensor)] for replica in self._replicas]
        if any(copy._version != version for copy in copies):
            merged = _statistic(self._merger, tensor, copies, (*path, id(tensor)))
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(merged)

    def _container(
        self, original: Any, before: Sequence[Any], after: Sequence[Any], path: Path
    ) -> None:
        if all(map(_unchanged, before, after)):
            return
        if isinstance(original, dict):
            self._mapping(original, before, after, path)
        elif isinstance(original, set):
            original.difference_update(*(b - a for b, a in zip(before, after, strict=True)))
            original.update(*(a - b for b, a in zip(before, after, strict=True)))
        else:
            self._sequence(original, before, after, path)

    def _sequence(
        self, original: Any, before: Sequence[Any], after: Sequence[Any], path: Path
    ) -> None:
        old, new = [list(items) for items in before], [list(items) for items in after]
        if not isinstance(original, deque) and len({len(items) for items in (*old, *new)}) == 1:
            by_index = [[dict(enumerate(items)) for items in lists] for lists in (old, new)]
            self._mapping(original, by_index[0], by_index[1], path)
            return
        # What the step removed from the front, by clear(), pop(0) or a deque's bound.
        dropped = [
            next(n for n in range(len(b) + 1) if len(b) - n <= len(a) and _same_items(b[n:], a))
            for b, a in zip(old, new, strict=True)
        ]
        added = [a[len(b) - n :] for b, a, n in zip(old, new, dropped, strict=True)]
        kept = list(original)[min(dropped) :]
        original.clear()
        original.extend([*kept, *self._appended(added, path)])

    def _appended(self, added: Sequence[list[Any]], path: Path) -> list[Any]:
        """One merged entry for each append, or every replica's entries if they are samples."""
        merged: list[Any] = self._merger.merge([self._restore(items) for items in added], path)
        return merged

    def _mapping(
        self,
        original: Any,
        before: Sequence[Mapping[Any, Any]],
        after: Sequence[Mapping[Any, Any]],
        path: Path,
        are_attributes: bool = False,
    ) -> None:
        for key in dict.fromkeys(chain(before[0], *after)):
            changed = [
                rank
                for rank, (old, new) in enumerate(zip(before, after, strict=True))
                if old.get(key, _MISSING) is not new.get(key, _MISSING)
            ]
            if not changed or key in _DERIVED:
                continue
            setters = [rank for rank in changed if key in after[rank]]
            if not setters:
                del original[key]
                continue
            values = [self._restore(after[rank][key]) for rank in setters]
            where = (f"self.{key}", *path) if are_attributes else (*path, key)
            old = original[key] if key in before[0] else None
            original[key] = _assigned(self._merger.among(setters), old, values, where)

    def _restore(self, value: Any) -> Any:
        """Swap a replica's module, or its copy of a tensor attribute, for the original."""
        if type(value) is list:
            return [self._restore(item) for item in value]
        return self._originals.get(id(value), value)

    @cached_property
    def _originals(self) -> dict[int, Any]:
        return {
            id(replica.counterparts[id(original)]): original
            for replica in self._replicas
            for original in (*self._survey.modules, *(entry[0] for entry in replica.versions))
        }


def _assigned(merger: Merger, old: Any, values: Sequence[Any], path: Path) -> Any:
    first = values[0]
    if not is_scalar(first) and all(value is first for value in values):
        return first
    if all(map(is_scalar, values)) and not isinstance(first, bool):
        return _statistic(merger, old if is_scalar(old) else 0, values, path)
    if all(isinstance(value, torch.Tensor) for value in values):
        keeps_shape = all(value.shape == getattr(old, "shape", None) for value in values)
        if keeps_shape and path not in merger.habits.batched:
            return _statistic(merger, old, values, path)
        if merger.batch_dimension(values, path) is None and all_equal(values):
            return first
        merger.habits.batched.add(path)
    if isinstance(first, torch.Tensor | bool) or fields(first) is not None:
        return merger.merge(values, path)
    if isinstance(first, str) and not all_equal(values):
        _guessed(merger, path, "the first device's text is kept")
    return first


def _statistic(merger: Merger, old: Any, values: Sequence[Any], path: Path) -> Any:
    """The new value of a number, or of a tensor that does not hold samples."""
    first = values[0]
    if is_scalar(first) and (merged := merger.as_read(values)) is not None:
        return merged
    if isinstance(first, torch.Tensor) and first.dtype == torch.bool:
        return combine("max", values, merger.root)
    if isinstance(first, torch.Tensor) and not first.is_cpu:
        old, *values = to_device([old, *values], merger.root, move_from_host=True)
        first = values[0]
    if is_scalar(first):
        steps = [value - old for value in values]
        is_size = merger.habits.follows_size((*path, "="), values, merger.shards)
        if is_size and as_number(steps[0]) != 1:  # Not a counter that has reached the size.
            return combine("sum", values, merger.root)
        if merger.habits.follows_size(path, steps, merger.shards):
            return old + combine("sum", steps, merger.root)
        rounding = 0 if is_integral(first) else 1e-6 * max(abs(as_number(v)) for v in values)
        if known := merger.habits.recognise(path, steps, merger.shards, rounding):
            if as_number(steps[0]) != 1:
                merger.habits.differed.add(path)
            if path in merger.habits.differed:
                return old + combine_by(known, steps, merger.root)
            _guessed(merger, path, "their increment of 1 is taken once, not as a count")
    is_count = merger.habits.have_differed(path, values) and is_integral(first)
    if not is_count and all_equal(values):
        return first
    if is_count:
        _guessed(merger, path, "their increments are added up")
        return old + combine("sum", [value - old for value in values], merger.root)
    _guessed(merger, path, "their mean over samples is kept")
    return combine("mean", values, merger.root, merger.sizes)


def _guessed(merger: Merger, path: Path, rule: str) -> None:
    merger.notices.warn(
        f"The replicas each set `{spell(path[:1])}`, and {rule}. If that is wrong,"
        " keep the state in a torchmetrics.Metric, or use `npu_dp_forward`."
    )
