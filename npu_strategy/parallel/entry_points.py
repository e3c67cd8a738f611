"""Wraps the places where tensors enter C++ without passing `__torch_function__`.

C++ code sees only a wrapper, and neither its pieces nor their graph. So each function here hands it
tensors that autograd tracks, and puts right what comes back. `TABLE`, at the end, lists the places.
A row can go once torch sends that function to modes, as it does the ones in
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/overrides.py.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from npu_strategy import _data_assignment, _runtime
from npu_strategy._applier import Patch, Stock, Table
from npu_strategy._tree import map_tensors, tensors_in
from npu_strategy.parallel import (
    accumulation,
    aliases,
    custom_functions,
    late_hooks,
    native_apply,
    saved_copies,
    torch_internals,
    transformers_experts,
    uncounted_writes,
)
from npu_strategy.parallel.crossing import cross, is_in_a_graph
from npu_strategy.parallel.regathering import Lockstep
from npu_strategy.parallel.rules.gradients import combine, is_returned, sources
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
from npu_strategy.parallel.thread_state import restoring
from npu_strategy.parallel.torch_internals import DisableTorchFunction
from npu_strategy.parallel.transfers import Cut


def _apply(stock: Stock, cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply a custom autograd function once to whole-shaped tensors, not once for each piece."""
    step = active()
    if step is None and not any(isinstance(t, Wrapper) for t in tensors_in((args, kwargs))):
        return stock(cls, *args, **kwargs)
    step = step or Step()
    callers_own = args
    stays_split = custom_functions.may_stay_split(cls, (*args, *kwargs.values()))
    if any(map(callable, args)):  # It runs model code, as every kind of checkpointing does.
        step.placement.expect_recomputation()
    if not stays_split:
        custom_functions.refuse_lost_gradients(cls, args)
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
            if not any(x is given for given in inputs):
                custom_functions.note_view_of_argument(x, args)
            _follow_own_node(x)
        if tracked and isinstance(node := tracked[0].grad_fn, torch_internals.node_class_of(cls)):
            is_split = [isinstance(x, Wrapper) for x in inputs]
            node.apply = functools.partial(_backward, weakref.ref(node), step, resume, is_split)
    # Autograd returns an argument itself only if it was marked dirty.
    dirty = {}
    for own, x, given in zip(callers_own, args, inputs, strict=True):
        if isinstance(own, Wrapper) and any(given is output for output in returned):
            dirty[id(given)] = own
            if given is not x:
                step.on_first_device(Tensor.copy_, (x, given), {}, True)
    return map_tensors(lambda x: dirty.get(id(x), x), outputs) if dirty else outputs


def _follow_own_node(x: Any) -> None:
    """Hang the data of a custom function's output under the node that autograd gave its wrapper."""
    if isinstance(x, Gathered):
        [[x.whole]] = cross([x], [[x.whole.detach()]], x.cut.devices, lambda rows: rows[0])
    elif isinstance(x, Wrapper):
        x.__class__, x.view_base = Pending, None
        resolve(x)


def _backward(node: Any, step: Step, resume: Any, is_split: list[bool], *gradients: Any) -> Any:
    """Run a custom function's backward under its step, as its forward ran."""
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
    """A split tensor that was saved for backward, with each piece as the user's hook packed it."""

    pieces: list[Any]
    cut: Cut
    requires_grad: bool


class _PackedCopy(NamedTuple):
    """A device's copy of a tensor as the user's hook packed it, which may be an alias of it."""

    packed: Any
    tracker: object


def _push_hooks(stock: Stock, pack: Callable[..., Any], unpack: Callable[..., Any]) -> None:
    """Wrap hooks on saved tensors, so that they get plain tensors and unpack one thread at a time.

    Non-reentrant checkpointing recomputes in its unpack hook, and assumes that it has one thread.
    """
    step = active()
    resume = step.bookmark() if step else lambda: RECOMPUTING
    if step and getattr(pack, "__module__", None) == "torch.utils.checkpoint":
        step.placement.expect_recomputation()

    def pack_pieces(x: Tensor) -> Any:
        resolve(x)
        if not isinstance(x, Split):
            tracker, packed = saved_copies.tracker_of(x), pack(copy_to_first(x))
            return _PackedCopy(packed, tracker) if tracker else packed
        with DisableTorchFunction():
            return _Packed([pack(piece) for piece in x.pieces], x.cut, x.pieces[0].requires_grad)

    def unpack_pieces(packed: Any) -> Any:
        with resume():
            if isinstance(packed, _PackedCopy):
                return copy_to_first(unpack(packed.packed))
            if not isinstance(packed, _Packed):
                return copy_to_first(unpack(packed))
            pieces = [copy_to_first(unpack(piece)) for piece in packed.pieces]
        with DisableTorchFunction():
            x = wrap([piece.detach() for piece in pieces], packed.cut, cls=Pending)
        x.wants_grad = packed.requires_grad
        return x

    # From torch 2.16, selective checkpointing tells its own hooks from a user's by attributes of
    # `pack`. The dict is shared and not copied, since torch deletes one of them afterwards.
    if getattr(pack, "_checkpoint_internal", False):
        pack_pieces.__dict__ = vars(pack)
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
    """Start a backward pass. Both `backward` and `autograd.grad` end in this function."""
    step = active()
    has_wrappers = any(isinstance(t, Wrapper) for t in (*outputs, *gradients, *inputs))
    if not (step or has_wrappers or is_in_a_graph()):
        return stock(outputs, gradients, retain, create, inputs, *rest, **options)
    # `autograd.grad` passes `allow_unused` next. Some pieces of a used tensor may well be unused.
    accumulates = options["accumulate_grad"]
    allowing = (True, *rest[1:]) if rest else ()

    def start(roots: Any, seeds: Any, wanted: Any) -> Any:
        # With `inputs`, the backward of a write to a view adds to a table that the devices' threads
        # share without a lock (torch's `CopySlices::update_exec_info`), and gradients get lost.
        # One thread is needed until that has a lock:
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/csrc/autograd/functions/tensor.cpp
        is_threaded = torch.autograd.is_multithreading_enabled() and not wanted
        is_in_lockstep = Lockstep.is_needed()
        is_outermost = torch_internals.current_pass() == -1
        is_plain = accumulates and not (wanted or create)
        with (
            Lockstep.running if is_in_lockstep and is_outermost else nullcontext(),
            accumulation.backward_pass(is_plain),
            torch.autograd.set_multithreading_enabled(is_threaded and not is_in_lockstep),
        ):
            return stock(roots, seeds, retain, create, wanted, *allowing, **options)

    results = restoring(
        lambda: _run_on_plain_tensors(
            start, step or Step(), outputs, gradients, inputs, accumulates
        )
    )
    if rest and not (accumulates or rest[0]) and any(result is None for result in results):
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. Set"
            " allow_unused=True if this is the desired behavior."
        )
    return results


