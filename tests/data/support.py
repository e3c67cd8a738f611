"""Datasets that workers can import, and a comparison with torch's own loader."""

import dataclasses
import os
import random
import signal
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_sequence
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import tests.support.peers  # noqa: F401  # what its fork server imports makes workers quick


class Numbered(Dataset):
    """Sample i is full of i."""

    def __init__(self, length=24, size=100, device="cpu", raises_at=None, dies_at=None):
        self.length, self.size, self.device = length, size, device
        self.raises_at, self.dies_at = raises_at, dies_at

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index >= self.length:
            raise IndexError(index)
        if index == self.raises_at:
            raise KeyError(f"sample {index} is broken")
        if index == self.dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.full((self.size,), index, dtype=torch.float32, device=self.device)


class Pair(NamedTuple):
    image: object
    label: object


class Mixed(Dataset):
    """Nested, of many types, and drawn from all three random generators."""

    def __len__(self):
        return 22

    def __getitem__(self, index):
        return {
            "large": torch.rand(3, 80, 80).permute(1, 2, 0),
            "pair": Pair(np.random.rand(2, 3).astype("float32"), index),
            "more": [random.random(), f"name {index}", index % 2 == 0, torch.empty(0)],
        }


class Uneven(IterableDataset):
    """Its workers end at different times."""

    def __iter__(self):
        worker = get_worker_info()
        number = worker.id if worker else 0
        return (torch.rand(4) + 100 * number for _ in range(3 + 14 * number))


class Growing(Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return torch.arange(1 + (index % 17) ** 4, dtype=torch.int32)


@dataclasses.dataclass
class Text:
    tokens: torch.Tensor
    labels: torch.Tensor
    packed: PackedSequence
    weight: torch.Tensor


def collate_text(samples):
    tokens = pad_sequence(samples, batch_first=True)
    packed = pack_sequence([sample[:5] for sample in samples], enforce_sorted=False)
    return Text(tokens, tokens, packed, torch.nn.Parameter(torch.ones(2)))


def assert_same(batch, expected, device):
    """`batch` is `expected`, with its tensors on the device."""
    if isinstance(expected, torch.Tensor):
        assert (batch.device, batch.dtype) == (torch.device(device), expected.dtype)
        assert batch.requires_grad == expected.requires_grad
        assert torch.equal(batch.cpu(), expected)
        return
    assert type(batch) is type(expected)
    if isinstance(expected, PackedSequence):
        assert_same(batch.batch_sizes, expected.batch_sizes, "cpu")
        assert_same([batch.data, *batch[2:]], [expected.data, *expected[2:]], device)
    elif dataclasses.is_dataclass(expected):
        assert_same(vars(batch), vars(expected), device)
    elif isinstance(expected, dict):
        assert_same(list(batch.items()), list(expected.items()), device)
    elif isinstance(expected, (list, tuple)):
        for ours, theirs in zip(batch, expected, strict=True):
            assert_same(ours, theirs, device)
    else:
        assert batch == expected


def in_the_ring(batch):
    return not batch.untyped_storage().resizable()


def number_of(batch):
    """Of a batch of one sample of `Numbered`, after checking every byte."""
    assert batch.device.type == "npu"
    least, most = batch.cpu().aminmax()
    assert least == most
    return int(least)
