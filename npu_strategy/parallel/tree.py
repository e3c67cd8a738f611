"""Takes apart and rebuilds the containers that batches and outputs are made of."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch


def fields(value: Any) -> dict[Any, Any] | None:
    """The members of a container by key, position or name. None for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return dict(enumerate(value))
    if isinstance(value, SimpleNamespace):
        return dict(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def rebuild(like: Any, members: Mapping[Any, Any]) -> Any:
    """A new container of the same type as `like`, which is not changed."""
    if isinstance(like, MutableMapping):
        mapping = copy.copy(like)
        if _shares_storage(mapping, like):
            return type(like)(members)  # type: ignore[call-arg]
        for key, value in members.items():
            mapping[key] = value
        return mapping
    if isinstance(like, Mapping):
        return type(like)(members)  # type: ignore[call-arg]
    if hasattr(like, "_make"):
        return like._make(members.values())
    if isinstance(like, list | tuple):
        return type(like)(members.values())
    record = copy.copy(like)
    for name, value in members.items():
        object.__setattr__(record, name, value)
    return record


def _shares_storage(copied: Any, original: Any) -> bool:
    """Whether a mapping keeps its items in a dict that a shallow copy did not duplicate."""
    if isinstance(original, dict):
        return False
    return any(
        isinstance(inner, dict) and inner is getattr(copied, name, None)
        for name, inner in getattr(original, "__dict__", {}).items()
    )


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    members = fields(value)
    if members is None:
        return value
    mapped = {key: map_tensors(function, item) for key, item in members.items()}
    return value if all(mapped[key] is members[key] for key in mapped) else rebuild(value, mapped)


def leaves(value: Any) -> Iterator[Any]:
    members = fields(value)
    if members is None:
        yield value
    else:
        for member in members.values():
            yield from leaves(member)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
