"""Sweep the learning rate in three processes, while a fourth decodes each batch once.

    python examples/shared_loader.py                            # on Ascend hardware
    NPU_STRATEGY_CONFIG=sim python examples/shared_loader.py    # on simulated devices

The processes find each other by a name, so they could as well be started from separate shells.
"""

import os

import torch
import torch.multiprocessing
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import npu_strategy
from npu_strategy.data import SharedLoader

LEARNING_RATES = (0.001, 0.01, 0.1)


def train(name: str, device: str, learning_rate: float) -> None:
    torch.manual_seed(0)
    model = nn.Linear(16, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=learning_rate)
    with SharedLoader(name, device) as loader:
        for _ in range(3):
            for features, targets in loader:
                loss = nn.functional.mse_loss(model(features), targets)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    print(f"learning rate {learning_rate}: loss {loss.item():.4f} on {features.device}")


def main() -> None:
    print(f"Sweeping on {npu_strategy.describe()}", flush=True)
    name = f"sweep-{os.getpid()}"
    spawn = torch.multiprocessing.get_context("spawn")
    for index, rate in enumerate(LEARNING_RATES):
        device = f"npu:{index % torch.npu.device_count()}"
        spawn.Process(target=train, args=(name, device, rate)).start()

    features = torch.randn(1024, 16)
    dataset = TensorDataset(features, features.sum(1, keepdim=True))
    loader = DataLoader(dataset, batch_size=64, shuffle=True)
    epochs = SharedLoader.serve(loader, name, consumers=len(LEARNING_RATES))
    print(f"served {epochs} epochs")


if __name__ == "__main__":
    main()
