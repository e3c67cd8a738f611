"""Finds what holds each device's memory: weights, gradients, optimizer state, or a line's results.

The allocator's history gives every block with the place that asked for it. It cannot say what a
block is for, so at the end of each step the models and optimizers are searched for their addresses.
"""

import contextlib
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from npu_strategy._sim.preflight import native, records
from npu_strategy._sim.preflight.records import Memory
from npu_strategy._sim.preflight.timeline import Timeline
from npu_strategy._split_classes import SPLIT_CLASSES

# A job that takes no optimizer step would otherwise keep every event.
_MOST_CHANGES = 400_000

_timelines: defaultdict[int, Timeline] = defaultdict(Timeline)
_modules = WeakIdKeyDictionary()
_optimizers = WeakIdKeyDictionary()
# A signal handler may end the process in the middle of any of this.
_lock = threading.RLock()


def watch_modules() -> None:
    """Keeps track of modules with weights from now on, also of those that never run."""
    register_module_parameter_registration_hook(_add_module)
    os.register_at_fork(after_in_child=_forget_the_parent)


def follow_the_allocator(*, vendor: bool) -> None:
    """Has the allocator's history logged from the moment that the device starts."""
    npu: Any = torch.npu  # type: ignore[attr-defined]
    npu._lazy_call(lambda: native.follow_blocks(_find_all_roles, vendor=vendor))


def add_model(model: nn.Module) -> None:
    """Takes a model that is about to run. A copy of a model has registered no parameter."""
    modules = list(model.modules())
    for module in modules:
        _add_module(module)
    _assign(role for module in modules for role in _roles_in_module(module))


def add_optimizer(optimizer: Optimizer) -> None:
    _optimizers[optimizer] = True


def after_update(optimizer: Optimizer) -> None:
    """Finds an optimizer's tensors as it ends a step, while the gradients are still there."""
    _assign(_roles_in_optimizer(optimizer))


def end_step(step: int | None) -> None:
    """Ends a step on each device, or with None a stretch that no optimizer step has ended."""
    with _lock:
        _catch_up()
        if any(timeline.is_highest(step) for timeline in _timelines.values()):
            _find_all_roles()
        for timeline in _timelines.values():
            timeline.end_step(step)


def collect() -> list[Memory]:
    """Returns each device's memory, as of the last call of `end_step`."""
    with _lock:
        _catch_up()
        if any(len(timeline.changes) > _MOST_CHANGES for timeline in _timelines.values()):
            end_step(None)
        return [
            Memory(device, timeline.most_reserved, timeline.has_run_out, timeline.highest)
            for device, timeline in _timelines.items()
        ]


def _add_module(module: nn.Module, *_: object) -> None:
    _modules[module] = True


def _forget_the_parent() -> None:
    global _lock
    _lock = threading.RLock()
    _timelines.clear()


def _catch_up() -> None:
    for address, size, place, device, action, during in native.take_block_events():
        _timelines[device].apply(action, address, size, place, during)


def _find_all_roles() -> None:
    # Other threads may be adding to these dictionaries, so each is copied first.
    modules, optimizers = (
        [owner for reference in known.keyrefs() if (owner := reference()) is not None]
        for known in (_modules, _optimizers)
    )
    _assign(role for module in modules for role in _roles_in_module(module))
    _assign(role for optimizer in optimizers for role in _roles_in_optimizer(optimizer))


def _assign(roles: Iterable[tuple[object, str]]) -> None:
    """Gives the block behind each tensor its role. No mode or subclass of the job's sees this."""
    with _lock, torch._C.DisableTorchFunction():
        _catch_up()
        for tensor, role in roles if _timelines else ():
            for address in _addresses(tensor):
                for timeline in _timelines.values():
                    if block := timeline.live.get(address):
                        block.role = role


def _roles_in_module(module: nn.Module) -> Iterator[tuple[object, str]]:
    for weight in (*module._parameters.values(), *module._buffers.values()):
        yield from _weight_and_gradient(weight)


def _roles_in_optimizer(optimizer: Optimizer) -> Iterator[tuple[object, str]]:
    # An optimizer whose constructor is still running, or has failed, lacks these attributes.
    for group in getattr(optimizer, "param_groups", ()):
        for weight in group["params"]:
            yield from _weight_and_gradient(weight)
    for weight, state in list(getattr(optimizer, "state", {}).items()):
        yield weight, records.WEIGHTS
        for tensor in list(state.values()) if isinstance(state, dict) else ():
            yield tensor, records.OPTIMIZER_STATE


def _weight_and_gradient(weight: object) -> Iterator[tuple[object, str]]:
    # FSDP puts views of a gathered weight in a module's parameters while the module runs.
    if isinstance(weight, torch.Tensor) and weight.is_leaf:
        # Under DeepSpeed's ZeRO-3 a parameter is empty, and has this rank's part beside it.
        yield getattr(weight, "ds_tensor", weight), records.WEIGHTS
        yield weight.grad, records.GRADIENTS
        # A sharded weight's gradient is on its pieces until someone reads it.
        if pieces := _pieces_of(weight):
            yield vars(weight).get("whole_grad"), records.GRADIENTS
            yield from ((piece.grad, records.GRADIENTS) for piece in pieces if piece.is_leaf)


def _pieces_of(tensor: object) -> list[torch.Tensor]:
    """Returns the pieces of one of `npu_dp`'s split tensors, or none for anything else."""
    return vars(tensor)["pieces"] if type(tensor) in SPLIT_CLASSES else []


def _addresses(tensor: object) -> Iterator[int]:
    """Yields the address of a tensor's storage, or of those in a wrapper such as a DTensor.

    It asks for no storage object, since autograd counts the references to a storage.
    """
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _addresses(getattr(tensor, name))
    elif pieces := _pieces_of(tensor):
        for piece in (*pieces, vars(tensor).get("whole")):
            yield from _addresses(piece)
    elif isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
        with contextlib.suppress(RuntimeError):  # A sparse tensor, for one, has no storage.
            yield tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()
