"""Rules for a split tensor's own place in autograd, which in truth belongs to its pieces."""

import weakref
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_strategy.parallel import torch_internals
from npu_strategy.parallel.crossing import Gradients
from npu_strategy.parallel.late_hooks import Junction, junction_behind
from npu_strategy.parallel.regathering import Lockstep
from npu_strategy.parallel.rules.call import Call
from npu_strategy.parallel.split import (
    Earlier,
    Gathered,
    Split,
    Wrapper,
    for_autograd,
    from_gradients,
    graph_pieces,
    is_weight,
    join,
    make_whole,
    meta_of,
    parts,
    recorded,
    still_earlier,
    track_pieces,
    views_of,
)
from npu_strategy.parallel.torch_internals import after_this_pass, hooks_after_accumulation
from npu_strategy.parallel.transfers import attach, gather, memory_order

HOOK_ON_A_WEIGHT = (
    "npu_dp cannot put a gradient hook on a sharded weight. Register the hook before the model is"
    " sharded, which keeps that weight whole, or read `weight.grad` after the backward pass."
)


def sources(x: Wrapper) -> list[Tensor]:
    """List the ordinary tensors whose gradients make up that of `x`, as `combine` adds them."""
    pieces = graph_pieces(x)
    if not isinstance(x, Gathered) or pieces is None:
        return pieces or [make_whole(x)]
    # The whole of a view hangs under that of its base, and not under its own pieces.
    return pieces if x.view_base is None else [*pieces, x.whole]


def combine(x: Wrapper, gradients: Gradients) -> Tensor | None:
    """Return the gradient of `x`, given those of its `sources`."""
    if graph_pieces(x) is None:
        return gradients[0]
    found = [from_gradients(gradients[: len(x.pieces)], x.cut), *gradients[len(x.pieces) :]]
    present = [gradient for gradient in found if gradient is not None]
    return sum(present[1:], present[0]) if present else None


def ask_source(call: Call) -> Any:
    """Read a flag such as `requires_grad` from the first source. All sources agree on it."""
    return call.func(sources(call.args[0])[0])


def metadata(call: Call) -> Any:
    """Let the wrapper itself answer, since it has the whole's shape, strides, dtype and device."""
    with torch_internals.DisableTorchFunction():
        return call.func(*call.args, **call.kwargs)


def retain_grad(call: Call) -> None:
    """Make every source keep its gradient, from which `get_grad` then builds that of `x`."""
    x = call.args[0]
    for tensor in (*sources(x), x.whole if isinstance(x, Gathered) else x.pieces[0]):
        tensor.retain_grad()


def requires_grad_(call: Call, is_setter: bool = False) -> Any:
    """Run `x.requires_grad_(flag)` or `x.requires_grad = flag`, on all the sources."""
    x, wanted = call.args[0], call.bind("input requires_grad").get("requires_grad", True)
    if sources(x)[0].requires_grad != wanted:
        for tensor in sources(x):
            tensor.requires_grad_(wanted)
        x.view_base = None
        if isinstance(x, Gathered) and is_weight(x):
            x.whole = recorded(lambda: attach(x.whole.detach(), x.pieces, x.cut))()
            x.earlier = Earlier(x.pieces, x.whole.grad_fn)
        elif isinstance(x, Gathered) and not wanted:
            x.whole = x.whole.detach()
    return None if is_setter else x


def get_grad(call: Call) -> Tensor | None:
    """Move the sources' gradients to the wrapper, so that a change to `.grad` lasts."""
    x: Wrapper = call.args[0]
    if is_weight(x) and torch_internals.current_pass() != -1:
        raise RuntimeError(
            "npu_dp cannot give a sharded weight's `grad` during the backward pass, because its"
            " pieces arrive at different times. Read it after `backward` has returned."
        )
    if graph_pieces(x) is None or is_returned(x):
        return make_whole(x).grad
    with _between_passes(x):
        _collect(x)
        _keep_collecting(x)
        return x.whole_grad


def _between_passes(x: Wrapper) -> AbstractContextManager[Any]:
    """Wait until no other thread's backward pass is adding to the pieces of a weight's gradient."""
    must_wait = is_weight(x) and torch_internals.current_pass() == -1
    return Lockstep.running if must_wait else nullcontext()


def _collect(x: Wrapper) -> None:
    """Add the sources' gradients to `x.whole_grad`, and take them off the sources."""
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
    """Add later gradients of a leaf to its `.grad` in place, for whoever holds that tensor."""
    alive = weakref.ref(x)

    def collect() -> None:
        if isinstance(leaf := alive(), Wrapper) and graph_pieces(leaf) is not None:
            _collect(leaf)

    def on_gradient(position: int, piece: Tensor) -> None:
        if not _adds_up_in_pieces(alive(), position, piece):
            after_this_pass(collect)

    for position, tensor in enumerate(sources(x)) if x.whole_grad is not None else ():
        if tensor.is_leaf and tensor.requires_grad and not hooks_after_accumulation(tensor):
            tensor.register_post_accumulate_grad_hook(partial(on_gradient, position))


