"""Autograd edges between NPUs that do not go directly from one NPU to another.

For each gradient on a direct edge, autograd makes one device wait for another's event. Some chips
do not wait, torch_npu may destroy the event while the wait is still in its task queue, and a model
has hundreds of gradients. So the edges here carry a token on the host. The gradients are handed
over beside the graph, and travel by collectives, which order themselves.

    inputs -> _Depart -> token on the host -> one _Arrive for each device -> outputs

The wait is in `InputBuffer::add`, and this file can go once every supported chip honours it:
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/csrc/autograd/input_buffer.cpp
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from npu_strategy import _runtime
from npu_strategy.parallel import saved_copies, torch_internals

Gradients = Sequence[Tensor | None]
Backward = Callable[[list[Gradients]], Gradients]


class Streams:
    """The current stream of each device, for work that autograd's threads will do later."""

    def __init__(self, devices: Sequence[int]) -> None:
        self._streams = {index: _runtime.current_stream(index) for index in devices}

    def are_current(self) -> bool:
        """Say whether this thread is on those streams."""
        return all(own == _runtime.current_stream(index) for index, own in self._streams.items())

    def restored(self) -> ExitStack:
        """Make those streams current, until the returned context is left."""
        stack = ExitStack()
        for index, stream in self._streams.items():
            if stream != _runtime.current_stream(index):
                stack.enter_context(torch.get_device_module("npu").stream(stream))
        return stack


def cross(
    inputs: Sequence[Tensor],
    rows: Sequence[Sequence[Tensor]],
    devices: Sequence[int],
    backward: Backward,
) -> list[Sequence[Tensor]]:
    """Hang `rows` of new tensors, each row on one device, in the graph under `inputs`.

    `backward` maps the gradients of `rows` to those of `inputs`.
    """
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
        return list(rows)
    link = _Link(rows, Streams(devices), backward)
    apply = torch_internals.unpatched_apply
    with torch_internals.DisableTorchDispatch():  # The tokens are no business of a dispatch mode's.
        token = apply(_Depart, link, *inputs)
    return [apply(_Arrive, token, link, index, row) for index, row in enumerate(rows)]


_links: weakref.WeakSet["_Link"] = weakref.WeakSet()
"""Every crossing whose graph is alive."""


def is_in_a_graph() -> bool:
    """Say whether any graph that is still alive has an edge between devices."""
    return bool(_links)


def hooks_of(node: Any) -> list[dict[int, Any]]:
    """Return the dicts that hold a node's pre-hooks and hooks, those registered later included."""
    handles = node.register_prehook(_ignore), node.register_hook(_ignore)
    tables = [handle.hooks_dict_ref() for handle in handles]
    for handle in handles:
        handle.remove()
    return tables


def _ignore(*gradients: Any) -> None:
    pass


class _Link:
    """Carries the gradients of one `cross` from its `_Arrive` nodes to its `_Depart` node."""

    def __init__(
        self, rows: Sequence[Sequence[Tensor]], streams: Streams, backward: Backward
    ) -> None:
        self._nothing: list[Gradients] = [[None] * len(row) for row in rows]
        self._streams, self._backward = streams, backward
        # By backward pass, since reentrant checkpointing runs one pass inside another.
        self._arrived: dict[int, list[Gradients]] = {}
        _links.add(self)

    def hand_over(self, index: int, gradients: Gradients) -> None:
        """Keep one row's gradients until every row that this pass reaches has come."""
        first = next((gradient for gradient in gradients if gradient is not None), None)
        if first is not None and torch_internals.is_batched(first):
            raise RuntimeError(
                "npu_dp cannot run a batched backward pass, as `is_grads_batched=True`,"
                " `vectorize=True` and `vmap` over `autograd.grad` do. Turn that off, or use"
                " `torch.func.jacrev`."
            )
        task = torch_internals.current_pass()
        self._arrived.setdefault(task, self._nothing.copy())[index] = gradients

    def carry_back(self) -> Gradients:
        """Turn the gradients that were handed over into those of the inputs."""
        with self._streams.restored():
            saved_copies.refresh()  # A hook that has just run may have written through `.data`.
            return self._backward(self._arrived.pop(torch_internals.current_pass()))


def _token() -> Tensor:
    return torch.zeros((), dtype=torch.float32, device="cpu")


class _Depart(torch.autograd.Function):
    """The node next to the inputs. It runs once every row that the pass reaches has arrived."""

    @staticmethod
    def forward(ctx: Any, link: _Link, *inputs: Tensor) -> Tensor:
        ctx.link = link
        return _token()

    @staticmethod
    def backward(ctx: Any, *token: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.link.carry_back()


class _Arrive(torch.autograd.Function):
    """The node of one row. It leaves the row's gradients with the link, and sends on a token."""

    @staticmethod
    def forward(
        ctx: Any, token: Tensor, link: _Link, index: int, row: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        # Zeros in place of None would let weight decay and momentum move unused parameters.
        ctx.set_materialize_grads(False)
        ctx.link, ctx.index = link, index
        return tuple(row)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.link.hand_over(ctx.index, gradients)
        return _token(), None, None, None


def _register_observer(node: Any, hook: Callable[..., Any]) -> Any:
    """Stand in for `register_hook` on an `_Arrive` node, and refuse a hook that returns gradients.

    The node sends on only a token, so whatever such a hook returned would be lost.
    """

    def observe(sent: Gradients, received: Gradients) -> None:
        if hook(sent, received) is not None:
            raise RuntimeError(
                "npu_dp cannot let `grad_fn.register_hook` change gradients here, because the node"
                " is a transfer between devices. Call `register_hook` on the operator's inputs."
            )

    return torch_internals.FunctionBase.register_hook(node, observe)


torch_internals.node_class_of(_Arrive).register_hook = _register_observer
