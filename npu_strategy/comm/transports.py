"""Choosing between HCCL and device copies, and launching a batch on either."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch

from npu_strategy import _C, _config, _runtime

_TRANSPORTS = ("auto", "hccl", "copy")
_MAX_COUNT = _C.HCCL_MAX_COUNT
# The open blocks, oldest first. Those of different threads may end in any order.
_forced: dict[object, str] = {}
# The sets of devices for which HCCL has failed to start. `auto` does not try them again.
_unjoinable: set[frozenset[int]] = set()


@contextlib.contextmanager
def transport(name: Literal["auto", "hccl", "copy"]) -> Iterator[None]:
    """Override the config's ``comm.transport`` for a block of code, in every thread."""
    if name not in _TRANSPORTS:
        raise ValueError(f"The transport must be 'auto', 'hccl' or 'copy', not {name!r}.")
    block = object()
    _forced[block] = name
    try:
        yield
    finally:
        del _forced[block]


def _chosen() -> str:
    forced = list(_forced.values())
    return forced[-1] if forced else _config.current().comm.transport


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(
        f"Collectives use device copies, which make the host wait, because {obstacle}. "
        "Set 'comm: {transport: copy}' to say that you expect this.",
        stacklevel=2,
    )


def uses_hccl(devices: Sequence[int]) -> bool:
    """Whether a collective on these devices is meant for HCCL. This makes no communicator."""
    chosen = _chosen()
    if chosen == "copy" or len(devices) < 2:
        return False
    if obstacle := _C.hccl_obstacle(devices):
        if chosen == "hccl":
            raise RuntimeError(f"comm.transport is 'hccl', but {obstacle}. Use 'auto' or 'copy'.")
        _warn_once(obstacle)
        return False
    if chosen == "hccl":
        return True
    return frozenset(devices) not in _unjoinable and _C.worth_a_communicator(devices)


def starts_hccl(devices: Sequence[int]) -> bool:
    """Whether to launch on HCCL. Under `auto` this makes the communicator, which may fail."""
    if not uses_hccl(devices):
        return False
    _runtime.at_exit(_runtime.Exit.COMMUNICATORS, _C.release_communicators)
    if _chosen() == "auto" and (refusal := _C.try_to_join(devices)):
        _unjoinable.add(frozenset(devices))
        _warn_once(f"HCCL did not start. {refusal.removesuffix('.')}")
        return False
    return True


def hccl_sum_type(dtype: torch.dtype) -> _C.DataType | None:
    """Return what HCCL sums this dtype as, or None if it must be summed from copies."""
    summed = dtype.to_real() if dtype.is_complex else dtype
    native = _C.DataType.__members__.get(str(summed).removeprefix("torch."))
    if native is not None and _C.hccl_can_sum(native):
        return native
    if _chosen() == "hccl":
        raise RuntimeError(
            f"comm.transport is 'hccl', but HCCL cannot sum {dtype} on this chip. "
            "Use 'auto', or convert the tensors."
        )
    return None


def fits_one_call(size: int) -> bool:
    """Whether HCCL takes this many bytes from each device in a call that cannot be cut up."""
    return size <= _MAX_COUNT


def new_batch(devices: Sequence[int]) -> _C.Batch:
    """Begin a list of transfers among these devices, which it refers to by their positions."""
    # Check first: allocating or draining a queue could wait for a collective that has failed.
    _C.check_healthy(devices)
    return _C.Batch(devices, _MAX_COUNT)


def launch(
    batch: _C.Batch, *, hccl: bool | None = None, streams: Mapping[int, Any] | None = None
) -> None:
    """Enqueue the batch on `streams`, and on the current streams of the other devices."""
    devices, streams = batch.devices, streams or {}
    if hccl is None:
        hccl = batch.crosses_devices and starts_hccl(devices)
    # Read last of all: reading a handle is what puts torch_npu's queued work ahead of ours.
    handles = [_runtime.raw_stream(streams.get(d) or _runtime.current_stream(d)) for d in devices]
    if hccl:
        batch.launch_on_hccl(handles)
    else:
        batch.launch_as_copies(handles)
