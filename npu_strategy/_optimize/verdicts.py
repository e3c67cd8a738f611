"""Decides what runs in the place of one function, for one kind of call."""

import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import _disable_current_modes

from npu_strategy._optimize import gates, norms, regions, rotary, steps
from npu_strategy._optimize.guards import Check, Guards
from npu_strategy._optimize.sandbox import Sandbox
from npu_strategy._optimize.tracing import Refusal, Traced, Tracer, node_of

_PRIMES = (7, 11, 13, 17, 19, 23, 29, 31, 37, 41)


class Form(NamedTuple):
    """All that a graph depends on of a tensor argument."""

    dtype: torch.dtype
    #: A negative number stands for a free size: -1 for the call's smallest, -2 for the next.
    shape: tuple[int, ...]
    #: Its axes, from outermost in memory to innermost.
    order: tuple[int, ...]


class Verdict(NamedTuple):
    check: Check
    #: Takes the arguments, the keywords, what `check` has returned and the site. If it is None,
    #: the function runs as it is.
    run: Callable[..., Any] | None
    why_not: str = ""


def decide(function: Any, owner: Any, device: torch.device, args: Any, kwargs: Any) -> Verdict:
    """Trace the function, and replace each region that is proved to be a fused operator's formula.

    Args:
        function: What the call would run.
        owner: The object whose method it is, or None.
        device: That of the tensors.
        args, kwargs: As in the call, with a `Form` for each tensor.
    """
    # Fake tensors import Dynamo, and on torch 2.7 that fails while torch functions are disabled.
    # This can go with that release. See `populate_builtin_to_tensor_fn_map` in
    # https://github.com/pytorch/pytorch/blob/v2.7.1/torch/_dynamo/variables/torch_function.py.
    importlib.import_module("torch._dynamo")
    widths = [size for form in _forms_in((args, kwargs)) for size in form.shape if size > 0]
    # Nothing of the job's sees this: neither checkpointing, nor `npu_dp`, nor a profiler's mode.
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        product = math.prod([*widths, *_widths_of(owner)])
        tracer = Tracer(device, [prime for prime in _PRIMES if product % prime][:6])
        sandbox = Sandbox(tracer)
        try:
            _trace(sandbox, function, owner, args, kwargs)
            run, why_not = _rewrite(tracer), "it computes something else"
        except Refusal as refusal:
            run, why_not = None, str(refusal)
        except Exception as error:  # If the fault is the code's own, the real call will raise it.
            run, why_not = None, f"its trial raised {type(error).__name__}: {error}"
        return Verdict(sandbox.guards.compile(), run, why_not.partition("\n")[0][:120])


def _trace(sandbox: Sandbox, function: Any, owner: Any, args: Any, kwargs: Any) -> None:
    tracer = sandbox.tracer

    def stand_in(value: Any, node: fx.Node) -> Any:
        if type(value) is Form:
            shape = [tracer.primes[-size - 1] if size < 0 else size for size in value.shape]
            return tracer.argument(node, shape, value.dtype, value.order)
        if type(value) is tuple:
            return tuple(stand_in(item, tracer.item(node, at)) for at, item in enumerate(value))
        return value

    first = () if owner is None else (sandbox.watch(owner, Guards.OWNER),)
    named = {name: stand_in(value, tracer.item(tracer.kwargs, name)) for name, value in kwargs}
    result = sandbox.watch(function)(*first, *stand_in(args, tracer.args), **named)
    if not all(type(each) is Traced for each in (result if type(result) is tuple else [result])):
        raise Refusal("it returns something other than tensors")
    tracer.graph.output(map_aggregate(result, node_of))


def _rewrite(tracer: Tracer) -> Callable[..., Any] | None:
    """The graph with fused operators in it, as a function. None if it has no place for one."""
    graph, count = tracer.graph, 0
    # The last node comes first, so that each operator takes in as many steps as it can.
    for y in reversed(list(graph.nodes)):
        if _is_needed(y):
            with graph.inserting_before(y):
                count += any(
                    kind.swap(tracer, region)
                    for region in regions.ending_at(y)
                    for kind in (norms, rotary, gates)
                )
            _restore_order(graph)
    graph.eliminate_dead_code(_has_effect)
    graph.lint()
    return regions.function_of(graph) if count else None


def _restore_order(graph: fx.Graph) -> None:
    """Move each node that a swap shares with a later one to before its first use."""
    placed: set[fx.Node] = set()

    def place(node: fx.Node) -> None:
        for given in node.all_input_nodes:
            if given not in placed:
                node.prepend(given)
                place(given)
        placed.add(node)

    for node in list(graph.nodes):
        place(node)


def _has_effect(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", node.target)
    return node.op in ("placeholder", "output") or name in steps.WITH_EFFECTS


def _is_needed(node: fx.Node) -> bool:
    later = {node}
    for each in node.graph.nodes:
        if any(given in later for given in each.all_input_nodes):
            later.add(each)
    return any(map(_has_effect, later))


def _forms_in(value: Any) -> Iterator[Form]:
    if type(value) is Form:
        yield value
    elif type(value) is tuple:
        for item in value:
            yield from _forms_in(item)


def _widths_of(owner: Any) -> Iterator[int]:
    """The sizes that the code may meet in its module. No prime that divides one marks free axes."""
    if isinstance(owner, nn.Module):
        own = (*owner._parameters.values(), *owner._buffers.values(), *vars(owner).values())
        yield from (size or 1 for each in own if isinstance(each, Tensor) for size in each.shape)
        widths = (getattr(child, "out_features", None) for child in owner.children())
        yield from (width for width in widths if type(width) is int and width > 0)
