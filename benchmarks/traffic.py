"""The bytes that `npu_dp` moves between four devices, beside `DistributedDataParallel`'s.

Both run the same code on the same Llama, and are counted in their third round, as `_bytes.py`
describes. Ours includes the batch's pieces and all else that crosses between devices. The peer's
ranks load their own batches, which is not counted. Every rank calls the same collectives, so only
one runs, on the CPU, and each of its calls is counted as among four.
"""

import copy
import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import npu_strategy
from benchmarks._bytes import moved_by_all_ranks, moved_by_comm
from benchmarks.harness import Figure, Unavailable, devices

_DEVICES, _BATCH, _TARGET = 4, (8, 32), 1 / 1.2
Round = Callable[[Any, torch.optim.Optimizer, Tensor], None]


class LanguageModel(nn.Module):
    """A Llama of 3.7M parameters that returns its loss. LoRA has rank 8, on queries and values."""

    def __init__(self, *, has_lora: bool = False, recomputes: bool = False) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": 1000}
        config = LlamaConfig(num_hidden_layers=4, num_attention_heads=8, use_cache=False, **sizes)
        model = LlamaForCausalLM(config)
        if recomputes:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        self.model = get_peft_model(model, LoraConfig(r=8)) if has_lora else model

    def forward(self, tokens: Tensor) -> Any:
        return self.model(input_ids=tokens, labels=tokens).loss


class Stack(nn.Module):
    """Linear layers, each under reentrant checkpointing."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=True)
        return x.sum()


def train(model: Any, optimizer: torch.optim.Optimizer, batch: Tensor) -> None:
    model(batch).backward()
    optimizer.step()
    optimizer.zero_grad()


def accumulate(model: Any, optimizer: torch.optim.Optimizer, batch: Tensor) -> None:
    for _ in range(3):
        with model.no_sync():
            model(batch).backward()
    train(model, optimizer, batch)


@torch.no_grad()
def validate(model: Any, optimizer: torch.optim.Optimizer, batch: Tensor) -> None:
    model(batch)


def train_and_validate(model: Any, optimizer: torch.optim.Optimizer, batch: Tensor) -> None:
    train(model, optimizer, batch)
    for _ in range(4):
        validate(model, optimizer, batch)


def count(
    model: nn.Module,
    run: Round,
    batch: Tensor,
    counter: Callable[[], AbstractContextManager[list[int]]],
) -> int:
    """Return the bytes of the third round. In its first two, the peer also arranges its buckets."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        run(model, optimizer, batch)
    with counter() as sizes:
        run(model, optimizer, batch)
    return sum(sizes)


def compare(case: str, run: Round, **options: bool) -> Figure:
    plain = LanguageModel(**options)
    tokens = torch.randint(1000, _BATCH)
    ours = npu_strategy.DataParallel(copy.deepcopy(plain), devices(_DEVICES))
    moved = count(ours, run, tokens, moved_by_comm)
    peer = nn.parallel.DistributedDataParallel(plain)
    theirs = count(peer, run, tokens, partial(moved_by_all_ranks, _DEVICES))
    check(ours, plain, tokens)
    return Figure(case, "DistributedDataParallel", moved, theirs, _TARGET, "B")


@torch.no_grad()
def check(ours: Any, plain: nn.Module, tokens: Tensor) -> None:
    """Raise unless the devices compute with the weights as they are after the last step."""
    plain.load_state_dict(ours.module.state_dict())
    torch.testing.assert_close(ours(tokens).cpu(), plain(tokens))


def moved_by_a_stack(depth: int) -> int:
    model = npu_strategy.DataParallel(Stack(depth), devices(_DEVICES))
    return count(model, train, torch.randn(8, 256, requires_grad=True), moved_by_comm)


def measure() -> Iterator[Figure]:
    few, many = moved_by_a_stack(3), moved_by_a_stack(30)
    yield Figure("30 layers, reentrant checkpoints", "10 times 3 layers", many, 10 * few, 1.0, "B")
    if not all(map(importlib.util.find_spec, ("transformers", "peft"))):
        raise Unavailable("the comparison with DDP needs transformers and PEFT")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    try:
        yield compare("a training step", train)
        yield compare("a training step with checkpointing", train, recomputes=True)
        yield compare("a LoRA step", train, has_lora=True)
        yield compare("four accumulated batches", accumulate)
        yield compare("a step and four validation batches", train_and_validate)
        yield compare("a validation batch", validate)
    finally:
        dist.destroy_process_group()
