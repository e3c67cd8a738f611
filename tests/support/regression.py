"""A small problem that every distributed strategy must solve exactly as one CPU does."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, TensorDataset

GLOBAL_BATCH = 8
EPOCHS = 2


def network(dropout=0.0, normalised=False):
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(16) if normalised else nn.Identity()
    return nn.Sequential(nn.Linear(6, 16), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 4))


def loader(ranks=1):
    generator = torch.Generator().manual_seed(1)
    data = TensorDataset(*(torch.randn(24, width, generator=generator) for width in (6, 4)))
    return DataLoader(data, batch_size=GLOBAL_BATCH // ranks)


def optimizer_for(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]).float(), batch[1].float())


@functools.cache
def on_one_cpu(**options):
    model = network(**options)
    optimizer = optimizer_for(model.parameters())
    for _ in range(EPOCHS):
        for batch in loader():
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
    return model.state_dict()


def whole(state):
    """A state dict on the CPU, with DTensors gathered. Every rank must call it."""
    return {k: (v.full_tensor() if isinstance(v, DTensor) else v).cpu() for k, v in state.items()}


def assert_placed(tensor, rank, size):
    assert tensor.device == torch.device("npu", rank)
    assert dist.get_backend() in ("hccl", "npu:hccl,cpu:gloo")
    assert dist.get_world_size() == size


def assert_kept_to(rank):
    """A stray tensor on another rank's device would cost a context there."""
    used = [i for i in range(torch.npu.device_count()) if torch.npu.max_memory_allocated(i)]
    assert used == [rank]


def assert_matches_one_cpu(state, tolerance=1e-5, **options):
    expected = list(on_one_cpu(**options).values())
    torch.testing.assert_close(
        list(state.values()), expected, rtol=0, atol=tolerance, check_dtype=False
    )
