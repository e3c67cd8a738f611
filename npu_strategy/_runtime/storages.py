"""Weak references to torch's storages, and the count of their users."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from npu_strategy._backend import torch_npu

if TYPE_CHECKING:
    from torch import UntypedStorage


def follow_storage(reference: "weakref.ref[UntypedStorage]") -> "UntypedStorage | None":
    """Return the storage behind a weak reference, or None if its memory has been freed.

    On torch 2.7 the Python object outlives the memory for as long as C++ has a weak reference to
    the storage, as a `StorageWeakRef` or a collective has. Reviving that object would free it
    twice. The count can go with that release. See `release_resources` in
    https://github.com/pytorch/pytorch/blob/v2.7.1/c10/core/StorageImpl.h.
    """
    storage: Any = reference()
    if storage is None or use_count(storage) == 0:
        return None
    storage._fix_weakref()  # If only C++ held it, torch must be told that Python does again.
    return storage  # type: ignore[no-any-return]


def use_count(storage: "UntypedStorage") -> float:
    """Count the tensors and Python objects that hold a storage. It is infinite if torch cannot."""
    count = _use_counter()
    return count(storage._cdata) if count else math.inf


@functools.cache
def _use_counter() -> Callable[[int], int] | None:
    """Find the function that counts a storage's users. For torch 2.7, only torch_npu has it."""
    import torch

    modules = torch._C, getattr(torch_npu(), "_C", None)
    return next(filter(None, (getattr(m, "_storage_Use_Count", None) for m in modules)), None)
