"""Puts a module's weights in pieces on the devices, where they stay from step to step.

A sharded weight is a split tensor whose pieces are leaves, so the ordinary rules do most of the
work. A layer gets a copy of it on each device (`split_operands.py`), its gradient arrives in
pieces, and an optimizer's pointwise functions run on those. `sharded_calls.py` has the rest.
"""

import functools
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from npu_strategy._applier import Patch, Stock, Table
from npu_strategy._tree import map_tensors, tensors_in
from npu_strategy.parallel import entry_points, split, torch_internals
from npu_strategy.parallel.placement import even_sizes
from npu_strategy.parallel.sharded_calls import replace_weight
from npu_strategy.parallel.slowness import where
from npu_strategy.parallel.split import Split, Wrapper, is_sharded, is_weight, recorded, wrap
from npu_strategy.parallel.transfers import Cut, npu

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")

_logger = logging.getLogger("npu_strategy.parallel")


def shard(module: M, devices: Sequence[int]) -> M:
    """Move a module to the first device, except for its matrices, whose rows go to all of them.

    Each parameter stays the object that it was, so ties and optimizers that exist go on working.
    """
    torch_internals.check()
    if len(devices) > 1:
        entry_points.install()
        _install()
    weight: Tensor
    for weight in module.parameters():
        if isinstance(weight, Wrapper) and weight.cut.devices != tuple(devices):
            weight.data = weight.detach().cpu()
    for weight in _weights_to_shard(module) if len(devices) > 1 else ():
        sizes = even_sizes(len(weight), len(devices))
        cut = Cut(tuple(devices), 0, sizes, is_sharded=True)
        gradient, weight.grad = weight.grad, None
        replace_weight(weight, _in_pieces(weight, cut, weight.dtype))
        if gradient is not None:
            weight.grad = _in_pieces(gradient, cut, gradient.dtype)
    # A model that was loaded whole is sharded by its first call, which may be for inference.
    with torch_internals.InferenceMode(False):
        return module.to(npu(devices[0]))


def _weights_to_shard(module: nn.Module) -> list[Tensor]:
    """List the ordinary parameters that have two or more axes, unless one must stay whole.

    Vectors are too small to be worth their transfers.
    """
    tensors = [t for t in (*module.parameters(), *module.buffers()) if _is_ordinary(t)]
    sharers = Counter(t.untyped_storage() for t in tensors if not t.is_cpu)
    tables = (part for part in module.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag))
    sparse = {id(table.weight) for table in tables if table.sparse}
    # TorchScript holds its weights in C++, and would go on using the ones from before.
    scripts = (part for part in module.modules() if isinstance(part, torch.jit.ScriptModule))
    scripted = {id(weight) for script in scripts for weight in script.parameters()}
    weights: list[Tensor] = []
    for weight in tensors:
        if type(weight) is not nn.Parameter or weight.ndim < 2 or len(weight) < 2:
            continue
        if torch_internals.has_hooks(weight):
            _say("Weights that have gradient hooks stay whole on the first device.")
        elif id(weight) in sparse:
            _say("Tables that have sparse gradients stay whole on the first device.")
        elif id(weight) in scripted:
            _say("Weights of TorchScript modules stay whole on the first device.")
        elif sharers[weight.untyped_storage()] > 1:
            _say("Weights that share memory with other tensors stay whole on the first device.")
        else:
            weights.append(weight)
    return weights


def _is_ordinary(tensor: Tensor) -> bool:
    """Say whether a tensor is a plain dense one that has values."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    is_plain = type(tensor) in (Tensor, nn.Parameter)
    return is_plain and is_dense and not tensor.is_meta and tensor.numel() > 0


@recorded
def _in_pieces(tensor: Tensor, cut: Cut, dtype: torch.dtype) -> Split:
    """Copy each device's rows of a plain tensor to it from the host, so that none holds all."""
    runs = tensor.detach().cpu().split([size for size in cut.sizes if size])
    pieces = [run.to(dtype).to(npu(index)) for run, index in zip(runs, cut.holders, strict=True)]
    x: Split = wrap(pieces, cut)
    return x


def on_host(state: T) -> T:
    """Return `state` with CPU tensors for the sharded ones. Tied weights share one."""
    copies: dict[object, Tensor] = {}

    def move(x: Any) -> Tensor:
        if not is_sharded(x):
            return x  # type: ignore[no-any-return]
        view = x.pieces[0].data_ptr(), x.cut, x.shape, x.stride(), x.dtype
        if view not in copies:
            copies[view] = x.detach().cpu()
        return copies[view]

    moved: T = map_tensors(move, state)
    return moved


def _place_state(stock: Stock, weight: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Cut a tensor of an optimizer's loaded state as its weight is cut, if it has that shape.

    torch would put all of the state on the first device. This can go if it comes to ask the weight:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/optim/optimizer.py
    """
    if not (is_weight(weight) and _is_ordinary(value) and value.shape == weight.shape):
        return stock(weight, value, *args, **kwargs)
    probe = stock(weight, value.new_empty(0), *args, **kwargs)  # This shows the dtype to use.
    if probe.is_cpu or weight.cut.axis != 0 or weight.cut.blocks != 1:
        return stock(weight, value, *args, **kwargs)
    return _in_pieces(value, weight.cut, probe.dtype)


def _fetch_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Before a step, move an optimizer's state to its weights if it was left behind on the CPU.

    That happens if the state was made or loaded before the weights were sharded, as Adagrad's is.
    Other libraries' optimizers are left alone, since they may keep state on the CPU on purpose.
    """
    if torch.compiler.is_compiling() or not type(optimizer).__module__.startswith("torch.optim."):
        return
    states = [state for weight, state in optimizer.state.items() if is_weight(weight)]
    if any(type(t) is Tensor and t.is_cpu and t.ndim > 1 for t in tensors_in(states)):
        optimizer.load_state_dict(optimizer.state_dict())


def _refuse_script(stock: Stock, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Refuse to script or trace a sharded module, whose weights have no memory for C++ to read."""
    if any(map(is_weight, module.parameters())):
        raise RuntimeError(
            "npu_dp cannot give sharded weights to TorchScript. Call `model.cpu()` before"
            " `torch.jit.script` or `torch.jit.trace`."
        )
    return stock(module, *args, **kwargs)


def _report_gathered_weight() -> None:
    _say(
        f"The call {where()} needs a weight's memory in one place, so that weight stays whole on"
        " the first device from now on. The result is right, but that device needs more memory."
    )


@functools.cache
def _say(message: str) -> None:
    """Log a message once."""
    _logger.warning("npu_dp_sharded: %s", message)


@functools.cache
def _install() -> None:
    TABLE.require()
    # The table leaves a plain function, and a subclass may call this one through `self`.
    name, optimizer = TABLE.patches[0].path.rpartition(".")[2], torch.optim.Optimizer
    setattr(optimizer, name, staticmethod(getattr(optimizer, name)))
    register_optimizer_step_pre_hook(_fetch_state)
    for classes in torch_internals.FOREACH_CLASSES:
        classes.append(Split)
    split.on_gathered_weight.append(_report_gathered_weight)
    # Compiled code, such as an optimizer's step, leaves a call on a sharded tensor to Python.
    # Dynamo would go on to compile the rules, again for each device and shape.
    for handler in (Wrapper.__torch_function__, Wrapper.__torch_dispatch__):
        torch_internals.never_compile(handler)


TABLE = Table(
    "torch",
    [
        Patch(*torch_internals.PLACE_OPTIMIZER_STATE, _place_state),
        Patch(*torch_internals.CREATE_SCRIPT_MODULE, _refuse_script),
    ],
)
