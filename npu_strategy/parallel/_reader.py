"""Watches a replica's operators, to learn how the scalars without an autograd node were made."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from npu_strategy.parallel._reduction import Kind, Reduction, as_number, read_node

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
_ARITHMETIC = frozenset(
    "__rdiv__ __rpow__ __rsub__ abs add clamp clamp_max clamp_min div exp exp2"  # noqa: SIM905
    " log log10 log2 mul neg pow reciprocal rsqrt sqrt square sub true_divide".split()
)
_ELEMENTWISE = _ARITHMETIC | _PASSES_ON | {"__get__", "flatten"}
_IN_PLACE = frozenset({"add_", "sub_", "mul_", "div_"})
_COUNTS_SAMPLES = frozenset({"bincount", "histc", "unique"})
_DEEPEST_FORMULA = 32
_FROM_A_METRIC = Reduction("same")


@dataclass(frozen=True)
class Formula:
    """Arithmetic on a shard's scalars, which can be done again on the whole batch's."""

    method: str
    operands: Sequence[tuple[Any, "Reduction | Formula | None"]]
    options: Mapping[str, Any]
    depth: int

    @property
    def reductions(self) -> list[Reduction]:
        return [reduction for _, origin in self.operands for reduction in reductions_in(origin)]


Origin = Reduction | Formula | None


def reductions_in(origin: Origin) -> list[Reduction]:
    if isinstance(origin, Formula):
        return origin.reductions
    return [] if origin is None else [origin]


class Reader(TorchFunctionMode):
    """Reads the scalars of one shard. While entered, it also watches them being made."""

    def __init__(self, samples: int, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._samples = samples
        # Each entry holds its object, so that the id is not reused.
        self._seen: dict[int, tuple[object, Origin]] = {}
        self._without_rows: dict[int, Tensor] = {}
        self._weights = set(map(id, weights))
        self._like_weights: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def read(self, value: Any) -> Reduction | None:
        watched = self.watched(value)
        node = getattr(value, "grad_fn", None)
        if node is not None and not self.is_same(value):
            return read_node(node)
        return watched if isinstance(watched, Reduction) else None

    def watched(self, value: Any) -> Origin:
        return self._seen.get(id(value), (None, None))[1]

    def find(self, number: float, tolerance: float) -> dict[Kind, Reduction]:
        """How a number may have been reduced, by its value: arithmetic in Python is not watched."""
        found: dict[Kind, Reduction] = {}
        for scalar, origin in self._seen.values():
            if not isinstance(origin, Reduction) or origin.kind == "same":
                continue
            value = as_number(scalar)
            if abs(value - number) <= tolerance:
                found[origin.kind] = origin
            if origin.kind == "mean" and abs(value * self._samples - number) <= tolerance:
                found["sum"] = Reduction("sum")
            if origin.kind == "sum" and tolerance and self._covers_the_shard(origin):
                for count in {self._samples, torch.Size(origin.shape).numel()} - {0}:
                    if abs(value / count - number) <= tolerance:
                        found.setdefault("mean", Reduction("mean", count.__int__))
        return found

    def mark_from_a_metric(self, tensor: Tensor) -> Tensor:
        self._seen[id(tensor)] = tensor, _FROM_A_METRIC
        if tensor.ndim:
            self._without_rows[id(tensor)] = tensor
        return tensor

    def is_weight(self, value: Any) -> bool:
        """Whether `value` is a parameter or a buffer, or was made from them element by element."""
        return id(value) in self._weights or id(value) in self._like_weights

    def can_be_read_unwatched(self, value: Any) -> bool:
        if self.is_same(value):
            return self.watched(value) is _FROM_A_METRIC
        return getattr(value, "grad_fn", None) is not None and self.read(value) is not None

    def is_same(self, value: Any) -> bool:
        watched = self.watched(value)
        return isinstance(watched, Reduction) and watched.kind == "same"

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        # First, since the operator may overwrite an operand.
        is_arithmetic = name in _ARITHMETIC or name in _IN_PLACE
        formula = self._formula(name, args, kwargs) if is_arithmetic and self._seen else None
        result = func(*args, **kwargs)
        rank = result.ndim if isinstance(result, Tensor) else None
        if args and (rank == 0 or type(result) is float):
            origin = formula or self._explain(name, args, kwargs)
            if origin is None:
                self._seen.pop(id(result), None)  # It may have been changed in place.
            else:
                self._seen[id(result)] = result, origin
        elif args and rank and self._drops_rows(name, args, kwargs, rank):
            self._without_rows[id(result)] = result
        is_elementwise = rank and name in _ELEMENTWISE
        if (
            is_elementwise
            and args
            and all(self.is_weight(a) for a in args if isinstance(a, Tensor))
        ):
            self._like_weights[id(result)] = result
        return result

    def _formula(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Formula | None:
        origins = list(map(self.watched, args))
        known = [origin for origin in origins if origin is not None]
        if not known or not isinstance(args[0], Tensor):
            return None
        if any(getattr(arg, "ndim", 0) for arg in args):
            return None
        if any(isinstance(option, Tensor) for option in kwargs.values()):
            return None
        depth = 1 + max(getattr(origin, "depth", 0) for origin in known)
        # The terms of a loop over samples are other samples in another shard.
        reductions = [reduction for origin in known for reduction in reductions_in(origin)]
        is_whole = len(known) == 1 or all(map(self._covers_the_shard, reductions))
        if depth + len(reductions) > _DEEPEST_FORMULA or not is_whole:
            return None
        values = [arg.clone() if isinstance(arg, Tensor) else arg for arg in args]
        method = name[:-1] if name in _IN_PLACE else name
        return Formula(method, list(zip(values, origins, strict=True)), kwargs, depth)

    def _covers_the_shard(self, reduction: Reduction) -> bool:
        shape = reduction.shape
        return reduction.kind == "same" or (bool(shape) and shape[0] % self._samples == 0)

    def _drops_rows(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], rank: int
    ) -> bool:
        """Whether a result holds statistics of the shard, as a confusion matrix does."""
        source = args[0]
        if name in _COUNTS_SAMPLES or (name == "stack" and rank == 1):
            return True
        if name in _KINDS and isinstance(source, Tensor):
            dim = kwargs.get("dim", args[1] if len(args) > 1 else None)
            dims = dim if isinstance(dim, tuple | list) else [dim]
            is_over_rows = any(type(d) is int and d in (0, -source.ndim) for d in dims)
            if is_over_rows and (rank == 1 or source.shape[0] % self._samples == 0):
                return True
        if not self._without_rows:
            return False
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        others = [tensor for tensor in tensors if id(tensor) not in self._without_rows]
        return len(others) < len(tensors) and all(tensor.ndim <= 1 for tensor in others)

    def _explain(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Origin:
        source = args[0]
        if name in _KINDS and self.is_weight(source):
            return Reduction("same")
        if not isinstance(source, Tensor) or id(source) in self._without_rows:
            return None
        shape = source.shape
        if name in _PASSES_ON or (name in _KINDS and not shape and len(args) == 1):
            return self.watched(source)
        if name in _KINDS and shape:
            return Reduction(_KINDS[name], shape.numel, shape)
        if "reduction" in kwargs and kwargs.get("size_average") is kwargs.get("reduce") is None:
            return _explain_loss(name, args, kwargs)
        return None


def _explain_loss(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Reduction | None:
    shape = args[0].shape
    if kwargs["reduction"] == "sum":
        return Reduction("sum", shape=shape)
    if kwargs["reduction"] == "batchmean" and shape:
        return Reduction("mean", lambda: shape[0], shape)
    if kwargs["reduction"] != "mean":
        return None
    if name == "ctc_loss":
        return Reduction("mean", lambda: shape[1] if len(shape) == 3 else 1, shape[1:])
    if name not in ("cross_entropy", "nll_loss") or args[1].is_floating_point():
        return Reduction("mean", shape.numel, shape)
    target, weight, ignored = args[1], kwargs.get("weight"), kwargs.get("ignore_index", -100)

    def count_targets() -> Tensor:
        kept = target != ignored
        total: Tensor = kept.sum() if weight is None else weight[target[kept]].sum()
        return total

    return Reduction("mean", count_targets, shape)
