"""Rules for a split tensor's own place in autograd, which in truth belongs to its pieces."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction

from npu_strategy.parallel.crossing import Gradients
from npu_strategy.parallel.rules.call import Call
from npu_strategy.parallel.split import (
    Gathered,
    Wrapper,
    for_autograd,
    from_gradients,
    graph_pieces,
    join,
    make_whole,
    parts,
    views_of,
)


def sources(x: Wrapper) -> list[Tensor]:
    """The ordinary tensors whose gradients make up that of `x`, as `combine` adds them."""
    pieces = graph_pieces(x)
    if not isinstance(x, Gathered) or pieces is None:
        return pieces or [make_whole(x)]
    # The whole of a view hangs under that of its base, and not under its own pieces.
    return pieces if x.view_base is None else [*pieces, x.whole]


def combine(x: Wrapper, gradients: Gradients) -> Tensor | None:
    if graph_pieces(x) is None:
        return gradients[0]
    found = [from_gradients(gradients[: len(x.pieces)], x.cut), *gradients[len(x.pieces) :]]
    present = [gradient for gradient in found if gradient is not None]
    return sum(present[1:], present[0]) if present else None


def ask_source(call: Call) -> Any:
    return call.func(sources(call.args[0])[0])


def metadata(call: Call) -> Any:
    with DisableTorchFunction():
        return call.func(*call.args, **call.kwargs)


def retain_grad(call: Call) -> None:
    x = call.args[0]
    for tensor in (*sources(x), x.whole if isinstance(x, Gathered) else x.pieces[0]):
        tensor.retain_grad()


def requires_grad_(call: Call) -> Any:
    x, wanted = call.args[0], call.get(1, "requires_grad", True)
    if sources(x)[0].requires_grad != wanted:
        for tensor in sources(x):
            tensor.requires_grad_(wanted)
        x.view_base = None
        if isinstance(x, Gathered) and not wanted:
            x.whole = x.whole.detach()
    return None if call.func.__name__ == "__set__" else x


def get_grad(call: Call) -> Tensor | None:
    """What the sources have collected moves to the wrapper, so that a change to `.grad` lasts."""
    x: Wrapper = call.args[0]
    if graph_pieces(x) is None:
        return make_whole(x).grad
    _collect(x)
    _keep_collecting(x)
    return x.whole_grad


def _collect(x: Wrapper) -> None:
    new = combine(x, [tensor.grad for tensor in sources(x)])
    for tensor in sources(x):
        tensor.grad = None
    if new is None:
        return
    if x.whole_grad is not None and sources(x)[0].is_leaf and not new.requires_grad:
        with torch.no_grad():
            x.whole_grad += new
    else:
        x.whole_grad = new if x.whole_grad is None else x.whole_grad + new


def _keep_collecting(x: Wrapper) -> None:
    """Autograd adds to a leaf's gradient in place, which whoever holds that gradient must see."""
    alive = weakref.ref(x)

    def collect() -> None:
        if (leaf := alive()) is not None and graph_pieces(leaf) is not None:
            _collect(leaf)

    for tensor in sources(x) if x.whole_grad is not None else ():
        if tensor.is_leaf and tensor.requires_grad and not tensor._post_accumulate_grad_hooks:
            tensor.register_post_accumulate_grad_hook(lambda _: _after_this_pass(collect))


def _after_this_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def set_grad(call: Call) -> None:
    x, value = call.args[0], call.get(1, "value")
    for tensor in sources(x):
        tensor.grad = make_whole(value) if graph_pieces(x) is None else None
    x.whole_grad = value
    _keep_collecting(x)


def _is_bypassed(x: Wrapper) -> bool:
    """Whether a gradient may reach `x` without passing a node that is made now."""
    return x.is_used and graph_pieces(x) is not None


def _anchor(x: Wrapper) -> Tensor:
    """A tensor that autograd tracks, through which all later uses of `x` flow."""
    if isinstance(x, Gathered) or x.view_base is not None or views_of(x) or x.pieces[0].is_leaf:
        return make_whole(x)
    with DisableTorchFunction(), torch.enable_grad():
        earlier, node = graph_pieces(x), join(x)
        x.pieces = parts(node, x.pieces, x.cut)
    x.earlier, x.is_used = (earlier or [], x.pieces[0].grad_fn), False
    return node


def grad_fn(call: Call) -> Any:
    x = call.args[0]
    node = sources(x)[0].grad_fn
    with DisableTorchFunction():  # A custom function gives its outputs a node of their own.
        return x.grad_fn or (node if node is None or _is_bypassed(x) else _anchor(x).grad_fn)


def register_hook(call: Call) -> Any:
    x, hook = call.args
    if not sources(x)[0].requires_grad:
        return sources(x)[0].register_hook(hook)  # This raises torch's own error.
    if _is_bypassed(x):
        if x.view_base is not None:
            make_whole(x)
        return _LateHook(x, hook)
    with DisableTorchFunction():
        return _anchor(x).register_hook(lambda gradient: for_autograd(hook(gradient)))


class _LateHook:
    """A hook on a tensor that is in use already. It sees the gradient when the pass has ended."""

    def __init__(self, x: Wrapper, hook: Callable[..., Any]) -> None:
        tensors, cut, count = sources(x), x.cut, len(x.pieces)
        size = len(tensors)
        arrived: dict[int, list[Tensor | None]] = defaultdict(lambda: [None] * size)

        def collect(position: int, gradient: Tensor) -> None:
            task = torch._C._current_graph_task_id()
            arrived[task][position] = gradient
            _after_this_pass(partial(finish, task))

        def finish(task: int) -> None:
            gradients: Sequence[Tensor | None] = arrived.pop(task, ())
            found = [from_gradients(gradients[:count], cut), *gradients[count:]]
            if present := [make_whole(g) for g in found if g is not None]:
                total = sum(present[1:], present[0]).clone()
                changed = hook(total)
                if total._version or not (changed is None or changed is total):
                    raise RuntimeError(
                        "npu_dp cannot let a hook change the gradient of a tensor that had been"
                        " used before `register_hook` was called. Register the hook first."
                    )

        self._handles = [t.register_hook(partial(collect, i)) for i, t in enumerate(tensors)]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def __enter__(self) -> "_LateHook":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
