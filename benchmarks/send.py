"""Sending a tensor: from pickling until the other process has had it, dropped it and answered."""

import contextlib
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler

import torch

from benchmarks.harness import Figure, Unavailable, devices, processes, race
from npu_strategy import ipc

SIZES = {"4 KiB": 4 << 10, "64 MiB": 64 << 20}


def receive(connection) -> None:
    with contextlib.suppress(EOFError):
        while True:
            check, pickled = connection.recv()
            tensor = ForkingPickler.loads(pickled)
            answer = tensor[-1].item() if check else None
            del tensor
            connection.send(answer)


class ByTorchNpu:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __reduce__(self):
        from torch_npu.multiprocessing.reductions import _npu_reduce_tensor

        return _npu_reduce_tensor(self.tensor)


class Receiver:
    def __init__(self) -> None:
        self.connection, theirs = processes.Pipe()
        processes.Process(target=receive, args=(theirs,), daemon=True).start()

    def round_trip(self, message: object, check: bool = False) -> object:
        self.connection.send((check, bytes(ForkingPickler.dumps(message))))
        return self.connection.recv()

    def time(self, make: Callable[[], object]) -> float:
        """Contenders go one at a time, so that each pays for its own background work."""
        assert self.round_trip(make(), check=True) == 1
        (time,) = race({"send": lambda: self.round_trip(make())}, rounds=400).values()
        ipc.collect()
        return time


def ones(size: int) -> torch.Tensor:
    return torch.ones(size // 4, device="npu:0")


def times_of(wrap: Callable[[torch.Tensor], object]) -> dict[str, float]:
    receiver, times = Receiver(), {}
    for label, size in SIZES.items():
        tensor = ones(size)
        times[f"{label}, the same tensor"] = receiver.time(lambda tensor=tensor: wrap(tensor))
    times["4 KiB, a new tensor"] = receiver.time(lambda: wrap(ones(SIZES["4 KiB"])))
    return times


def measure() -> Iterator[Figure]:
    devices(1)
    ours = times_of(lambda tensor: tensor)
    small, large, _ = ours.values()
    yield Figure("64 MiB", "4 KiB", large, small, 1)
    if not hasattr(torch.UntypedStorage, "_share_npu_"):
        raise Unavailable("the comparison with torch_npu needs torch-npu")
    # A segment can be exported only once. Each stream has its own, so the peer meets none of ours.
    with torch.npu.stream(torch.npu.Stream()):
        peer = times_of(ByTorchNpu)
    for case, theirs in peer.items():
        yield Figure(case, "torch_npu", ours[case], theirs, 2)
