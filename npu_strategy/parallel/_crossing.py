"""Differentiable transfers between NPUs, whose graphs have no edge from one NPU to another.

For each gradient on such an edge, autograd makes one device wait for another's event. Some chips
do not wait, torch_npu may destroy the event while the wait is still in its task queue, and a model
has hundreds of gradients. So the edges here carry a token on the host. The gradients are handed
over beside the graph, and travel by collectives, which order themselves.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from npu_strategy import _runtime as runtime
from npu_strategy import comm
from npu_strategy.parallel._tree import leaves, map_tensors

Gradients = Sequence[Tensor | None]
Backward = Callable[[list[Gradients]], Gradients]

ONE_AT_A_TIME = threading.RLock()
"""Held while enqueuing work that spans devices, which reentrant checkpointing does from several
threads. A copy that got behind a collective on one stream, and ahead of it on another, would
deadlock both."""


def cross(
    inputs: Sequence[Tensor], rows: Sequence[Sequence[Tensor]], backward: Backward
) -> list[Sequence[Tensor]]:
    """Hang `rows`, each on one device, in the graph under the `inputs` that they were made from.

    `backward` maps the gradients of `rows` to those of `inputs`.
    """
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
        return list(rows)
    link = _Link(inputs, rows, backward)
    token = _Depart.apply(link, *inputs)  # type: ignore[no-untyped-call]
    arrive: Any = _Arrive.apply
    return [arrive(token, link, index, row) for index, row in enumerate(rows)]


class _Link:
    def __init__(
        self, inputs: Sequence[Tensor], rows: Sequence[Sequence[Tensor]], backward: Backward
    ) -> None:
        self._backward = backward
        self._nothing: list[Gradients] = [[None] * len(row) for row in rows]
        # By backward pass: reentrant checkpointing runs one of its own from each device's thread.
        self._arrived: dict[int, list[Gradients]] = defaultdict(self._nothing.copy)
        self._npu = torch.get_device_module("npu")
        devices = {tensor.get_device() for tensor in (*inputs, *(row[0] for row in rows))}
        self._streams = {index: runtime.current_stream(index) for index in devices - {-1}}

    def hand_over(self, index: int, gradients: Gradients) -> None:
        self._arrived[torch._C._current_graph_task_id()][index] = gradients

    def carry_back(self) -> Gradients:
        with ONE_AT_A_TIME, self._on_the_forward_streams():
            return self._backward(self._arrived.pop(torch._C._current_graph_task_id()))

    @contextmanager
    def _on_the_forward_streams(self) -> Iterator[None]:
        with ExitStack() as stack:
            for index, stream in self._streams.items():
                if stream != self._npu.current_stream(index):
                    stack.enter_context(self._npu.stream(stream))
            yield


def _token() -> Tensor:
    return torch.zeros((), dtype=torch.float32, device="cpu")


class _Depart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: _Link, *inputs: Tensor) -> Tensor:
        ctx.link = link
        return _token()

    @staticmethod
    def backward(ctx: Any, *token: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.link.carry_back()


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, token: Tensor, link: _Link, index: int, row: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        # Zeros in place of None would let weight decay and momentum move unused parameters.
        ctx.set_materialize_grads(False)
        ctx.link, ctx.index = link, index
        return tuple([tensor.detach() for tensor in row])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.link.hand_over(ctx.index, gradients)
        return _token(), None, None, None


def move(tensor: Tensor, device: torch.device) -> Tensor:
    source = tensor.device
    if source == device or tensor.is_cpu:
        return tensor.to(device)
    with ONE_AT_A_TIME:
        moved = tensor.detach().to(device)

    def backward(rows: list[Gradients]) -> Gradients:
        return [None if gradient is None else move(gradient, source) for gradient in rows[0]]

    return cross([tensor], [[moved]], backward)[0][0]


def bring(value: Any, device: torch.device) -> Any:
    """`value` with the tensors that are on other NPUs moved to `device`."""
    tensors = (leaf for leaf in leaves(value) if isinstance(leaf, Tensor))
    if all(tensor.is_cpu or tensor.device == device for tensor in tensors):
        return value
    return map_tensors(lambda tensor: tensor if tensor.is_cpu else move(tensor, device), value)


def scatter(
    tensor: Tensor, devices: Sequence[torch.device], sizes: Sequence[int], dim: int = 0
) -> list[Tensor]:
    # The piece that stays is a view, which autograd would not let a step change in place.
    with ONE_AT_A_TIME:
        pieces = [piece.detach() for piece in comm.scatter(tensor, devices, sizes, dim)]
    source, dtype, shapes = tensor.device, tensor.dtype, [piece.shape for piece in pieces]

    def backward(rows: list[Gradients]) -> Gradients:
        gradients = [
            torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient
            for (gradient,), shape, device in zip(rows, shapes, devices, strict=True)
        ]
        return [gather(gradients, source, dim)]

    return [piece for (piece,) in cross([tensor], [[piece] for piece in pieces], backward)]


def gather(tensors: Sequence[Tensor], device: torch.device, dim: int = 0) -> Tensor:
    sources, sizes = [t.device for t in tensors], [t.size(dim) for t in tensors]

    def backward(rows: list[Gradients]) -> Gradients:
        [[gradient]] = rows
        return [None] * len(sizes) if gradient is None else scatter(gradient, sources, sizes, dim)

    with ONE_AT_A_TIME:
        joined = comm.gather(tensors, dim, device)
    return cross(tensors, [[joined]], backward)[0][0]
