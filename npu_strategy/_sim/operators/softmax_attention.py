"""Attention that keeps only the softmax's statistics for backward, as Ascend's kernel does.

Tensors are [batch, heads, sequence, size]. Dropout is drawn again from its seed. Its mask is the
one that `dropout` draws for the scores' shape, as on Ascend, where both call
`aclnnDropoutGenMaskV2`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# The most scores that the host holds at once, unless one sample has more.
_MOST_SCORES = 2**24
# A larger mask is drawn in parts, to spare the host's memory, and then is not `dropout`'s.
_MOST_DRAWN = 2**28
# Ascend repeats each statistic this many times.
LANES = 8


def draw_seed() -> tuple[int, int]:
    """The seed, as an int64, and the offset of the current device's generator, which moves on."""
    npu = torch.get_device_module("npu")
    generator = npu.default_generators[npu.current_device()]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return (generator.initial_seed() + 2**63) % 2**64 - 2**63, offset


def _generator_of(seed: int, offset: int, sequence: int = 0) -> torch.Generator:
    """The generator that `host_generator` in csrc/sim/torch/kernel/kernel.cpp gives any draw.

    Each later sequence of a packed batch gets one of its own.
    """
    mixer = 0x9E37_79B9_7F4A_7C15
    start = ((seed + 1) * mixer % 2**64 >> 32) + offset // 4 * mixer
    return torch.Generator().manual_seed((hash((start, sequence)) if sequence else start) % 2**64)


def causal(queries: int, keys: int, ahead: int = 0) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool, device="cpu").triu(ahead + 1)


@dataclass
class Attention:
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    keep: float
    seed: tuple[int, ...]
    #: True where a query does not see a key.
    hidden: Tensor | None = None
    #: It is added to the scores before they are scaled.
    bias: Tensor | None = None

    def forward(self) -> list[Tensor]:
        """The output, and each row's maximum and sum. A row that sees no key gives zeros."""
        found = []
        for rows, scores, kept in self._scores():
            top = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(torch.float32).min)
            weights = scores.sub_(top).exp_()
            total = weights.sum(-1, keepdim=True)
            output = weights.mul_(kept) @ self._for_each_head(self.value[rows])
            found.append((output / total.clamp(min=1), top, total))
        return [torch.cat(column) for column in zip(*found, strict=True)]

    def backward(self, dy: Tensor, output: Tensor, top: Tensor, total: Tensor) -> list[Tensor]:
        """The gradients of the query, the key, the value and, if there is one, the bias."""
        found = []
        for rows, scores, kept in self._scores():
            weights = scores.sub_(top[rows]).exp_().div_(total[rows].clamp(min=1e-30))
            gradient = dy[rows].float()
            shared = (gradient * output[rows]).sum(-1, keepdim=True)
            d_weights = (gradient @ self._for_each_head(self.value[rows]).mT).mul_(kept)
            d_scores = d_weights.sub_(shared).mul_(weights).mul_(self.scale)
            gradients = [
                d_scores @ self._for_each_head(self.key[rows]),
                self._summed_over_groups(d_scores.mT @ self.query[rows].float()),
                self._summed_over_groups(weights.mul_(kept).mT @ gradient),
            ]
            found.append(gradients if self.bias is None else [*gradients, d_scores])
        return [torch.cat(column) for column in zip(*found, strict=True)]

    def _scores(self) -> Iterator[tuple[slice, Tensor, Tensor | float]]:
        """For some samples at a time, the masked scores and dropout's factors."""
        shape = (*self.query.shape[:3], self.key.shape[2])
        step = max(1, _MOST_SCORES // (shape[1] * shape[2] * shape[3]))
        generator = _generator_of(*self.seed)
        is_drawn_at_once = self.keep < 1 and math.prod(shape) <= _MOST_DRAWN
        whole = self._draw(shape, generator) if is_drawn_at_once else None
        for rows in (slice(start, start + step) for start in range(0, shape[0], step)):
            scores = self.query[rows].float() @ self._for_each_head(self.key[rows]).mT
            if self.bias is not None:
                scores += self.bias.expand(shape)[rows]
            scores *= self.scale
            if self.hidden is not None:
                scores.masked_fill_(self.hidden.expand(shape)[rows], -torch.inf)
            if self.keep == 1:
                yield rows, scores, 1.0
            else:
                kept = self._draw(scores.shape, generator) if whole is None else whole[rows]
                yield rows, scores, kept.float().div_(self.keep)

    def _draw(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        """Where weights are kept. torch_npu rounds the rate to float32."""
        keep = torch.tensor(self.keep, dtype=torch.float32, device="cpu").item()
        kept = torch.empty(shape, dtype=torch.bool, device="cpu")
        return kept.bernoulli_(keep, generator=generator)

    def _for_each_head(self, shared: Tensor) -> Tensor:
        return shared.float().repeat_interleave(self.query.shape[1] // shared.shape[1], 1)

    def _summed_over_groups(self, gradient: Tensor) -> Tensor:
        return torch.unflatten(gradient, 1, (self.key.shape[1], -1)).sum(2)
