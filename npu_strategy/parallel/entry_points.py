"""Wrappers for the places where tensors enter C++ without passing `__torch_function__`."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.overrides import handle_torch_function

from npu_strategy._patches import Patch, Stock, Table
from npu_strategy._tree import map_tensors, tensors_in
from npu_strategy.parallel import native_apply
from npu_strategy.parallel.crossing import cross, is_in_a_graph
from npu_strategy.parallel.rules.gradients import combine, sources
from npu_strategy.parallel.split import (
    Gathered,
    Pending,
    Split,
    Wrapper,
    copy_to_first,
    for_autograd,
    make_whole,
    resolve,
    wrap,
)
from npu_strategy.parallel.step import RECOMPUTING, Step, active, only
from npu_strategy.parallel.transfers import Cut


def _apply(stock: Stock, cls: Any, *args: Any, **kwargs: Any) -> Any:
    """A custom autograd function runs once, and so does its backward."""
    step = active()
    if step is None and not any(isinstance(t, Wrapper) for t in tensors_in((args, kwargs))):
        return stock(cls, *args, **kwargs)
    step = step or Step()
    # One that takes a function runs model code, as checkpointing does, and must stay split. Any
    # other may hand its tensors to native code, which needs their memory.
    stays_split = cls.__module__.startswith("torch.") or any(map(callable, args))
    if not stays_split:
        step.gathering(f"{cls.__name__}.apply", tensors_in((args, kwargs)))
        args, kwargs = map_tensors(make_whole, (args, kwargs))
    for x in args:
        resolve(x)
    args = tuple(step.current(x) if isinstance(x, Tensor) else x for x in args)
    inputs = [for_autograd(x) if torch.is_grad_enabled() else x for x in args]
    with step.cutting(step.placement.may_cut and stays_split):
        resume = step.bookmark()
        outputs = stock(cls, *inputs, **kwargs)
    returned = outputs if isinstance(outputs, tuple) else (outputs,)
    with DisableTorchFunction():
        tracked = [x for x in returned if isinstance(x, Tensor) and x.grad_fn is not None]
        for x in tracked:
            _follow_own_node(x)
        if tracked and isinstance(node := tracked[0].grad_fn, cls._backward_cls):
            is_split = [isinstance(x, Wrapper) for x in inputs]
            node.apply = functools.partial(_backward, weakref.ref(node), step, resume, is_split)
    for x, given in zip(args, inputs, strict=True):
        if given is not x and any(given is output for output in tracked):  # It was marked dirty.
            step.on_first_device(Tensor.copy_, (x, given), {}, True)
    return outputs


def _follow_own_node(x: Any) -> None:
    if isinstance(x, Gathered):
        [[x.whole]] = cross([x], [[x.whole.detach()]], x.cut.devices, lambda rows: rows[0])
    elif isinstance(x, Wrapper):
        x.__class__, x.view_base = Pending, None
        resolve(x)


def _backward(node: Any, step: Step, resume: Any, is_split: list[bool], *gradients: Any) -> Any:
    with resume():
        found = type(node()).apply(node(), *gradients)
        found = map_tensors(step.current, found if isinstance(found, tuple) else (found,))
    for gradient in found:
        resolve(gradient)
    return tuple(
        for_autograd(gradient) if is_split[at : at + 1] == [True] else copy_to_first(gradient)
        for at, gradient in enumerate(found)
    )


class _Packed(NamedTuple):
    pieces: list[Any]
    cut: Cut
    requires_grad: bool


def _push_hooks(stock: Stock, pack: Callable[..., Any], unpack: Callable[..., Any]) -> None:
    """Hooks on saved tensors get ordinary tensors, and unpack them one thread at a time.

    Non-reentrant checkpointing recomputes in its unpack hook, and assumes that it has one thread.
    """
    step = active()
    resume = step.bookmark() if step else lambda: RECOMPUTING

    def pack_pieces(x: Tensor) -> Any:
        resolve(x)
        if not isinstance(x, Split):
            return pack(copy_to_first(x))
        with DisableTorchFunction():
            return _Packed([pack(piece) for piece in x.pieces], x.cut, x.pieces[0].requires_grad)

    def unpack_pieces(packed: Any) -> Any:
        with resume():
            if not isinstance(packed, _Packed):
                return copy_to_first(unpack(packed))
            pieces = [copy_to_first(unpack(piece)) for piece in packed.pieces]
        with DisableTorchFunction():
            x = wrap([piece.detach() for piece in pieces], packed.cut, cls=Pending)
        x.wants_grad = packed.requires_grad
        return x

    stock(pack_pieces, unpack_pieces)


def _run_backward(
    stock: Stock,
    outputs: Any,
    gradients: Any,
    retain: bool,
    create: bool,
    inputs: Any,
    *rest: Any,
    **options: Any,
) -> Any:
    """What `backward` and `autograd.grad` both end in."""
    if inputs and is_in_a_graph() and torch._C._is_multithreading_enabled():
        # With `inputs`, the backward of a write to a view adds to a table that the devices' threads
        # share without a lock (torch's `CopySlices::update_exec_info`), and gradients get lost.
        with torch.autograd.set_multithreading_enabled(False):
            arguments = outputs, gradients, retain, create, inputs, *rest
            return _run_backward(stock, *arguments, **options)
    step = active()
    if step is None and not any(isinstance(t, Wrapper) for t in (*outputs, *gradients, *inputs)):
        return stock(outputs, gradients, retain, create, inputs, *rest, **options)
    step = step or Step()
    # Autograd's threads would inherit the mode, and hooks could then give C++ a split tensor.
    with only():
        for x in (*outputs, *gradients, *inputs):
            resolve(x)
        # Pieces as roots would make each device wait for an event of the first.
        with torch.enable_grad():
            outputs = tuple(for_autograd(step.current(x)) for x in outputs)
            gradients = tuple(
                for_autograd(step.current(g)) if isinstance(x, Wrapper) else copy_to_first(g)
                for x, g in zip(outputs, gradients, strict=True)
            )
        groups = [sources(x) if isinstance(x, Wrapper) else [x] for x in inputs]
        flat = tuple(tensor for group in groups for tensor in group)
        step.placement.clear()
        if options["accumulate_grad"]:
            return stock(outputs, gradients, retain, create, flat, *rest, **options)
        found = iter(stock(outputs, gradients, retain, create, flat, True, **options))
    results = tuple(
        combine(x, [next(found) for _ in group]) if isinstance(x, Wrapper) else next(found)
        for x, group in zip(inputs, groups, strict=True)
    )
    if not rest[0] and any(result is None for result in results):
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. Set"
            " allow_unused=True if this is the desired behavior."
        )
    return results


def _call_script(stock: Stock, function: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.overrides.has_torch_function(tensors := tensors_in((args, kwargs))):
        return handle_torch_function(function, tensors, *args, **kwargs)
    return stock(function, *args, **kwargs)


def _enter_transform(stock: Stock, x: Any, *args: Any) -> Any:
    if isinstance(x, Wrapper) and (step := active()):
        step.gathering("torch.func", [x])
    return stock(make_whole(x), *args)


def _can_swap_data(tensor: Tensor, other: Tensor) -> bool:
    """`tensor.data = other` asks this of the dispatcher, and then takes the memory of `other`."""
    whole = make_whole(other)
    with DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if whole is not other:
            other.data = whole
        return bool(torch.ops.aten._has_compatible_shallow_copy_type(tensor, whole))


@functools.cache
def install() -> torch.library.Library:
    """The result must be kept, or torch drops the kernel."""
    TABLE.require()
    native_apply.install(_apply)
    library = torch.library.Library("aten", "IMPL")
    # Only tensors and modes that have `__torch_dispatch__` reach this key.
    library.impl("_has_compatible_shallow_copy_type", _can_swap_data, "PythonTLSSnapshot")
    return library


TABLE = Table(
    "torch",
    [
        # Up to torch 2.13, `Function.apply` goes on to this class, even if it was bound earlier.
        Patch("torch.autograd.function", "_SingleLevelFunction.apply", _apply),
        Patch("torch._C._autograd", "_push_saved_tensors_default_hooks", _push_hooks),
        Patch("torch.autograd", "_engine_run_backward", _run_backward),
        Patch("torch", "ScriptFunction.__call__", _call_script),
        Patch("torch._functorch.vmap", "_add_batch_dim", _enter_transform),
        Patch("torch._functorch.eager_transforms", "_wrap_for_grad", _enter_transform),
    ],
)
