"""Rounds of non-blocking copies around collectives and events, on randomly chosen streams.

No operator runs, because one drains its streams and so would hide a missing wait.
"""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_strategy import _runtime, comm
from npu_strategy.events import Event

_PIECE = 64

# From tensors on some of the devices, to tensors and what each should hold.
_Results = list[tuple[Tensor, Tensor]]


def wrong_rounds(devices: Sequence[int], rounds: int = 1000, seed: int = 0) -> Iterator[str]:
    """Describes each round that gives a wrong value. It needs two devices."""
    trial = _Trial(devices, seed)
    for number in range(rounds):
        if fault := trial.run():
            yield f"round {number} of seed {seed}: {fault}"


class _Trial:
    def __init__(self, devices: Sequence[int], seed: int) -> None:
        _runtime.start()
        self.npu: Any = _runtime.npu()
        self.chance, self.devices = random.Random(seed), list(devices)
        self.streams = {
            device: [
                _runtime.current_stream(device),
                self.npu.Stream(device),
                self.npu.Stream(device),
            ]
            for device in devices
        }
        self.length = _PIECE * len(devices)
        self.noise = torch.full((self.length,), -1.0).pin_memory()
        self.plan = comm.Plan([self._empty(devices[0]) for _ in range(2)], devices)
        # Each round's inputs, which stay alive until it has ended.
        self.inputs: list[tuple[Tensor, Tensor]] = []

    def run(self) -> str | None:
        collective: Callable[[list[int]], _Results] = self.chance.choice(
            [
                self._broadcast,
                self._coalesced,
                self._planned,
                self._sum,
                self._scatter,
                self._gather,
            ]
        )
        order = self.chance.sample(self.devices, len(self.devices))
        copying = collective != self._sum and self.chance.random() < 0.3
        with contextlib.ExitStack() as stack:
            for device in order:
                stack.enter_context(self.npu.stream(self._any_stream(device)))
            stack.enter_context(self.npu.device(self.chance.choice(self.devices)))
            if copying:
                stack.enter_context(comm.transport("copy"))
            results = collective(order)
            # An input may be overwritten as soon as its own stream has passed the collective.
            for tensor, _ in self.inputs:
                tensor.copy_(self.noise, non_blocking=True)
            downloads = [self._download(tensor) for tensor, _ in results]

        wrong = []
        for (tensor, expected), (host, done) in zip(results, downloads, strict=True):
            done.synchronize()
            if not torch.equal(host, expected):
                wrong.append(str(tensor.device))
        for device in self.devices:
            self.npu.synchronize(device)
        self.inputs.clear()
        name = collective.__name__.strip("_") + (" by copies" if copying else "")
        return f"{name} over {order} gave wrong values on {', '.join(wrong)}" if wrong else None

    def _any_stream(self, device: int) -> Any:
        return self.chance.choice(self.streams[device])

    def _empty(self, device: int) -> Tensor:
        return torch.empty(self.length, device=torch.device("npu", device))

    def _upload(self, device: int) -> tuple[Tensor, Tensor]:
        """A tensor that will be ready for the device's current stream, and its values."""
        values = (torch.arange(float(self.length)) + self.chance.randrange(100_000)).pin_memory()
        tensor, producer = self._empty(device), self._any_stream(device)
        consumer = _runtime.current_stream(device)
        with self.npu.stream(producer):
            tensor.copy_(values, non_blocking=True)
        if producer != consumer:
            producer.record_event(Event()).wait(consumer)
        self.inputs.append((tensor, values))
        return tensor, values

    def _download(self, tensor: Tensor) -> tuple[Tensor, Event]:
        host = torch.zeros(tensor.shape).pin_memory()
        device = tensor.get_device()
        producer, consumer = _runtime.current_stream(device), self._any_stream(device)
        if producer != consumer:
            producer.record_event(Event()).wait(consumer)
        with self.npu.stream(consumer):
            host.copy_(tensor, non_blocking=True)
        return host, consumer.record_event(Event())

    def _broadcast(self, order: list[int]) -> _Results:
        tensor, values = self._upload(order[0])
        return [(copy, values) for copy in comm.broadcast(tensor, order)[1:]]

    def _coalesced(self, order: list[int]) -> _Results:
        tensors, values = zip(*(self._upload(order[0]) for _ in range(2)), strict=True)
        return [(row[-1], values[-1]) for row in comm.broadcast_coalesced(tensors, order)[1:]]

    def _planned(self, order: list[int]) -> _Results:
        tensors, values = zip(*(self._upload(self.devices[0]) for _ in range(2)), strict=True)
        return [(row[0], values[0]) for row in self.plan.broadcast(tensors)[1:]]

    def _sum(self, order: list[int]) -> _Results:
        tensors, values = zip(*map(self._upload, order), strict=True)
        return [(comm.reduce_add(tensors, order[0]), torch.stack(values).sum(0))]

    def _scatter(self, order: list[int]) -> _Results:
        tensor, values = self._upload(order[0])
        targets = self.chance.choice([order, sorted(order)])
        pieces = zip(comm.scatter(tensor, targets), values.chunk(len(order)), strict=True)
        return [(piece, part) for piece, part in pieces if piece.device != tensor.device]

    def _gather(self, order: list[int]) -> _Results:
        tensors, values = zip(*map(self._upload, order), strict=True)
        return [(comm.gather(tensors, 0, self.chance.choice(order)), torch.cat(values))]
