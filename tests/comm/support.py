"""Seeded tensors of every kind, each with its twin on the CPU."""

import random
from contextlib import contextmanager

import torch

from tests.support import simulator

ALL = [0, 1, 2, 3]
DTYPES = [
    *(torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.complex64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
]


def npu(index):
    return torch.device("npu", index)


def upload(tensor, device):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=npu(device)).copy_(tensor)


def assert_holds(tensor, expected, device):
    assert tensor.device == (torch.device("cpu") if device == "cpu" else npu(device))
    torch.testing.assert_close(tensor.cpu(), expected, rtol=0, atol=0)


@contextmanager
def calls_of(function):
    """Yields a function that counts the calls so far."""
    with simulator.fault(function, count=0) as hits:
        yield hits


class Cases(random.Random):
    def shape(self, least_rank=0):
        lengths = [0, 1, 1, 2, 2, 3, 3, 4, 5, 8, 17]
        return [self.choice(lengths) for _ in range(self.randint(least_rank, 4))]

    def dtype(self):
        return self.choice(DTYPES)

    def devices(self, repeats=False):
        if repeats and self.random() < 0.25:
            return self.choices(ALL, k=self.randint(1, 5))
        return self.sample(ALL, self.choice([1, 2, 3, 4, 4, 4]))

    def values(self, shape, dtype):
        """Small whole numbers, whose sums are exact in every dtype and order."""
        generator = torch.Generator().manual_seed(self.getrandbits(32))
        values = torch.randint(0, 2 if dtype == torch.bool else 20, shape, generator=generator)
        return (values * (1 + 2j) if dtype.is_complex else values).to(dtype)

    def place(self, values, device):
        """The values on a device or the CPU, with some layout."""
        put = torch.clone if device == "cpu" else lambda tensor: upload(tensor, device)
        layout = self.choice(["plain", "plain", "permuted", "strided", "offset", "conjugate"])
        if layout == "permuted" and values.dim() > 1:
            return put(values.transpose(0, -1).contiguous()).transpose(0, -1)
        if layout == "strided":
            return put(torch.stack([values, values], -1))[..., 1]
        if layout == "offset":
            return put(torch.stack([values, values]))[1]
        if layout == "conjugate" and values.is_complex():
            return put(values.conj().resolve_conj()).conj()
        return put(values)

    def blank(self, shape, dtype, device):
        return self.place(torch.zeros(shape, dtype=dtype), device)
