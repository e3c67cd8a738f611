"""`self.log` in replicas: each call is recorded, and made once for the whole batch."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from npu_strategy.parallel._merge import Merger
from npu_strategy.parallel._metrics import original_metric
from npu_strategy.parallel._reduction import Kind
from npu_strategy.parallel._replica import Replica, Survey
from npu_strategy.parallel._scalars import is_scalar
from npu_strategy.parallel._tree import Path

_KINDS: Mapping[str, Kind] = {"sum": "sum", "max": "max", "min": "min"}


@dataclass(frozen=True)
class _Entry:
    module: Any
    name: str
    source: Any
    value: Any
    """A copy of `source`, which the step may go on to change in place."""
    options: dict[str, Any]


class LogJournal:
    def __init__(self, survey: Survey, replicas: Sequence[Replica], merger: Merger) -> None:
        self._entries: list[list[_Entry]] = [[] for _ in replicas]
        for index, module in enumerate(survey.modules):
            if "_current_fx_name" not in vars(module):  # A LightningModule, of either package.
                continue
            for replica, entries, shard in zip(replicas, self._entries, merger.shards, strict=True):
                state = vars(replica.modules[index])
                state["log"] = partial(_record, entries, module, shard.reader)
                if state.get("_fabric") is not None:  # Then `log_dict` does not call `log`.
                    state["log_dict"] = partial(_record_all, state["log"])

    def replay(self, merger: Merger, outputs: Sequence[Any]) -> None:
        losses = [out.get("loss") if isinstance(out, Mapping) else out for out in outputs]
        # Replicas may take different branches, so calls are matched by name, not by position.
        calls: dict[object, dict[int, _Entry]] = defaultdict(dict)
        for rank, entries in enumerate(self._entries):
            repeats: Counter[object] = Counter()
            for entry in entries:
                repeats[id(entry.module), entry.name] += 1
                key = id(entry.module), entry.name, repeats[id(entry.module), entry.name]
                calls[key][rank] = entry
        for by_rank in calls.values():
            is_loss = all(entry.source is losses[rank] for rank, entry in by_rank.items())
            _log(list(by_rank.values()), merger.among(list(by_rank)), is_loss)


def _record(
    entries: list[_Entry],
    module: Any,
    reader: Any,
    name: str,
    value: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    if args:
        positional = list(inspect.signature(module.log).parameters)[2:]
        kwargs.update(zip(positional, args, strict=False))
    copied = value
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not reader.is_same(value):
        copied = (value.squeeze() if value.ndim else value).clone()
    entries.append(_Entry(module, name, value, copied, kwargs))


def _record_all(log: Any, dictionary: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
    for name, value in dictionary.items():
        log(name, value, *args, **kwargs)


def _log(entries: Sequence[_Entry], merger: Merger, is_loss: bool) -> None:
    first = entries[0]
    options = dict(first.options)
    values = [entry.value for entry in entries]
    weights = None
    if options.get("batch_size") is not None:
        weights = [int(entry.options["batch_size"]) for entry in entries]
        path: Path = ("batch_size", first.name)
        is_share = merger.habits.follows_size(path, weights, merger.shards, if_unsure=True)
        if is_share or merger.habits.have_differed(path, weights):
            options["batch_size"] = sum(weights)

    # What is not a scalar is a metric, or something for Lightning to refuse.
    metric = original_metric(first.value)
    value = first.value if metric is None else metric
    if all(map(is_scalar, values)):
        reduce_fx = options.get("reduce_fx", "mean")
        kind = _KINDS.get(str(getattr(reduce_fx, "__name__", reduce_fx)).lower(), "mean")
        with torch.set_grad_enabled(torch.is_grad_enabled() and options.get("enable_graph", False)):
            if is_loss and merger.is_training_step:
                value = merger.loss(values)
            elif not is_loss or (value := merger.as_told(values)) is None:
                path = ("self.log", first.name)
                value = replace(merger, fallback=kind).scalar(values, path, weights)
    first.module.log(first.name, value, **options)
