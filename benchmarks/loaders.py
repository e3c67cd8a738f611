"""The device loaders and tensor sharing, against torch's and torch_npu's.

NPU_STRATEGY_CONFIG=sim python -m benchmarks.loaders [loader] [send] [shared]
"""

import argparse
import multiprocessing
import os
import time
from multiprocessing.reduction import ForkingPickler

import torch
from torch.utils.data import DataLoader as StockLoader

from benchmarks.harness import race, report
from npu_strategy import data, ipc, runtime

DEVICE = "npu:0"
MIB = 2**20
BATCH_SIZE = 32
BATCHES = 40

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["npu_strategy.data", "benchmarks.harness"])


class Images(torch.utils.data.Dataset):
    """Decoded already, so that only the way to the device is timed. A batch has 18.4 MiB."""

    def __init__(self) -> None:
        self.images = torch.arange(64.0).view(-1, 1, 1, 1).repeat(1, 3, 224, 224)

    def __len__(self) -> int:
        return BATCHES * BATCH_SIZE

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index % 64], index % 64


def loader() -> None:
    dataset = Images()
    options = {"batch_size": BATCH_SIZE, "num_workers": 2, "persistent_workers": True}
    stock = {**options, "multiprocessing_context": processes}
    loaders = {
        "stock, then .to()": StockLoader(dataset, **stock),
        "stock with pin_memory, then .to()": StockLoader(dataset, **stock, pin_memory=True),
        "npu_strategy.data.DataLoader": data.DataLoader(dataset, **options, device=DEVICE),
    }

    def epoch(batches: StockLoader, check: bool = False) -> None:
        for batch in batches:
            images, labels = (part.to(DEVICE, non_blocking=batches.pin_memory) for part in batch)
            if check:
                rows = images.flatten(1)
                assert torch.equal(rows.amin(1), labels.float())
                assert torch.equal(rows.amax(1), labels.float())
        torch.npu.synchronize()

    for batches in loaders.values():
        epoch(batches, check=True)
    contenders = {name: lambda batches=batches: epoch(batches) for name, batches in loaders.items()}
    timings = race(contenders, rounds=3, warm_up=1)
    slowest = timings["stock, then .to()"].median
    rows = [
        (name, f"{BATCHES / timing.median:.0f}", f"{slowest / timing.median:.1f}x")
        for name, timing in timings.items()
    ]
    report("18 MiB batches, 2 workers", ("loader", "batches/s", "ratio"), rows, runtime.describe())


def receive(connection) -> None:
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


def send() -> None:
    """From pickling until the other process has had the tensor, dropped it and answered."""

    def start_receiver():
        ours, theirs = processes.Pipe()
        processes.Process(target=receive, args=(theirs,), daemon=True).start()
        return ours

    def round_trip(connection, make, check: bool = False) -> object:
        connection.send((check, bytes(ForkingPickler.dumps(make()))))
        return connection.recv()

    ours, theirs = start_receiver(), start_receiver()
    rows = []
    for size in (4096, MIB, 64 * MIB):
        tensor, other = (torch.ones(size // 4, device=DEVICE) for _ in range(2))
        ready = ipc.empty(size // 4, device=DEVICE).fill_(1)
        senders = {
            "a tensor again": (ours, lambda tensor=tensor: tensor),
            "a new tensor": (ours, lambda tensor=tensor: torch.empty_like(tensor)),
            "ipc.empty() again": (ours, lambda ready=ready: ready),
        }
        if hasattr(torch.UntypedStorage, "_share_npu_"):
            senders["torch_npu's, again"] = theirs, lambda other=other: ByTorchNpu(other)
        timings = {}
        for name, sender in senders.items():
            assert name == "a new tensor" or round_trip(*sender, check=True) == 1
            # One at a time, so that each pays for its own background work.
            timings |= race({name: lambda sender=sender: round_trip(*sender)}, rounds=200)
            ipc.collect()
        rows.append((f"{size // 1024} KiB", *(f"{t.median * 1e3:.2f}" for t in timings.values())))
    report("One send and its answer, ms", ("size", *senders), rows, runtime.describe())


class Decoding(torch.utils.data.Dataset):
    """Each sample costs 3 ms of a core."""

    def __len__(self) -> int:
        return 60 * 8

    def __getitem__(self, index: int) -> torch.Tensor:
        end = time.thread_time() + 0.003
        while time.thread_time() < end:
            pass
        return torch.full((3, 64, 64), float(index))


def decoding_loader() -> StockLoader:
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    return StockLoader(Decoding(), batch_size=8, **options)


def produce(name: str) -> None:
    data.SharedLoader.serve(decoding_loader(), name, consumers=3)


def train(connection, name: str) -> None:
    loaders = {"separate": decoding_loader(), "shared": data.SharedLoader(name, DEVICE)}
    while kind := connection.recv():
        batches = [batch.to(DEVICE)[:, 0, 0, 0].cpu() for batch in loaders[kind]]
        connection.send(torch.cat(batches).tolist() == list(range(len(Decoding()))))


def shared() -> None:
    name = f"benchmark-{os.getpid()}"
    processes.Process(target=produce, args=(name,)).start()
    trainers = []
    for _ in range(3):
        ours, theirs = processes.Pipe()
        processes.Process(target=train, args=(theirs, name)).start()
        trainers.append(ours)

    def epoch(kind: str) -> None:
        for trainer in trainers:
            trainer.send(kind)
        assert all(trainer.recv() for trainer in trainers)

    contenders = {kind: lambda kind=kind: epoch(kind) for kind in ("separate", "shared")}
    timings = race(contenders, rounds=3, warm_up=1)
    for trainer in trainers:
        trainer.send(None)
    rows = [
        (kind, f"{3 * 60 / t.median:.0f}", f"{timings['separate'].median / t.median:.2f}x")
        for kind, t in timings.items()
    ]
    report(
        "Three trainers, decode-bound", ("loaders", "batches/s", "ratio"), rows, runtime.describe()
    )


def main() -> None:
    parts = {part.__name__: part for part in (loader, send, shared)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    runtime.start()
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
