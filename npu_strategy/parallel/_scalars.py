"""Combines the shards' scalars into the one that a single device would have computed."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from npu_strategy.parallel._crossing import move
from npu_strategy.parallel._habits import Shard
from npu_strategy.parallel._reduction import Kind, Reduction, as_number
from npu_strategy.parallel._tree import all_equal


def is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim == 0
    return isinstance(value, int | float) or (
        type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
    )


def is_integral(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return hasattr(value, "__index__")


def combine_known(
    reductions: Sequence[Reduction | None],
    values: Sequence[Any],
    shards: Sequence[Shard],
    root: torch.device,
) -> Any | None:
    """Combine `values` as they were reduced. None if that is not known."""
    # A shard with nothing to learn from often returns a made-up zero.
    if None in reductions and any(reductions):
        pairs = [(r, v) for r, v in zip(reductions, values, strict=True) if r or as_number(v) != 0]
        reductions, values = [r for r, _ in pairs], [v for _, v in pairs]
    known = [reduction for reduction in reductions if reduction is not None]
    if len(known) < len(values) or len({reduction.kind for reduction in known}) != 1:
        return None
    if known[0].kind == "sum" and _ignores_the_batch(known, values, shards):
        return combine("same", values, root)
    return combine_by(known, values, root)


def combine_by(reductions: Sequence[Reduction], values: Sequence[Any], root: torch.device) -> Any:
    kind = reductions[0].kind
    counts = [as_number(each.count()) for each in reductions] if kind == "mean" else None
    return combine(kind, values, root, counts)


def _ignores_the_batch(
    sums: Sequence[Reduction], values: Sequence[Any], shards: Sequence[Shard]
) -> bool:
    """Whether every replica took the same sum, over weights for instance."""
    shape = sums[0].shape
    if not shape or len(values) == 1 or any(other.shape != shape for other in sums):
        return False
    if all(shape[0] == shard.size for shard in shards) or not all_equal(values):
        return False
    # Counts over a masked selection, which is a vector, are often equal by chance.
    return len(shape) > 1 or not as_number(values[0]).is_integer()


def combine(
    kind: Kind, values: Sequence[Any], root: torch.device, weights: Sequence[float] | None = None
) -> Any:
    """Reduce numbers, or tensors of one shape, differentiably. `weights` are for a mean."""
    if kind == "same":
        values = values[:1]
    if kind == "mean":
        if weights is None or not any(weights):
            weights = [1] * len(values)
        # The mean of no targets is NaN, and so might its gradient be: leave that shard out.
        values = [value for value, weight in zip(values, weights, strict=True) if weight]
        weights = [weight for weight in weights if weight]
    if any(isinstance(value, torch.Tensor) and not value.is_cpu for value in values):
        values = [move(v, root) if isinstance(v, torch.Tensor) else v for v in values]
    if kind == "mean" and weights is not None:
        total = math.fsum(weights)
        values = [value * (weight / total) for value, weight in zip(values, weights, strict=True)]
    return reduce(_pairwise(kind, values), values)


def _pairwise(kind: Kind, values: Sequence[Any]) -> Callable[[Any, Any], Any]:
    are_tensors = all(isinstance(value, torch.Tensor) for value in values)
    if kind == "max":
        return torch.maximum if are_tensors else max
    if kind == "min":
        return torch.minimum if are_tensors else min
    return lambda left, right: left + right
