"""Evaluate in a second process, on the very memory that the first one trains.

python examples/shared_weights.py                            # on Ascend hardware
NPU_STRATEGY_CONFIG=sim python examples/shared_weights.py    # on a simulated device
"""

import torch
import torch.multiprocessing
from torch import nn

import npu_strategy


def evaluate(model: nn.Module, connection) -> None:
    while (batch := connection.recv()) is not None:
        features, targets = batch
        with torch.no_grad():
            connection.send(nn.functional.mse_loss(model(features), targets).item())


def new_batch() -> tuple[torch.Tensor, torch.Tensor]:
    features = torch.randn(256, 16, device="npu")
    return features, features.sum(1, keepdim=True)


def main() -> None:
    print(f"Training on {npu_strategy.describe()}")
    torch.manual_seed(0)
    model = nn.Linear(16, 1).to("npu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    spawn = torch.multiprocessing.get_context("spawn")
    connection, theirs = spawn.Pipe()
    evaluator = spawn.Process(target=evaluate, args=(model, theirs))
    evaluator.start()
    for step in range(1, 31):
        features, targets = new_batch()
        optimizer.zero_grad()
        nn.functional.mse_loss(model(features), targets).backward()
        optimizer.step()
        if step % 10 == 0:
            # The evaluator's stream waits for all that came before this send, the step included.
            connection.send(new_batch())
            print(f"step {step}: the evaluator sees a loss of {connection.recv():.4f}")
    connection.send(None)
    evaluator.join()


if __name__ == "__main__":
    main()
