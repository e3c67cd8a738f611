"""Walks the containers that batches, arguments and outputs are made of. See also `_stored`."""

import copy
import dataclasses
from collections import UserList, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch

_USUAL_LEAVES = frozenset({int, float, bool, str, slice, type(None), torch.dtype, torch.Size})


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Return `value` with each tensor replaced, copying only the containers that change."""
    if isinstance(value, torch.Tensor):
        return function(value)
    before = dict(members(value) or ())
    after = {key: map_tensors(function, member) for key, member in before.items()}
    return value if all(after[key] is before[key] for key in before) else rebuild(value, after)


def leaves(value: Any) -> list[Any]:
    """List all that is no container, depth first. A container within itself is entered once."""
    found: list[Any] = []
    _collect((value,), found, ())
    return found


def _collect(values: Iterable[Any], found: list[Any], within: tuple[int, ...]) -> None:
    """Add the leaves of these values to `found`. `within` has the ids of the open containers.

    `npu_dp` walks the arguments of many calls, so the usual types are tried before `members`.
    """
    for value in values:
        kind = type(value)
        if kind in _USUAL_LEAVES or isinstance(value, torch.Tensor):
            found.append(value)
        elif id(value) in within:
            continue
        elif kind is tuple or kind is list or kind is dict:
            _collect(value.values() if kind is dict else value, found, (*within, id(value)))
        elif (inner := members(value)) is None:
            found.append(value)
        else:
            _collect((member for _, member in inner), found, (*within, id(value)))


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def members(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return a container's members by key, position or name, or None for anything else."""
    if isinstance(value, (int, float, str, torch.Tensor, torch.Size, type)):
        return None
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, (list, tuple, deque, UserList)):
        return enumerate(value)
    if isinstance(value, SimpleNamespace):
        return vars(value).items()
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return ((name, getattr(value, name)) for name in names if hasattr(value, name))
    return None


def rebuild(like: Any, items: dict[Any, Any]) -> Any:
    """Return a container of the same type as `like` that holds `items`. `like` is not changed."""
    if isinstance(like, tuple):
        return getattr(like, "_make", type(like))(list(items.values()))
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return type(like)(items)  # type: ignore[call-arg]
    # A copy keeps what is not a member, such as the module versions in a state dict's `_metadata`.
    result = copy.copy(like)
    if isinstance(like, Mapping) and _shares_items(result, like):
        return type(like)(items)  # type: ignore[call-arg]
    by_key = isinstance(like, (Mapping, list, deque, UserList))
    for key, member in items.items():
        (type(like).__setitem__ if by_key else object.__setattr__)(result, key, member)
    return result


def _shares_items(copied: Any, original: Any) -> bool:
    """Whether a mapping keeps its items in a dict that a shallow copy did not duplicate."""
    return not isinstance(original, dict) and any(
        isinstance(inner, dict) and inner is getattr(copied, name, None)
        for name, inner in getattr(original, "__dict__", {}).items()
    )