def _run_on_plain_tensors(
    start: Stock, step: Step, outputs: Any, gradients: Any, inputs: Any, accumulates: bool
) -> Any:
    """Run a backward pass, with each wrapper replaced by the tensors that autograd knows it by."""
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
        inputs = [make_whole(x) if is_returned(x) else x for x in inputs]
        groups = [sources(x) if isinstance(x, Wrapper) else [x] for x in inputs]
        flat = tuple(tensor for group in groups for tensor in group)
        step.prepare_for_backward()
        saved_copies.refresh()
        run = functools.partial(start, outputs, gradients)
        found = late_hooks.run_backward(run, outputs, gradients, flat, accumulates)
    if accumulates:
        return found
    each = iter(found)
    return tuple(
        combine(x, [next(each) for _ in group]) if isinstance(x, Wrapper) else next(each)
        for x, group in zip(inputs, groups, strict=True)
    )


def _call_script(stock: Stock, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Send a call of a TorchScript function to the mode, which gathers its arguments."""
    if torch.overrides.has_torch_function(tensors := tensors_in((args, kwargs))):
        return handle_torch_function(function, tensors, *args, **kwargs)
    return stock(function, *args, **kwargs)


def _enter_transform(stock: Stock, x: Any, *args: Any) -> Any:
    """Gather a tensor before a `torch.func` transform wraps it."""
    if isinstance(x, Wrapper) and (step := active()):
        step.gathering("torch.func", [x])
    return stock(make_whole(x), *args)


def _new_parameter(stock: Stock, cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
    """Gather a parameter's data. Given a subclass, torch would only mark it as a parameter."""
    return stock(cls, make_whole(data), requires_grad)


def _swap_tensors(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Make the sums that are held back from weights, whose gradients go with their contents."""
    accumulation.finish_for(*tensors_in((args, kwargs)))
    return stock(*args, **kwargs)


def _can_swap_data(tensor: Tensor, other: Tensor) -> bool | None:
    """Give `other` real memory. `tensor.data = other` calls this before it takes that memory."""
    if not isinstance(tensor, Wrapper) and not isinstance(other, Wrapper):
        return None
    whole = make_whole(other)
    with DisableTorchFunction(), torch_internals.DisableTorchDispatch():
        if whole is not other:
            other.data = whole
        return bool(torch_internals.can_take_data(tensor, whole))


_INSTALLING = threading.RLock()


def install() -> None:
    """Put all the wrappers in place. If Ctrl-C interrupts this, the next call finishes it."""
    with _INSTALLING:
        _install_once()


@functools.cache
def _install_once() -> None:
    TABLE.require()
    native_apply.install(_apply)
    aliases.install()
    uncounted_writes.install()
    if _runtime.torch_npu():
        from npu_strategy.parallel import hccl_methods

        hccl_methods.TABLE.apply()
    accumulation.install()
    transformers_experts.TABLE.apply()
    torch_internals.run_uncompiled_when(active)
    _data_assignment.intercept(_can_swap_data)


TABLE = Table(
    "torch",
    [
        Patch(*torch_internals.APPLY_FUNCTION, _apply),
        Patch(*torch_internals.PUSH_SAVED_TENSOR_HOOKS, _push_hooks),
        Patch(*torch_internals.RUN_BACKWARD, _run_backward),
        Patch(*torch_internals.WILL_EXECUTE_NODE, late_hooks.will_execute),
        Patch(*torch_internals.ENTER_VMAP, _enter_transform),
        Patch(*torch_internals.ENTER_GRAD, _enter_transform),
        Patch("torch", "ScriptFunction.__call__", _call_script),
        Patch("torch.nn.parameter", "Parameter.__new__", _new_parameter),
        Patch("torch.utils", "swap_tensors", _swap_tensors),
    ],
)
