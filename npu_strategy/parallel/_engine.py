"""Runs one call of a module on several devices, and returns what one device would have."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from npu_strategy.parallel import _checks, _verify
from npu_strategy.parallel._cycles import Cycles
from npu_strategy.parallel._habits import Habits, Shard
from npu_strategy.parallel._merge import OUTPUT, Merger
from npu_strategy.parallel._metrics import SharedMetrics
from npu_strategy.parallel._notices import Notices
from npu_strategy.parallel._replica import Replica, Survey
from npu_strategy.parallel._split import Splitter, count_samples, shard_sizes, to_device
from npu_strategy.parallel._state import STRUCTURE_ADVICE, WriteBack
from npu_strategy.parallel._weights import Weights
from npu_strategy.parallel._workers import Round, Workers, add_note, in_replica

LossReduction = Literal["mean", "sum"] | Callable[[Any], float | Tensor] | None
SplitBatch = Callable[[Any, int], Sequence[tuple[Any, int]]] | None


class Journal(Protocol):
    """Calls that a framework wants made once, on the module, after the replicas have ended."""

    def replay(self, merger: Merger, outputs: Sequence[Any]) -> None: ...


@dataclass(frozen=True)
class Call:
    module: nn.Module
    name: str
    batch: Any
    invoke: Callable[[Any, Any], Any]
    """Makes the call, given the module or a replica, and the batch or a shard."""
    move_from_host: bool = False
    move: Callable[[Any, torch.device], Any] | None = None
    """Moves a shard that came from `split_batch`."""
    has_loss: bool = True
    module_name: str = ""
    """Tells apart the modules that one engine serves."""


class Engine:
    def __init__(
        self,
        devices: Sequence[torch.device],
        *,
        loss_reduction: LossReduction = None,
        split_batch: SplitBatch = None,
        verify: bool = False,
        journal: Callable[[Survey, Sequence[Replica], Merger], Journal] | None = None,
    ) -> None:
        if not (loss_reduction in (None, "mean", "sum") or callable(loss_reduction)):
            raise ValueError(
                f"`loss_reduction={loss_reduction!r}` must be 'mean', 'sum', or a function that"
                " gives a shard's weight."
            )
        self.devices = list(devices)
        self.notices = Notices()
        self.reductions: Counter[str] = Counter()
        """How often gradients were summed, by what carried them."""
        self._loss_reduction = loss_reduction
        self._split_batch = split_batch
        self._must_verify = verify
        self._journal = journal
        self._lock = threading.RLock()
        self._workers: Workers | None = None
        self._weights: dict[str, Weights] = defaultdict(
            partial(Weights, self.devices, self.reductions)
        )
        self._habits: dict[tuple[str, str, bool], Habits] = defaultdict(Habits)
        self._cycles = Cycles()

    def close(self) -> None:
        """End the threads and free the copies. The next call makes them again."""
        if self._workers is not None:
            self._workers.close()
        self._workers = None
        self._weights.clear()
        self._cycles.cut()

    def run(self, call: Call) -> Any:
        if in_replica():
            raise RuntimeError(
                "This module is already running in a replica. Use one level of data parallelism:"
                " remove the inner DataParallel."
            )
        with self._lock:
            self._cycles.cut()
            survey = Survey(call.module, self.devices[0])
            pieces = self._split(call, survey)
            if len(pieces) == 1:
                return call.invoke(call.module, pieces[0][0])
            self._separate_seeds()
            if self._must_verify and torch.is_grad_enabled() and call.has_loss:
                _verify.compare(call, survey, self._rehearse, self)
                self._must_verify = False
            tensors = self._weights[call.module_name].broadcast(
                survey.parameters, survey.buffers, len(pieces)
            )
            return self._run_replicas(call, survey, pieces, tensors, rehearsal=False)

    def _rehearse(self, call: Call, survey: Survey, whole: bool) -> tuple[Any, list[Tensor]]:
        """Run `call` and leave no trace. Returns its output, and the leaves that it depends on."""
        pieces = self._split(call, survey)
        if whole:
            pieces = [(self._move(call, call.batch, self.devices[0]), sum(n for _, n in pieces))]
        leaves = [p.detach().requires_grad_(p.requires_grad) for p in survey.parameters]
        buffers = [buffer.clone() for buffer in survey.buffers]
        stand_ins = list(zip(survey.parameters + survey.buffers, leaves + buffers, strict=True))
        tensors = [
            {id(original): found[id(stand_in)] for original, stand_in in stand_ins}
            for found in self._weights[call.module_name].broadcast(leaves, buffers, len(pieces))
        ]
        return self._run_replicas(call, survey, pieces, tensors, rehearsal=True), leaves

    def _split(self, call: Call, survey: Survey) -> list[tuple[Any, int]]:
        """Each shard, on its device, with its number of samples."""
        if len(self.devices) > 1 and self._split_batch is not None:
            pieces = _checked(self._split_batch(call.batch, len(self.devices)), len(self.devices))
            placed = zip(pieces, self.devices, strict=False)
            return [(self._move(call, shard, device), size) for (shard, size), device in placed]
        samples = count_samples(call.batch) if len(self.devices) > 1 else 1
        if samples is None:
            self.notices.warn(
                f"The batch of `{call.name}` holds no tensor or list to split, so it runs on"
                f" {self.devices[0]} alone. Pass `split_batch=` to say how to split it."
            )
        # BatchNorm has no statistics for a single sample.
        sizes = shard_sizes(samples or 1, len(self.devices), 2 if survey.has_batch_norm else 1)
        if len(sizes) == 1:
            whole = call.batch
            if call.move_from_host:
                whole = to_device(whole, self.devices[0], move_from_host=True)
            return [(whole, sizes[0])]
        if survey.has_batch_norm:
            self.notices.inform(
                "BatchNorm normalises each shard by itself, and keeps the first device's running"
                " statistics. For the whole batch's, use `npu_ddp` with `sync_batchnorm=True`."
            )
        splitter = Splitter(
            sizes,
            self.devices,
            self._habits_of(call),
            move_from_host=call.move_from_host,
            notify=self.notices.inform,
        )
        return list(zip(splitter.split(call.batch), sizes, strict=True))

    def _habits_of(self, call: Call) -> Habits:
        return self._habits[call.module_name, call.name, torch.is_grad_enabled()]

    def _move(self, call: Call, shard: Any, device: torch.device) -> Any:
        if call.move is not None:
            return call.move(shard, device)
        return to_device(shard, device, move_from_host=call.move_from_host)

    def _separate_seeds(self) -> None:
        """`manual_seed` seeds all devices alike, which would give every shard the same noise."""
        generators = torch.get_device_module("npu").default_generators
        taken = set()
        for rank, device in enumerate(self.devices):
            generator = generators[device.index]
            if (seed := generator.initial_seed()) in taken:
                generator.manual_seed((seed + rank * 0x9E3779B97F4A7C15) % 2**63)
            taken.add(seed)

    def _run_replicas(
        self,
        call: Call,
        survey: Survey,
        pieces: Sequence[tuple[Any, int]],
        tensors: Sequence[Mapping[int, Tensor]],
        *,
        rehearsal: bool,
    ) -> Any:
        habits = Habits() if rehearsal else self._habits_of(call)
        # Watching costs time on every operator, so it goes on only where it has proved necessary.
        watch = not habits.calls or habits.needs_watching
        # These checks are made on the 1st, 2nd, 4th, 8th... call, so they cost nothing in the end.
        check = not rehearsal and habits.calls & (habits.calls + 1) == 0
        merger = self._merger(call, pieces, tensors, habits)
        meeting = Round([shard.device for shard in merger.shards])
        metrics = SharedMetrics(meeting, merger, rehearsal=rehearsal)
        replicas = [
            Replica(survey, shard.device, tensors[rank], partial(metrics.stand_in, rank))
            for rank, shard in enumerate(merger.shards)
        ]
        journal = self._journal(survey, replicas, merger) if self._journal else None
        if rehearsal:
            _verify.turn_dropout_off(replicas)
        for replica in replicas:
            replica.seal()
        trainable = [parameter.requires_grad for parameter in survey.parameters]
        versions = list(map(_checks.version_of, survey.parameters)) if check else []
        if check and self._split_batch is None:
            _checks.watch_time_first_layers(replicas[0], pieces[0][1], self.notices)

        def work(rank: int) -> Any:
            with merger.shards[rank].reader if watch else nullcontext():
                return call.invoke(replicas[rank].modules[0], pieces[rank][0])

        def stop() -> None:
            for replica in replicas:
                replica.stop()

        self._workers = self._workers or Workers(self.devices)
        try:
            jobs = [partial(work, rank) for rank in range(len(pieces))]
            outputs = meeting.run(self._workers, jobs, stop)
        except RuntimeError as error:
            if "requires_grad flags of leaf" in str(error):
                add_note(error, STRUCTURE_ADVICE)
            raise
        if trainable != [parameter.requires_grad for parameter in survey.parameters]:
            raise RuntimeError(STRUCTURE_ADVICE)
        if check:
            _checks.stop_watching(replicas[0])
            _checks.check_for_pairs_of_samples(outputs[0], pieces[0][1], self.notices)
            _checks.check_weights_agree(survey, replicas, versions, self.notices)
        habits.calls += 1
        output = merger.merge(outputs, OUTPUT)
        if not rehearsal:
            WriteBack(survey, replicas, merger).apply()
            if journal is not None:
                journal.replay(merger, outputs)
        self._cycles.add(replicas, tensors[0].values())
        return output

    def _merger(
        self,
        call: Call,
        pieces: Sequence[tuple[Any, int]],
        tensors: Sequence[Mapping[int, Tensor]],
        habits: Habits,
    ) -> Merger:
        told = self._loss_reduction if call.has_loss else None
        shards = [
            Shard(shard, size, device, weights, _weigh(told, shard) if callable(told) else None)
            for (shard, size), device, weights in zip(pieces, self.devices, tensors, strict=False)
        ]
        return Merger(
            shards,
            self.devices[0],
            habits,
            self.notices,
            loss_reduction="mean" if callable(told) else told,
            is_training_step=call.name == "training_step",
        )


def _weigh(function: Callable[[Any], float | Tensor], shard: Any) -> float:
    weight = float(function(shard))
    if not 0 <= weight < math.inf:
        raise ValueError(
            f"`loss_reduction` gave a shard the weight {weight}. It must be 0 or more."
        )
    return weight


def _checked(pieces: Sequence[tuple[Any, int]], devices: int) -> list[tuple[Any, int]]:
    """What `split_batch` returned, without the empty shards."""
    pieces = list(pieces)
    are_pairs = all(
        isinstance(piece, tuple | list) and len(piece) == 2 and type(piece[1]) is int
        for piece in pieces
    )
    filled = [(shard, size) for shard, size in pieces if size > 0] if are_pairs else []
    if not 1 <= len(filled) <= devices:
        raise ValueError(
            f"`split_batch` must return from 1 to {devices} pairs of a shard and its number of"
            " samples."
        )
    return filled


def forward_call(
    module: nn.Module, method: str, args: Sequence[Any], kwargs: Mapping[str, Any], **options: Any
) -> Call:
    """A call all of whose arguments are the batch, which is `(args, kwargs)`."""

    def invoke(target: Any, shard: Any) -> Any:
        return getattr(target, method)(*shard[0], **shard[1])

    return Call(module, method, (_Arguments(args), dict(kwargs)), invoke, **options)


class _Arguments(tuple[Any, ...]):
    """Positional arguments, which a plain tuple would let pass for a list of samples."""
