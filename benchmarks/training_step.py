"""An AdamW training step on one NPU, beside the same step on the CPU.

On the simulator both run the same kernels, so the ratio is what the simulator costs. Autograd runs
an accelerator's backward pass on another thread; tiny models are also timed without that.
"""

import copy
from collections.abc import Callable, Iterator

import torch
from torch import nn

from benchmarks.harness import Figure, devices, race


def mlp(width: int, batch: int) -> tuple[nn.Module, torch.Tensor]:
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(*layers), torch.randn(batch, width)


def transformer(width: int, tokens: int) -> tuple[nn.Module, torch.Tensor]:
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2), torch.randn(8, tokens, width)


def convnet(channels: int, side: int) -> tuple[nn.Module, torch.Tensor]:
    layers = [
        layer
        for inputs in (3, channels, channels)
        for layer in (nn.Conv2d(inputs, channels, 3), nn.BatchNorm2d(channels), nn.ReLU())
    ]
    return nn.Sequential(*layers), torch.randn(32, 3, side, side)


# Name, model, steps per timing, and the most that a step may take over the CPU's.
MODELS = (
    ("MLP", lambda: mlp(1024, 256), 1, 1.05),
    ("convnet", lambda: convnet(32, 32), 1, 1.05),
    ("transformer", lambda: transformer(256, 64), 1, 1.05),
    ("tiny MLP", lambda: mlp(32, 16), 20, 1.25),
    ("tiny transformer", lambda: transformer(32, 8), 10, 1.25),
)


def trainer(
    model: nn.Module, batch: torch.Tensor, device: str, steps: int, hand_over: bool = True
) -> Callable[[], float]:
    model, batch = copy.deepcopy(model).to(device), batch.to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def train() -> float:
        with torch.autograd.set_multithreading_enabled(hand_over):
            for _ in range(steps):
                optimizer.zero_grad()
                loss = model(batch).square().mean()
                loss.backward()
                optimizer.step()
        assert loss.device == torch.device(device)
        return loss.item()

    return train


def measure() -> Iterator[Figure]:
    devices(1)
    torch.set_num_threads(1)
    for name, make, steps, slowdown in MODELS:
        torch.manual_seed(0)
        model, batch = make()
        contenders = {device: trainer(model, batch, device, steps) for device in ("cpu", "npu:0")}
        losses = ([train(), train()] for train in contenders.values())
        torch.testing.assert_close(*losses, rtol=1e-2, atol=0)
        if steps > 1:
            contenders["inline"] = trainer(model, batch, "npu:0", steps, hand_over=False)
        cpu, npu, *inline = (time / steps for time in race(contenders, rounds=60).values())
        yield Figure(name, "the CPU", npu, cpu, 1 / slowdown)
        for time in inline:
            yield Figure(f"{name}, backward on the calling thread", "the CPU", time, cpu)
