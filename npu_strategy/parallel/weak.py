"""Weak references that are safe with threads, and with objects that only torch's C++ side holds."""

import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from npu_strategy.parallel.torch_internals import fix_weakref

T = TypeVar("T")


class LiveSet(Generic[T]):
    """A `WeakSet` that one thread may read while another adds to it."""

    __slots__ = ("_references",)

    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, member: T) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def __bool__(self) -> bool:
        return bool(self._references)

    def __iter__(self) -> Iterator[T]:
        members = (reference() for reference in self._references.copy())
        return (member for member in members if member is not None)


def follow(reference: "weakref.ref[Any]") -> Any:
    """Return the tensor behind a weak reference, or None if it is gone.

    If only C++ still held the object, torch must be told that Python holds it again, as
    `torch.utils.weak.WeakIdRef` does.
    """
    found = reference()
    if found is not None:
        fix_weakref(found)
    return found
