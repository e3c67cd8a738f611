"""The bytes that a sharded step moves, beside FSDP's, and its peak memory on four devices.

The peer is torch's `fully_shard` around each layer and around the model. It runs as one rank of
four, on the CPU, with a process group that carries nothing: only its calls are counted.
"""

import copy
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import npu_strategy
from benchmarks._bytes import moved_by_all_ranks, moved_by_comm
from benchmarks.harness import Figure, devices
from npu_strategy import memory

DEVICES, WIDTH, TOKENS = 4, 128, (8, 8)
MOST_OF_FSDP, MOST_OF_THE_WEIGHTS = 1.2, 2


@dataclass(frozen=True)
class Case:
    layers: int = 8
    vocabulary: int = 512
    is_tied: bool = False
    recomputes: bool = False
    is_mixed: bool = False


CASES = {
    "8 layers": Case(),
    "80 layers": Case(layers=80),
    "checkpointing": Case(recomputes=True),
    "bfloat16 autocast": Case(is_mixed=True),
    # The table is a fifth of the weights, as it is in Llama 3.2 1B.
    "a large tied table": Case(vocabulary=3200, is_tied=True),
}


class LanguageModel(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.table = nn.Embedding(case.vocabulary, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(case.layers)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, case.vocabulary, bias=False)
        if case.is_tied:
            self.table.weight = self.head.weight
        self.recomputes = case.recomputes

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.table(tokens)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.recomputes else layer(x)
        return nn.functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), tokens.flatten())


def batch(case: Case) -> Tensor:
    return torch.randint(case.vocabulary, TOKENS, generator=torch.Generator().manual_seed(0))


def stepper(model: nn.Module, case: Case) -> Callable[[], Tensor]:
    """Return a function that takes a step of AdamW with clipping, and returns the loss."""
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast("npu", torch.bfloat16, enabled=case.is_mixed):
            loss: Tensor = model(batch(case))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        return loss.detach()

    return step


@dataclass(frozen=True)
class Counts:
    losses: list[float]
    moved: int
    """The bytes that the second step delivers to devices."""
    peak: int
    """The most that any device has held since before the model was placed."""


def of_ours(model: nn.Module, case: Case) -> Counts:
    indices = devices(DEVICES)

    def allocated(moment: str) -> list[int]:
        return [memory.stats(index)[f"allocated_bytes.all.{moment}"] for index in indices]

    gc.collect()
    for index in indices:
        torch.empty(1, device=f"npu:{index}")  # This starts the device.
        memory.reset_peaks(index)
    before = allocated("current")
    step = stepper(npu_strategy.DataParallel(model, indices, shard=True), case)
    first = step().item()
    with moved_by_comm() as sizes:
        second = step().item()
    peak = max(top - held for top, held in zip(allocated("peak"), before, strict=True))
    return Counts([first, second], sum(sizes), peak)


def moved_by_fsdp(model: Any, case: Case, sums_in: torch.dtype = torch.float32) -> int:
    """Count a forward and a backward pass of a copy. Its clipping moves a few bytes more."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model = copy.deepcopy(model)
    policy = MixedPrecisionPolicy(torch.bfloat16 if case.is_mixed else None, sums_in)
    dist.init_process_group("fake", rank=0, world_size=DEVICES, store=FakeStore())
    try:
        mesh = dist.device_mesh.init_device_mesh("cpu", (DEVICES,))
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        with moved_by_all_ranks() as sizes:
            model(batch(case)[: TOKENS[0] // DEVICES]).backward()
    finally:
        dist.destroy_process_group()
    return sum(sizes)


def compare(name: str, case: Case) -> Iterator[Figure]:
    torch.manual_seed(0)
    model = LanguageModel(case)
    size = sum(weight.nbytes for weight in model.parameters())
    ours, theirs = of_ours(copy.deepcopy(model), case), moved_by_fsdp(model, case)
    on_the_cpu = stepper(model, case)
    expected = [on_the_cpu().item() for _ in ours.losses]
    torch.testing.assert_close(ours.losses, expected, rtol=1e-2 if case.is_mixed else 1e-4, atol=0)
    yield Figure(f"{name}: bytes moved", "FSDP", ours.moved, theirs, 1 / MOST_OF_FSDP, "B")
    if case.is_mixed:  # Lightning's FSDP sums in half precision, and we do not.
        theirs = moved_by_fsdp(model, case, torch.bfloat16)
        yield Figure(f"{name}: bytes moved", "FSDP with half sums", ours.moved, theirs, unit="B")
    yield Figure(f"{name}: peak", "the weights", ours.peak, size, 1 / MOST_OF_THE_WEIGHTS, "B")


def measure() -> Iterator[Figure]:
    for name, case in CASES.items():
        yield from compare(name, case)
