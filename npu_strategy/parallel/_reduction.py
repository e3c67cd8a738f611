"""Finds out how a shard's scalar was reduced, and so how the shards' scalars combine.

A mean and a sum look alike once computed. A loss still has its autograd node, which says which it
is at no cost. A scalar without one (in validation, or after `.item()`) is known only if its making
was watched.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode

Kind = Literal["mean", "sum", "max", "min", "same"]


@dataclass(frozen=True)
class Reduction:
    kind: Kind
    """The kind "same" marks a value that is already that of the whole batch."""
    count: Callable[[], Any] = lambda: 1
    """What a mean was divided by. Deferred, since reading it may wait for the device."""
    shape: Sequence[int] = ()
    """The shape that a sum was taken over, if known."""


_KEEPS_VALUE = ("ToCopy", "Clone", "Alias", "View", "Squeeze", "Unsqueeze", "Neg", "NpuDtypeCast")
_POINTWISE = (*_KEEPS_VALUE, "Add", "Sub", "Rsub", "Mul", "Div", "Pow", "Exp", "Log", "Abs", "Sqrt")


def as_number(value: Any) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


def _operation(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def _inputs(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def _read_node(node: Any) -> Reduction | None:
    operation = _operation(node)
    if operation in _KEEPS_VALUE:
        return _read_node(_inputs(node)[0])
    if operation in ("Max", "Min"):
        return Reduction("max" if operation == "Max" else "min")
    if operation in ("Sum", "Mean") and hasattr(node, "_saved_self_sym_sizes"):
        shape = node._saved_self_sym_sizes
        if not shape:
            return _read_node(_inputs(node)[0])
        if len(shape) == 1 and _lost_its_rows(_inputs(node)[0]):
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
    operation = _operation(node)
    if operation == "Stack":
        return True
    if operation in ("Sum", "Mean"):
        return 0 in (getattr(node, "_saved_dim", None) or (0,))
    if operation in _POINTWISE and operation != "View" and depth:
        children = _inputs(node)
        return all(_lost_its_rows(child, depth - 1) for child in children)
    return False


def _read_label_smoothing(node: Any) -> Reduction | None:
    """`cross_entropy` with smoothing is a * nll_loss + b * (a sum, reduced as nll_loss is)."""
    terms = _inputs(node)
    if [(_operation(term), len(_inputs(term))) for term in terms] != [("Mul", 1)] * 2:
        return None
    likelihood, smoothing = (_inputs(term)[0] for term in terms)
    reduction = _read_node(likelihood) if _operation(likelihood).startswith("NllLoss") else None
    if reduction is None:
        return None
    if reduction.kind == "mean":
        if _operation(smoothing) != "Div":
            return None
        smoothing = _inputs(smoothing)[0]
    is_masked_sum = _operation(smoothing) == "Sum" and (
        _operation(_inputs(smoothing)[0]) == "MaskedFill"
    )
    return reduction if is_masked_sum else None


_KINDS: Mapping[str, Kind] = {
    "mean": "mean",
    "sum": "sum",
    "nansum": "sum",
    "count_nonzero": "sum",
    "max": "max",
    "amax": "max",
    "min": "min",
    "amin": "min",
}
_PASSES_ON = frozenset(
    "__float__ bfloat16 clone contiguous cpu detach double float half item long"  # noqa: SIM905
    " reshape squeeze to type type_as view".split()
)


class Reader(TorchFunctionMode):
    """Reads the scalars of one shard. While entered, it also watches them being made."""

    def __init__(self) -> None:
        super().__init__()
        # Each entry holds its object, so that the id is not reused.
        self._seen: dict[int, tuple[object, Reduction]] = {}
        self._without_rows: dict[int, torch.Tensor] = {}

    def read(self, value: Any) -> Reduction | None:
        watched = self._watched(value)
        if watched is not None and watched.kind == "same":
            return watched
        node = getattr(value, "grad_fn", None)
        return watched if node is None else _read_node(node)

    def find(self, number: float, tolerance: float, samples: int) -> dict[Kind, Reduction]:
        """How a number may have been reduced, by its value: arithmetic in Python is not watched."""
        found: dict[Kind, Reduction] = {}
        for scalar, reduction in self._seen.values():
            if reduction.kind in ("sum", "mean"):
                value = as_number(scalar)
                if abs(value - number) <= tolerance:
                    found[reduction.kind] = reduction
                if reduction.kind == "mean" and abs(value * samples - number) <= tolerance:
                    found["sum"] = Reduction("sum")
        return found

    def mark_same(self, tensor: torch.Tensor) -> torch.Tensor:
        self._seen[id(tensor)] = tensor, Reduction("same")
        return tensor

    def is_same(self, value: Any) -> bool:
        watched = self._watched(value)
        return watched is not None and watched.kind == "same"

    def _watched(self, value: Any) -> Reduction | None:
        return self._seen.get(id(value), (None, None))[1]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        rank = result.ndim if isinstance(result, torch.Tensor) else None
        if args and (rank == 0 or type(result) is float):
            reduction = self._explain(getattr(func, "__name__", ""), args, kwargs or {})
            if reduction is None:
                self._seen.pop(id(result), None)  # It may have been changed in place.
            else:
                self._seen[id(result)] = result, reduction
        elif args and rank == 1 and self._drops_rows(getattr(func, "__name__", ""), args, kwargs):
            self._without_rows[id(result)] = result
        return result

    def _drops_rows(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> bool:
        if name in _KINDS:
            dim = (kwargs or {}).get("dim", args[1] if len(args) > 1 else None)
            return any(type(d) is int and d == 0 for d in (dim if type(dim) is tuple else [dim]))
        is_pointwise = all(arg.ndim <= 1 for arg in args if isinstance(arg, torch.Tensor))
        return name == "stack" or (is_pointwise and any(id(a) in self._without_rows for a in args))

    def _explain(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Reduction | None:
        source = args[0]
        if not isinstance(source, torch.Tensor) or id(source) in self._without_rows:
            return None
        shape = source.shape
        if name in _PASSES_ON or (name in _KINDS and not shape and len(args) == 1):
            return self._watched(source)
        if name in _KINDS and shape:
            return Reduction(_KINDS[name], shape.numel, shape)
        if "reduction" in kwargs and kwargs.get("size_average") is kwargs.get("reduce") is None:
            return _explain_loss(name, args, kwargs)
        if name in ("div", "true_divide", "__truediv__") and len(args) == 2:
            kinds = [reduction and reduction.kind for reduction in map(self._watched, args)]
            denominator = args[1]
            return Reduction("mean", lambda: denominator) if kinds == ["sum", "sum"] else None
        return None


def _explain_loss(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Reduction | None:
    if kwargs["reduction"] == "sum":
        return Reduction("sum")
    if kwargs["reduction"] != "mean":
        return None
    if name not in ("cross_entropy", "nll_loss") or args[1].is_floating_point():
        return Reduction("mean", args[0].shape.numel)
    target, weight, ignored = args[1], kwargs.get("weight"), kwargs.get("ignore_index", -100)

    def count_targets() -> torch.Tensor:
        kept = target != ignored
        total: torch.Tensor = kept.sum() if weight is None else weight[target[kept]].sum()
        return total

    return Reduction("mean", count_targets)
