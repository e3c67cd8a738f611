"""Sums the gradients of the weights' copies, and sums those of several micro-batches only once.

While gradients are being accumulated, each device adds up its own, and the sum over the devices is
*held back*. These hold at all times, so that whoever looks sees what one device would have:

1. A weight's gradient is its `grad`, as autograd knows it, plus whatever is held back.
2. While anything is held back, `nn.Parameter.grad` is a descriptor that makes the sum first.
   Optimizers, clipping, scalers, `zero_grad` and `Module.to` all go through it.
3. Holding back begins only when `grad` is None, so nobody has a tensor that would fall behind.
4. Nothing is held back from a weight that has a hook, or from a pass that returns its gradients,
   chooses its inputs or makes a graph.
5. After a backward pass outside `accumulating`, nothing is held back.

Any thread may look, so what is held back changes only under the lock of `transferring`.
"""

import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from npu_strategy import _runtime
from npu_strategy.comm import uses_hccl
from npu_strategy.parallel import torch_internals
from npu_strategy.parallel.broadcasts import add_up
from npu_strategy.parallel.crossing import Gradients, Streams, hooks_of
from npu_strategy.parallel.torch_internals import (
    DisableTorchFunction,
    InferenceMode,
    gradient_dtype,
    stock_grad,
)
from npu_strategy.parallel.transfers import transferring
from npu_strategy.parallel.weak import follow

# What was held back is summed in parts of about this many bytes, each of which is then freed.
_PART_BYTES = 32 * 2**20

_holders: set["GradientSums"] = set()
"""Those that hold something back. They outlive their engines, since the gradients do."""
_passes: dict[object, bool] = {}
"""The backward passes that are running, and whether each simply adds to every leaf's `grad`."""


class _Held(NamedTuple):
    """What is held back from one weight."""

    weight: "weakref.ref[Tensor]"
    parts: list[Tensor | None]
    """Each device's sum so far."""


class GradientSums:
    """Adds up the gradients of the copies that one engine has made of weights."""

    def __init__(self, devices: tuple[int, ...]) -> None:
        self._devices = devices
        self.counts: Counter[str] = Counter()
        """How often gradients were summed over the devices, by what carried them."""
        self.arrivals = 0
        """How often gradients have come, whether they were summed or held back."""
        self._blocks: list[None] = []
        self._held: dict[int, _Held] = {}
        self._streams: Streams | None = None
        """The streams on which all that is held back was computed."""

    @property
    def is_accumulating(self) -> bool:
        """Whether another backward pass is expected before the optimizer's step."""
        return bool(self._blocks)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Hold back the sums of the backward passes that run within the context."""
        self._blocks.append(None)
        try:
            yield
        finally:
            self._blocks.pop()

    def add_up(self, weights: Sequence[Tensor], rows: list[Gradients]) -> Gradients:
        """Return each weight's gradient, or None if it is held back. Each device has a row."""
        self.arrivals += 1
        if (self._blocks or self._held) and _passes and all(_passes.copy().values()):
            with transferring():
                columns = map(self._hold_back, weights, zip(*rows, strict=True))
                rows = list(zip(*columns, strict=True))
            if all(gradient is None for row in rows for gradient in row):
                return rows[0]
        return self._sum(rows)

    def count(self) -> None:
        """Note that the gradients of one group of weights were summed."""
        self.counts["HCCL" if uses_hccl(self._devices) else "device copies"] += 1

    def _sum(self, rows: list[Gradients]) -> Gradients:
        self.count()
        return add_up(rows, self._devices)

    def _hold_back(self, weight: Tensor, gradients: Gradients) -> Gradients:
        """Add each device's gradient to its own sum, if that is safe. Return what is left."""
        if all(gradient is None for gradient in gradients) or not self._may_hold(weight, gradients):
            return gradients
        key, held = id(weight), self._held
        if key not in held:
            if not held:
                self._streams = Streams(self._devices)
            _holders.add(self)
            _intercept()
            reference = weakref.ref(weight, lambda _: held.pop(key, None))
            held[key] = _Held(reference, [None] * len(gradients))
        parts = held[key].parts
        for rank, (part, gradient) in enumerate(zip(parts, gradients, strict=True)):
            if gradient is not None:
                # Autograd may have given the same tensor to others, so the first one is copied.
                parts[rank] = gradient.clone() if part is None else part.add_(gradient)
        return [None] * len(gradients)

    def _may_hold(self, weight: Tensor, gradients: Gradients) -> bool:
        """Say whether these gradients can be held back without anybody's noticing."""
        if type(weight) is not nn.Parameter or not (weight.requires_grad and weight.is_leaf):
            return False
        if weight.is_inference() or gradient_dtype(weight) is not weight.dtype:
            return False
        if id(weight) not in self._held and not (
            self._blocks and stock_grad.__get__(weight) is None
        ):
            return False
        if self._held and self._streams and not self._streams.are_current():
            return False
        form = weight.shape, weight.dtype, torch.strided
        if any((g.shape, g.dtype, g.layout) != form for g in gradients if g is not None):
            return False
        node = get_gradient_edge(weight).node
        return not (torch_internals.has_hooks(weight) or any(hooks_of(node)))

    def finish(self) -> None:
        """Make the sums that were held back, and add them to the weights' `grad`."""
        with DisableTorchFunction(), InferenceMode(False), transferring():
            if self._held and self._streams:
                with self._streams.restored():
                    own = _runtime.current_stream(self._devices[0])
                    while self._held:
                        self._finish_a_part()
                if (current := _runtime.current_stream(self._devices[0])) != own:
                    current.wait_stream(own)
            _holders.discard(self)
            if not _holders:
                _stop_intercepting()

    def _finish_a_part(self) -> None:
        """Make some of the sums. If that fails, as for lack of memory, they stay held back."""
        weights: list[Tensor] = []
        columns, size = [], 0
        for key, held in self._held.copy().items():
            if (weight := follow(held.weight)) is None:
                self._held.pop(key, None)
            elif not weights or size + weight.nbytes <= _PART_BYTES:
                weights.append(weight)
                columns.append(held.parts)
                size += weight.nbytes
            else:
                break
        totals = self._sum(list(zip(*columns, strict=True))) if weights else ()
        for weight, total in zip(weights, totals, strict=True):
            if total is not None:  # The first copy may have failed.
                _add_to_grad(weight, total)
            del self._held[id(weight)]


