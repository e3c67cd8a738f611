"""Train a small transformer whose RMSNorm and SwiGLU are fused kernels, forward and backward.

    NPU_STRATEGY_CONFIG=sim python examples/fused_transformer.py

The task is to reverse a string of digits.
"""

import argparse

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from npu_strategy import fusion

DIGITS, LENGTH, EPS = 10, 8, 1e-6


def load_activations(k):
    return k.load([-1, -1, -1], fusion.float32)  # batch, position, channel


def inverse_rms(k, x):
    return k.rsqrt(k.add(k.mean(k.mul(x, x), [-1], keepdims=True), EPS))


@fusion.kernel(dyn_shape=True)
def rms_norm_forward(k):
    x, weight = load_activations(k), k.load([-1], fusion.float32)
    k.store(k.mul(k.mul(x, inverse_rms(k, x)), weight))


@fusion.kernel(dyn_shape=True)
def rms_norm_backward(k):
    x, weight, gradient = load_activations(k), k.load([-1], fusion.float32), load_activations(k)
    scale = inverse_rms(k, x)
    normed, weighted = k.mul(x, scale), k.mul(gradient, weight)
    along_x = k.mul(normed, k.mean(k.mul(weighted, normed), [-1], keepdims=True))
    k.store(k.mul(k.sub(weighted, along_x), scale))
    k.store(k.sum(k.mul(gradient, normed), [0, 1]))


@fusion.kernel(dyn_shape=True)
def swiglu_forward(k):
    gate, up = load_activations(k), load_activations(k)
    k.store(k.mul(k.mul(gate, k.sigmoid(gate)), up))


@fusion.kernel(dyn_shape=True)
def swiglu_backward(k):
    gate, up, gradient = load_activations(k), load_activations(k), load_activations(k)
    sigmoid = k.sigmoid(gate)
    silu = k.mul(gate, sigmoid)
    slope = k.add(sigmoid, k.mul(silu, k.sub(1, sigmoid)))
    k.store(k.mul(k.mul(gradient, up), slope))
    k.store(k.mul(gradient, silu))


rms_norm = fusion.differentiable(rms_norm_forward, rms_norm_backward)
swiglu = fusion.differentiable(swiglu_forward, swiglu_backward)


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return rms_norm(x, self.weight)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = RMSNorm(width), RMSNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.gate_and_up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        # The halves are strided views, which the kernel reads where they lie.
        return x + self.down(swiglu(*self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)))


class Reverser(pl.LightningModule):
    def __init__(self, width=32, heads=4, depth=2):
        super().__init__()
        self.digits = nn.Embedding(DIGITS, width)
        self.positions = nn.Parameter(torch.randn(LENGTH, width))
        blocks = [Block(width, heads) for _ in range(depth)]
        self.layers = nn.Sequential(*blocks, RMSNorm(width), nn.Linear(width, DIGITS))

    def forward(self, digits):
        return self.layers(self.digits(digits) + self.positions)

    def training_step(self, digits):
        return F.cross_entropy(self(digits).flatten(0, 1), digits.flip(1).flatten())

    def validation_step(self, digits):
        correct = self(digits).argmax(-1) == digits.flip(1)
        self.log("accuracy", correct.float().mean(), batch_size=len(digits))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def random_strings(batches):
    return DataLoader(torch.randint(DIGITS, (batches * 64, LENGTH)), batch_size=64)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    model = Reverser()
    trainer = pl.Trainer(
        accelerator="npu",
        strategy="npu_dp",
        devices=options.devices,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, random_strings(options.steps), random_strings(4))
    accuracy = trainer.callback_metrics["accuracy"].item()
    executor = rms_norm_forward.executor(trainer.strategy.root_device)
    print(f"accuracy {accuracy:.1%}, with kernels on the {executor!r} executor")
    return accuracy


if __name__ == "__main__":
    main()
