"""The patches to torch_npu, applied on attaching. All are for its `NpuFused*` optimizers.

At its first step such an optimizer moves the weights into one buffer and the gradients into
another, and from then on reads only the buffers. It never notices a tensor that has left them, as
every gradient does in `model.zero_grad()`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_strategy import _runtime, _tree
from npu_strategy._patches.applier import Patch, Stock, Table

_ADVICE = "Use an optimizer of torch.optim."


class _Place(NamedTuple):
    """Where a parameter lies in the optimizer's buffers."""

    address: int
    gradient: Tensor


def _parameters(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _unwrapped(optimizer: Any) -> Any:
    """Lightning's wrappers inherit the optimizer's methods, and would keep what those assign."""
    return vars(optimizer).get("_optimizer", optimizer)


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == tensor.nbytes


def _combine(stock: Stock, optimizer: Any) -> None:
    """It moves each tensor's whole storage, so that must hold no other tensor."""
    optimizer = _unwrapped(optimizer)
    if optimizer.is_params_grads_combined:
        return
    trained = {p: p.grad for p in _parameters(optimizer) if p.grad is not None}
    for parameter, gradient in trained.items():
        if _is_a_part(parameter):
            raise RuntimeError(
                f"{type(optimizer).__name__} cannot hold a parameter that is a shard or a view of "
                f"another tensor, as under FSDP and ModelParallelStrategy. {_ADVICE}"
            )
        # The gradients that `npu_dp` or DDP sums in one collective are views of one buffer.
        if not _fills_its_storage(gradient):
            parameter.grad = gradient.clone()
    stock(optimizer)
    optimizer._npu_strategy_places = places = {
        p: _Place(p.data_ptr(), p.grad.detach()) for p in trained if p.grad is not None
    }
    # The tensors do not own their new memory, and may outlive the optimizer.
    for parameter, place in places.items():
        vars(parameter.untyped_storage())["_buffers"] = list(optimizer.params_all_group_combined)
        vars(place.gradient.untyped_storage())["_buffers"] = list(optimizer.get_combined_grads())


def _is_a_part(parameter: Tensor) -> bool:
    if type(parameter.data) is not Tensor or getattr(parameter, "_fsdp_flattened", False):
        return True
    # Ascend's private formats are padded, so their storages are larger than the tensors.
    return _runtime.all_in_plain_format([parameter]) and not _fills_its_storage(parameter)


@torch.no_grad()
def _collect_gradients(optimizer: Any) -> None:
    """Bring each gradient back into the buffer. A missing one is zero, as after `zero_grad`."""
    if not getattr(optimizer, "is_params_grads_combined", False):
        return
    # An optimizer that stepped before the process was attached has no places.
    if (places := getattr(optimizer, "_npu_strategy_places", None)) is None:
        return
    name = type(_unwrapped(optimizer)).__name__
    for parameter in _parameters(optimizer):
        place, gradient = places.get(parameter), parameter.grad
        if place is None and gradient is None:
            continue
        if place is None:
            raise RuntimeError(
                f"{name} trains only the parameters that had a gradient at its first step, and now "
                "another has one. That happens when layers are unfrozen, and when DeepSpeed steps "
                f"several groups in turn. {_ADVICE}"
            )
        if parameter.data_ptr() != place.address:
            raise RuntimeError(
                f"{name} would no longer update a parameter, whose memory has been replaced since "
                f"the first step. Make a new optimizer after moving a model. {_ADVICE}"
            )
        if gradient is None:
            parameter.grad = place.gradient.zero_().detach()
        elif gradient.data_ptr() != place.gradient.data_ptr():
            parameter.grad = place.gradient.copy_(gradient).detach()


def _step(stock: Stock, optimizer: Any, closure: Any = None) -> Any:
    """The closure makes the gradients, so it must run before they are collected or combined."""
    with torch.enable_grad():
        loss = None if closure is None else closure()
    _collect_gradients(optimizer)
    if not all(p.requires_grad for p in getattr(optimizer, "_npu_strategy_places", ())):
        raise RuntimeError(
            f"{type(_unwrapped(optimizer)).__name__} would go on moving a parameter that has been "
            f"frozen since its first step. Make a new optimizer after freezing layers. {_ADVICE}"
        )
    # Without a gradient it would combine empty states, and keep them for good.
    if any(parameter.grad is not None for parameter in _parameters(optimizer)):
        with _states_in_buffers(_unwrapped(optimizer)):
            stock(optimizer)
    return loss


@contextmanager
def _states_in_buffers(optimizer: Any) -> Iterator[None]:
    """States leave their buffers too, when they are loaded or moved, and may outlive them."""

    def addresses() -> list[int]:
        return [state.data_ptr() for state in _tree.tensors_in(optimizer.state)]

    if addresses() == vars(optimizer).get("_npu_strategy_states"):
        yield
        return
    optimizer.is_states_combined = False
    yield
    optimizer._npu_strategy_states = addresses()
    buffers = _tree.tensors_in(optimizer.combined_param_states_indexed_by_group)
    for state in _tree.tensors_in(optimizer.state):
        vars(state.untyped_storage())["_buffers"] = buffers


def _zero_grad(stock: Stock, optimizer: Any, set_to_none: bool = False) -> None:
    """The stock method refuses `set_to_none`, which Accelerate always passes."""
    if set_to_none:
        for parameter in _parameters(optimizer):
            parameter.grad = None
    else:
        _collect_gradients(optimizer)
        stock(optimizer)


def _get_gradients(stock: Stock, optimizer: Any) -> Any:
    _collect_gradients(optimizer)
    return stock(optimizer)


def _unscale(stock: Stock, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    _collect_gradients(optimizer)
    return stock(scaler, optimizer, *args, **kwargs)


_BASE = "torch_npu.optim.npu_fused_optim_base"
TABLE = Table(
    "torch_npu",
    [
        Patch(_BASE, "NpuFusedOptimizerBase._maybe_init_combined_params_and_grads", _combine),
        Patch(_BASE, "NpuFusedOptimizerBase.step", _step),
        Patch(_BASE, "NpuFusedOptimizerBase.zero_grad", _zero_grad),
        Patch(_BASE, "NpuFusedOptimizerBase.get_combined_grads", _get_gradients),
        Patch("torch_npu.optim.npu_fused_adamp", "NpuFusedAdamP.step", _step),
        Patch("torch_npu.optim.npu_fused_lamb", "NpuFusedLamb.step", _step),
        Patch("torch_npu.npu.amp.grad_scaler", "GradScaler._unscale_grads_", _unscale),
    ],
)