def _adds_up_in_pieces(x: Any, position: int, piece: Tensor) -> bool:
    """Add a new gradient of a weight's piece to the weight's at once, and say whether that is done.

    To wait for the end of the pass would hold all the model's gradients twice.
    """
    if not is_weight(x):
        return False
    held = x.whole_grad
    if held is None or piece.grad is None:  # The piece keeps it until someone reads `.grad`.
        return True
    if type(held) is not Split or not held.cut.is_like(x.cut) or torch.is_grad_enabled():
        return False
    held.pieces[position].add_(piece.grad)
    piece.grad = None
    return True


def set_grad(call: Call) -> None:
    """Run `x.grad = value`, which replaces whatever the sources have gathered so far."""
    x, value = call.args
    if graph_pieces(x) is None or is_returned(x):
        make_whole(x).grad = make_whole(value)
        return
    with _between_passes(x):
        for tensor in sources(x):
            tensor.grad = None
        x.whole_grad = value
        _keep_collecting(x)


def _is_bypassed(x: Wrapper) -> bool:
    """Say whether a gradient may reach `x` without passing a node that is made now."""
    return x.is_used and graph_pieces(x) is not None


def _anchor(x: Wrapper) -> Tensor | None:
    """Return a tensor whose node gets the whole gradient of `x`, or None if it is too late.

    The pieces are hung anew under one joined tensor, so that all later uses pass through its node.
    It is too late once a use has gone to the old pieces. `late_hooks.py` handles that case.
    """
    if (earlier := still_earlier(x)) and earlier.anchor is not None:
        return earlier.anchor
    if _is_bypassed(x):
        return None
    if isinstance(x, Gathered) or x.view_base is not None or views_of(x) or x.pieces[0].is_leaf:
        return make_whole(x)
    with torch_internals.DisableTorchFunction(), torch.enable_grad():
        pieces, anchor = x.pieces, join(x)
        x.pieces = parts(anchor, pieces, x.cut)
    x.earlier = Earlier(pieces, x.pieces[0].grad_fn, anchor)
    return anchor


def grad_fn(call: Call) -> Any:
    """Return a node that gets the whole gradient, or else the node of the first piece."""
    x = call.args[0]
    node = sources(x)[0].grad_fn
    with torch_internals.DisableTorchFunction():
        # A custom function gives its outputs a node of their own.
        if x.grad_fn is not None or node is None:
            return x.grad_fn
        if (anchor := _anchor(x)) is not None:
            return anchor.grad_fn
    Junction.of(sources(x), x.cut).hand_out(node)
    return node


def register_hook(call: Call) -> Any:
    """Register a hook that gets the whole gradient of `x`, and may replace it."""
    x, hook = call.args
    if is_weight(x):
        raise RuntimeError(HOOK_ON_A_WEIGHT)
    if not sources(x)[0].requires_grad:
        return sources(x)[0].register_hook(hook)  # This raises torch's own error.
    if (anchor := _anchor(x)) is not None:
        with torch_internals.DisableTorchFunction():
            return anchor.register_hook(lambda gradient: for_autograd(hook(gradient)))
    # A view gets another node when it is gathered, and a leaf's node lives only while it is used.
    if x.view_base is not None or sources(x)[0].is_leaf:
        make_whole(x)
    return Junction.of(sources(x), x.cut).register_hook(hook)


def is_returned(x: Wrapper) -> bool:
    """Say whether `x.whole` answers for the gradient of `x`, because a step has returned it."""
    return isinstance(x, Gathered) and junction_behind(x.whole) is not None


@recorded
def for_the_caller(x: Wrapper) -> Tensor:
    """Return `x` as a plain tensor, whose hooks and `.grad` also see the uses of its pieces."""
    whole, pieces = make_whole(x), graph_pieces(x)
    if pieces is None or is_returned(x) or not (x.is_used or pieces[0].is_leaf):
        return whole
    if pieces[0].is_leaf or pieces[0].retains_grad:
        _collect(x)
        whole.retain_grad()
        whole.grad = None if x.whole_grad is None else make_whole(x.whole_grad)
        x.whole_grad = None
    # The hooks of an unused leaf are on its whole, and go on running there.
    x.is_used = True
    Junction.of(sources(x), x.cut).serve(whole, pieces)
    return whole


@recorded
def copy_for_the_caller(x: Wrapper) -> Tensor:
    """Do as `for_the_caller`, for a view that nobody else holds, without gathering its base."""
    whole = gather(x.pieces, x.cut, memory_order(meta_of(x)))
    track_pieces(whole, x.pieces, x.cut)
    if whole.requires_grad and x.pieces[0].retains_grad:
        whole.retain_grad()
    if whole.requires_grad and x.is_used:
        Junction.of(x.pieces, x.cut).serve(whole, x.pieces)
    return whole