def _add_to_grad(weight: Tensor, gradient: Tensor) -> None:
    """Add to a weight's `grad` as autograd does, which gives it the weight's order in memory."""
    before = stock_grad.__get__(weight)
    if before is None:
        is_alike = gradient.stride() == weight.stride()
        stock_grad.__set__(
            weight, gradient if is_alike else torch.empty_like(weight).copy_(gradient)
        )
    elif before.layout is torch.strided and not before.requires_grad:
        before.add_(gradient)
    else:
        with torch.enable_grad():
            stock_grad.__set__(weight, gradient + before)


@contextmanager
def backward_pass(is_plain: bool) -> Iterator[None]:
    """Note that a backward pass runs within the context. A plain one adds to every leaf's `grad`.

    A node cannot tell which pass is running it, so one that is not plain counts for all.
    """
    key = object()
    try:
        _passes[key] = is_plain
        yield
    finally:
        _passes.pop(key, None)
    if torch_internals.current_pass() == -1:  # Reentrant checkpointing nests passes.
        for holder in _holders.copy():
            if not holder.is_accumulating:
                holder.finish()


def finish_for(*weights: Tensor) -> None:
    """Make the sums that are held back from these weights, with the others of their engine."""
    for holder in _holders.copy():
        if not holder._held or any(id(weight) in holder._held for weight in weights):
            holder.finish()


class _AfterTheSum:
    """Stands in for an attribute of parameters, and lets nobody use it before the sum is made."""

    def __init__(self, name: str, is_gradient: bool) -> None:
        self._name, self._is_gradient = name, is_gradient

    @property
    def _stock(self) -> Any:
        return inspect.getattr_static(Tensor, self._name)

    def __get__(self, weight: Tensor | None, owner: type | None = None) -> Any:
        if weight is not None and self._is_gradient:
            finish_for(weight)
        return self._stock.__get__(weight, owner)

    def __set__(self, weight: Tensor, value: Any) -> None:
        finish_for(weight)
        self._stock.__set__(weight, value)

    def __delete__(self, weight: Tensor) -> None:
        finish_for(weight)
        self._stock.__delete__(weight)


def _intercept() -> None:
    """Replace the parameters' `grad`, and the attributes that may change its dtype or device."""
    for name, is_gradient in _INTERCEPTED.items():
        if hasattr(Tensor, name) and name not in vars(nn.Parameter):
            setattr(nn.Parameter, name, _AfterTheSum(name, is_gradient))


def _stop_intercepting() -> None:
    for name in _INTERCEPTED:
        if isinstance(vars(nn.Parameter).get(name), _AfterTheSum):
            delattr(nn.Parameter, name)


_INTERCEPTED = {
    "grad": True,
    torch_internals.OTHER_NAME_OF_GRAD: True,
    "data": False,
    "grad_dtype": False,
}


def install() -> None:
    """Keep `torch.compile` out of the descriptor, which compiled code may meet."""
    methods: list[Callable[..., Any]] = [_AfterTheSum.__get__, _AfterTheSum.__set__, finish_for]
    for method in methods:
        torch_internals.never_compile(method)
