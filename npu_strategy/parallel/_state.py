"""Carries what the replicas did to their attributes back to the module."""

import operator
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from types import MethodType
from typing import Any

import torch

from npu_strategy.parallel._assignments import assigned, check_condition, statistic
from npu_strategy.parallel._merge import Merger
from npu_strategy.parallel._replica import HOOKS, Replica, Survey
from npu_strategy.parallel._scalars import is_scalar
from npu_strategy.parallel._tree import Path, is_plain_sequence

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


def _extends(before: Any, after: Any) -> bool:
    return type(after) is type(before) and len(after) >= len(before) and _same_items(before, after)


def _is_a_tally(
    container: Any, changes: Mapping[Any, Sequence[int]], after: Sequence[Mapping[Any, Any]]
) -> bool:
    if not (isinstance(container, Counter) or all(type(key) is int for key in changes)):
        return False
    rows = [[found.get(key) for key in changes] for found in after]
    are_counts = all(count is None or type(count) is int for row in rows for count in row)
    return are_counts and any(row != rows[0] for row in rows)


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
            if not name.startswith(_DERIVED):
                before, after = [entry[2] for entry in entries], [entry[1] for entry in entries]
                self._container(original, before, after, (f"self.{name}",))
        changes = [replica.changes() for replica in self._replicas]
        for index in sorted(set(chain.from_iterable(changes))):
            module = self._survey.modules[index]
            self._structure(vars(module), vars(first.modules[index]))
            after = [vars(replica.modules[index]) for replica in self._replicas]
            before = [found.get(index, now) for found, now in zip(changes, after, strict=True)]
            self._mapping(vars(module), before, after, ((type(module).__name__,),), True)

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
                hooks = {
                    key: state[group].get(key) or self._restore(hook)
                    for key, hook in replica[group].items()
                }
                state[group].clear()
                state[group].update(hooks)

    def _tensor(self, tensor: torch.Tensor, version: int, path: Path) -> None:
        copies = [replica.counterparts[id(tensor)] for replica in self._replicas]
        if any(copy._version != version for copy in copies):
            merged = statistic(self._merger, tensor, copies, path)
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
        if not isinstance(original, deque) and max(dropped) == len(old[0]):
            dropped = list(map(len, old))  # Small integers also match by chance.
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
        changes = {
            key: changed
            for key in dict.fromkeys(chain(before[0], *after))
            if (
                changed := [
                    rank
                    for rank, (old, new) in enumerate(zip(before, after, strict=True))
                    if old.get(key, _MISSING) is not new.get(key, _MISSING)
                ]
            )
        }
        # In counts by class, two shards often agree on one class, but seldom on all.
        if not are_attributes and _is_a_tally(original, changes, after):
            self._merger.habits.differed.update((*path, key) for key in changes)
        for key, changed in changes.items():
            setters = [rank for rank in changed if key in after[rank]]
            if key in _DERIVED:
                continue
            if not setters:
                del original[key]
                continue
            merger = self._merger.among(setters)
            values = [self._restore(after[rank][key]) for rank in setters]
            where = (f"self.{key}", *path) if are_attributes else (*path, key)
            old = original[key] if key in before[0] else None
            starts = [(before[rank].get(key), after[rank][key]) for rank in setters]
            if is_plain_sequence(old) and old and all(_extends(*pair) for pair in starts):
                added = [list(value[len(old) :]) for value in values]
                if [len(value) for value in values] != merger.sizes:
                    original[key] = type(old)([*old, *merger.merge(added, where)])
                    continue
            if are_attributes and len(setters) < len(after) and is_scalar(old):
                check_condition(merger, values, where)
            original[key] = assigned(merger, old, values, where)

    def _restore(self, value: Any) -> Any:
        """Swap a replica's module, or its copy of a tensor attribute, for the original."""
        if type(value) is MethodType:
            return MethodType(value.__func__, self._restore(value.__self__))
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
