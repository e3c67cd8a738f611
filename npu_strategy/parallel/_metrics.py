"""Lets the replicas share one torchmetrics object.

They meet at each call. The real metric is called once, with the whole batch's arguments, and each
replica gets its result. That is exact for any metric, also one that cannot be merged from parts.
"""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from npu_strategy.parallel._crossing import move
from npu_strategy.parallel._habits import Shard
from npu_strategy.parallel._merge import Merger
from npu_strategy.parallel._reduction import Kind
from npu_strategy.parallel._replica import HOOKS
from npu_strategy.parallel._tree import map_tensors
from npu_strategy.parallel._workers import Round

_METHODS = ("forward", "update", "compute", "reset", "increment")
_AGGREGATORS: Mapping[str, Kind] = {"SumMetric": "sum", "MaxMetric": "max", "MinMetric": "min"}


class SharedMetrics:
    def __init__(self, meeting: Round, merger: Merger, *, rehearsal: bool) -> None:
        self._meeting = meeting
        self._merger = merger
        self._rehearsal = rehearsal
        self._understudies: dict[int, Any] = {}

    def stand_in(self, rank: int, metric: Any) -> Any:
        """An object of the metric's class that forwards calls to it."""
        proxy = object.__new__(type(metric))
        state = vars(proxy)
        state.update(vars(metric), _stands_for=metric)
        state.update({group: OrderedDict() for group in HOOKS})
        state["_modules"] = {
            name: child if child is None else self.stand_in(rank, child)
            for name, child in metric._modules.items()
        }
        for method in _METHODS:
            if hasattr(metric, method):
                state[method] = partial(self._call, rank, metric, method, weakref.ref(proxy))
        self._show_state(rank, proxy)
        return proxy

    def _show_state(self, rank: int, proxy: Any) -> None:
        """For a step that reads a state, such as `self.matrix.confmat`. It is not moved."""
        for name in getattr(proxy, "_defaults", ()):
            value = vars(proxy)[name] = getattr(proxy._stands_for, name)
            if isinstance(value, torch.Tensor):
                self._merger.shards[rank].reader.mark_from_a_metric(value)

    def _call(
        self,
        rank: int,
        metric: Any,
        method: str,
        proxy: weakref.ref[Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        serve = partial(self._serve, metric, method, torch.is_grad_enabled())
        arguments: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        result = self._meeting.meet(rank, (id(metric), method), arguments, serve)
        self._show_state(rank, proxy())
        return result

    def _serve(
        self, metric: Any, method: str, grad: bool, ranks: Sequence[int], calls: Sequence[Any]
    ) -> list[Any]:
        name = type(metric).__name__
        merger = replace(
            self._merger.among(ranks), always_rows=True, fallback=_AGGREGATORS.get(name)
        )
        target = copy.deepcopy(metric, self._understudies) if self._rehearsal else metric
        with torch.set_grad_enabled(grad):
            arguments = merger.merge(calls, (f"An argument of {name}", (id(metric),)))
            args = [value for key, value in arguments.items() if isinstance(key, int)]
            kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
            result = (target if method == "forward" else getattr(target, method))(*args, **kwargs)
            return [map_tensors(partial(_hand_to, shard), result) for shard in merger.shards]


def _hand_to(shard: Shard, tensor: torch.Tensor) -> torch.Tensor:
    return shard.reader.mark_from_a_metric(tensor if tensor.is_cpu else move(tensor, shard.device))


def original_metric(value: Any) -> Any | None:
    """The metric that `value` stands in for, if it does."""
    return vars(value).get("_stands_for") if isinstance(value, torch.nn.Module) else None
