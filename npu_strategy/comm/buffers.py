"""Turns tensors into plain runs of device bytes, which is all that the core can carry, and back.

Lists are examined with ``map`` over torch's own methods: for a model's parameters, a Python loop
would cost more than the transfer.
"""

import functools
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from npu_strategy import _runtime
from npu_strategy._split_classes import SPLIT_CLASSES
from npu_strategy.comm.arguments import device_at

_placement = attrgetter("device", "layout", "is_nested", "is_quantized")
_shape_and_dtype = attrgetter("shape", "dtype")

Signature = tuple[tuple[torch.Size, torch.dtype], ...]


def on(device: int) -> AbstractContextManager[None]:
    """Make a device current around operators on its tensors.

    Otherwise torch_npu switches for each operator, and aborts the process if switching back fails.
    """
    _runtime.open_device(device)
    guard: AbstractContextManager[None] = _runtime.npu().device(device)
    return guard


def all_dense_on(tensors: Iterable[Any], device: int) -> bool:
    """Whether each of these is an ordinary strided tensor on that NPU."""
    try:
        return set(map(_placement, tensors)) <= {(device_at(device), torch.strided, False, False)}
    except AttributeError:
        return False


def signature(tensors: Iterable[Tensor]) -> Signature:
    """Return each tensor's shape and dtype, which decide how the list is packed."""
    return tuple(map(_shape_and_dtype, tensors))


@functools.lru_cache(64)
def stands_for_others(cls: Any) -> bool:
    """Whether a class of tensor handles its own operators, so that its bytes may not be its values.

    `DTensor` and a functional collective's result are such. `npu_dp`'s split tensors are not, since
    they get real memory when their address is asked for.
    """
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ and cls not in SPLIT_CLASSES


def plain(tensor: Tensor) -> Tensor:
    """Return the tensor itself if its bytes, in order, are its values, or else such a copy."""
    return all_plain([tensor])[0]


def all_plain(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Apply `plain` to a list of tensors that are all on one device."""
    if not tensors:
        return []
    if cls := next(filter(stands_for_others, set(map(type, tensors))), None):
        raise TypeError(
            f"A {cls.__name__} has no bytes of its own to send. Pass the ordinary tensor that it "
            "stands for, as `wait()` or `to_local()` gives it."
        )
    if any(map(Tensor._is_zerotensor, tensors)):
        tensors = list(map(_runtime.with_real_zeros, tensors))
    # The core refuses a null address, but a view of a freed storage has its offset for one.
    for view in filter(Tensor.storage_offset, tensors):
        if view.untyped_storage().nbytes() == 0 and view.numel() > 0:
            raise ValueError("A tensor has elements but no memory. Was its storage freed?")
    with on(tensors[0].get_device()):
        if (
            all(map(Tensor.is_contiguous, tensors))
            and not any(map(Tensor.is_conj, tensors))
            and not any(map(Tensor.is_neg, tensors))
            and _runtime.all_in_plain_format(tensors)
        ):
            return list(tensors)
        return [
            _runtime.in_plain_format(t).resolve_conj().resolve_neg().contiguous() for t in tensors
        ]


def addresses(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def allocate(device: int, kinds: Iterable[tuple[Sequence[int], torch.dtype]]) -> list[Tensor]:
    """Return an empty tensor on the device for each shape and dtype."""
    with on(device):
        return [torch.empty(shape, dtype=dtype, device=device_at(device)) for shape, dtype in kinds]


def empty_on(device: int, like: Tensor) -> Tensor:
    return allocate(device, [(like.shape, like.dtype)])[0]


def writable_target(target: Tensor, dtype: torch.dtype, sources: Iterable[Tensor]) -> Tensor:
    """Return where to write bytes of `dtype` that are meant for `target`: itself, or a stand-in.

    A stand-in also keeps a target from overwriting `sources` before they have been read.
    """
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("An inference tensor cannot be an output outside inference mode.")
    if (
        target.dtype == dtype
        and target.is_contiguous()
        and not any(_share_a_storage(target, source) for source in sources)
        and plain(target) is target
    ):
        return target
    return allocate(target.get_device(), [(target.shape, dtype)])[0]


def _share_a_storage(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def finish_write(target: Tensor, written: Tensor) -> None:
    """Complete a write to a `writable_target`, after the launch."""
    if written is target:
        torch.autograd.graph.increment_version(target)
    else:
        target.copy_(written)
