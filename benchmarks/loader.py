"""The device loader, beside torch's DataLoader followed by `.to(device)`."""

from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader as StockLoader

from benchmarks.harness import Figure, devices, processes, race
from npu_strategy import data

DEVICE = "npu:0"
BATCH_SIZE = 32
BATCHES = 40


class Images(torch.utils.data.Dataset):
    """Decoded already, so that only the way to the device is timed. A batch has 18.4 MiB."""

    def __init__(self) -> None:
        self.images = torch.arange(64.0).view(-1, 1, 1, 1).repeat(1, 3, 224, 224)

    def __len__(self) -> int:
        return BATCHES * BATCH_SIZE

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index % 64], index % 64


def measure() -> Iterator[Figure]:
    devices(1)
    dataset = Images()
    options = {"batch_size": BATCH_SIZE, "num_workers": 2, "persistent_workers": True}
    stock = {**options, "multiprocessing_context": processes}
    loaders = {
        "torch's DataLoader": StockLoader(dataset, **stock),
        "the same with pin_memory": StockLoader(dataset, **stock, pin_memory=True),
        "ours": data.DataLoader(dataset, **options, device=DEVICE),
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
    times = {name: time / BATCHES for name, time in race(contenders, rounds=6, warm_up=1).items()}
    ours = times.pop("ours")
    for (peer, theirs), target in zip(times.items(), (3, None), strict=True):
        yield Figure("an 18 MiB batch, 2 workers", peer, ours, theirs, target)
