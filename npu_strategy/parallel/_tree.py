"""Takes apart and rebuilds the containers that batches and outputs are made of."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

Path = tuple[Any, ...]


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
    return rebuild(value, {key: map_tensors(function, item) for key, item in members.items()})


def leaves(value: Any) -> Iterator[Any]:
    members = fields(value)
    if members is None:
        yield value
    else:
        for member in members.values():
            yield from leaves(member)


def same_values(first: Any, other: Any) -> bool:
    """Whether two arrays of one shape are equal, NaN for NaN."""
    if isinstance(first, torch.Tensor):
        first, other = first.detach().cpu(), other.detach().cpu()
    return bool(((first == other) | ((first != first) & (other != other))).all())


def all_equal(values: Sequence[Any]) -> bool:
    first, *others = values
    if isinstance(first, torch.Tensor) and all(isinstance(v, torch.Tensor) for v in others):
        on_host = first.detach().cpu()
        return all(torch.equal(on_host, other.detach().cpu()) for other in others)
    if is_array(first):
        return all(first.shape == other.shape and same_values(first, other) for other in others)
    return all(other is first or bool(other == first) for other in others)


def holds_arrays(value: Any) -> bool:
    """Whether an object that is not a container has tensors of its own."""
    if isinstance(value, torch.Tensor | torch.nn.Module) or fields(value) is not None:
        return False
    return hasattr(value, "to") or any(map(is_array, getattr(value, "__dict__", {}).values()))


def is_array(value: Any) -> bool:
    """Whether `value` is a tensor or a NumPy array, and has rows."""
    is_known = isinstance(value, torch.Tensor) or type(value).__name__ == "ndarray"
    return is_known and value.ndim > 0


def is_plain_sequence(value: Any) -> bool:
    return type(value) in (list, tuple)


def spell(path: Path) -> str:
    """A tuple in a path only tells it from others of the same spelling."""
    return f"{path[0]}" + "".join(f"[{key!r}]" for key in path[1:] if type(key) is not tuple)
