"""Finds out how a shard's scalar was reduced, and so how the shards' scalars combine.

A mean and a sum look alike once computed. A loss still has its autograd node, which says which it
is at no cost.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

Kind = Literal["mean", "sum", "max", "min", "same"]


@dataclass(frozen=True)
class Reduction:
    kind: Kind
    """The kind "same" marks a value that is already that of the whole batch."""
    count: Callable[[], Any] = lambda: 1
    """What a mean was divided by. Deferred, since reading it may wait for the device."""
    shape: Sequence[int] = ()
    """The shape that was reduced, if known."""


_KEEPS_VALUE = ("ToCopy", "Clone", "Alias", "View", "Squeeze", "Unsqueeze", "Neg", "NpuDtypeCast")
_POINTWISE = (*_KEEPS_VALUE, "Add", "Sub", "Rsub", "Mul", "Div", "Pow", "Exp", "Log", "Abs", "Sqrt")


def as_number(value: Any) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


def operation_of(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def inputs_of(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def read_node(node: Any) -> Reduction | None:
    operation = operation_of(node)
    if operation in _KEEPS_VALUE:
        inner = read_node(inputs_of(node)[0])
        if operation == "Neg" and inner is not None and inner.kind in ("max", "min"):
            return Reduction("min" if inner.kind == "max" else "max")
        return inner
    if operation in ("Max", "Min") and not _lost_its_rows(inputs_of(node)[0]):
        return Reduction("max" if operation == "Max" else "min")
    if operation in ("Sum", "Mean") and hasattr(node, "_saved_self_sym_sizes"):
        shape = node._saved_self_sym_sizes
        if not shape:
            return read_node(inputs_of(node)[0])
        if len(shape) == 1 and _lost_its_rows(inputs_of(node)[0]):
            return None
        if operation == "Sum":
            return Reduction("sum", shape=shape)
        return Reduction("mean", lambda: math.prod(shape))
    if operation == "Add":
        return _read_label_smoothing(node)
    reduction = getattr(node, "_saved_reduction", None)
    if reduction == 2:
        return Reduction("sum")
    if reduction == 1 and hasattr(type(node), "_saved_total_weight"):
        return Reduction("mean", lambda: node._saved_total_weight)
    if reduction == 1 and hasattr(type(node), "_saved_self"):
        return Reduction("mean", lambda: node._saved_self.numel())
    return None


def _lost_its_rows(node: Any, depth: int = 6) -> bool:
    """Whether a vector holds statistics of the shard, as `stack(losses)` and `x.mean(0)` do."""
    operation = operation_of(node)
    if operation == "Stack":
        return True
    if operation in ("Sum", "Mean"):
        return 0 in (getattr(node, "_saved_dim", None) or (0,))
    if operation in _POINTWISE and operation != "View" and depth:
        children = inputs_of(node)
        return all(_lost_its_rows(child, depth - 1) for child in children)
    return False


def _read_label_smoothing(node: Any) -> Reduction | None:
    """`cross_entropy` with smoothing is a * nll_loss + b * (a sum, reduced as nll_loss is)."""
    terms = inputs_of(node)
    if [(operation_of(term), len(inputs_of(term))) for term in terms] != [("Mul", 1)] * 2:
        return None
    likelihood, smoothing = (inputs_of(term)[0] for term in terms)
    reduction = read_node(likelihood) if operation_of(likelihood).startswith("NllLoss") else None
    if reduction is None:
        return None
    if reduction.kind == "mean":
        if operation_of(smoothing) != "Div":
            return None
        smoothing = inputs_of(smoothing)[0]
    is_masked_sum = operation_of(smoothing) == "Sum" and (
        operation_of(inputs_of(smoothing)[0]) == "MaskedFill"
    )
    return reduction if is_masked_sum else None
