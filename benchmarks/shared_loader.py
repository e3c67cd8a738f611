"""Three training processes on a dataset that is slow to decode, with one SharedLoader."""

import os
import time
from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader as StockLoader

from benchmarks.harness import Figure, devices, processes, race
from npu_strategy import data

DEVICE = "npu:0"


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


def measure() -> Iterator[Figure]:
    devices(1)
    name = f"benchmark-{os.getpid()}"
    processes.Process(target=produce, args=(name,)).start()
    trainers = []
    for _ in range(3):
        ours, theirs = processes.Pipe()
        processes.Process(target=train, args=(theirs, name)).start()
        theirs.close()  # or that trainer's death would go unnoticed
        trainers.append(ours)

    def epoch(kind: str) -> None:
        for trainer in trainers:
            trainer.send(kind)
        assert all(trainer.recv() for trainer in trainers)

    contenders = {kind: lambda kind=kind: epoch(kind) for kind in ("separate", "shared")}
    times = race(contenders, rounds=4, warm_up=1)
    for trainer in trainers:
        trainer.send(None)
    yield Figure("an epoch", "three separate loaders", times["shared"], times["separate"], 2.5)
