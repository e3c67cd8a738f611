"""Turning tensors into plain runs of device bytes, and back.

Lists are examined with ``map`` over torch's own methods: for a model's parameters, a Python loop
would cost more than the transfer.
"""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from npu_strategy import runtime
from npu_strategy.comm._arguments import npu

_placement = attrgetter("device", "layout", "is_nested", "is_quantized")
_shape_and_dtype = attrgetter("shape", "dtype")

Signature = tuple[tuple[torch.Size, torch.dtype], ...]


def all_dense_on(tensors: Iterable[Any], device: int) -> bool:
    try:
        return set(map(_placement, tensors)) <= {(npu(device), torch.strided, False, False)}
    except AttributeError:
        return False


def signature(tensors: Iterable[Tensor]) -> Signature:
    return tuple(map(_shape_and_dtype, tensors))


def plain(tensor: Tensor) -> Tensor:
    """The tensor itself if its bytes, in order, are its values; otherwise such a copy."""
    return runtime.in_plain_format(tensor).resolve_conj().resolve_neg().contiguous()


def all_plain(tensors: Sequence[Tensor]) -> list[Tensor]:
    if (
        all(map(Tensor.is_contiguous, tensors))
        and not any(map(Tensor.is_conj, tensors))
        and not any(map(Tensor.is_neg, tensors))
        and runtime.all_in_plain_format(tensors)
    ):
        return list(tensors)
    return list(map(plain, tensors))


def addresses(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def empty_on(device: int, like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device=npu(device))


def landing_place(target: Tensor, dtype: torch.dtype) -> Tensor:
    """Where to write bytes of `dtype` that are meant for `target`: itself, or a stand-in."""
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("An inference tensor cannot be an output outside inference mode.")
    if (
        target.dtype == dtype
        and target.is_contiguous()
        and not (target.is_conj() or target.is_neg())
        and runtime.in_plain_format(target) is target
    ):
        return target
    return torch.empty(target.shape, dtype=dtype, device=target.device)


def settle(target: Tensor, landed: Tensor) -> None:
    """Complete a write to a `landing_place`, after the launch."""
    if landed is target:
        torch.autograd.graph.increment_version(target)
    else:
        target.copy_(landed)
