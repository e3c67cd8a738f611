"""Launches of one layer of experts, forward and backward, under recorded kernels."""

import json
from collections.abc import Iterator

import torch

import npu_strategy
from benchmarks.harness import Figure, Unavailable, under_recorded_kernels
from npu_strategy import _runtime
from npu_strategy._sim import recorder

EXPERTS = (8, 32, 128)
# Without it transformers loops over the groups' sizes, which recorded kernels leave at zero.
HAS_STOCK_PRODUCT = hasattr(torch, "_grouped_mm")
_TOKENS, _WIDTH, _CHOICES = 256, 64, 2


def launches() -> dict[str, list[int]]:
    """Count the stock and the optimized layer's launches for each number in `EXPERTS`.

    The process must be under recorded kernels, and must not have called `optimize` yet.
    """
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    def count(experts: int, optimized: bool) -> int:
        config = Qwen3MoeConfig(
            hidden_size=_WIDTH,
            moe_intermediate_size=_WIDTH // 2,
            num_experts=experts,
            experts_implementation="grouped_mm",
        )
        layer = Qwen3MoeExperts(config).to("npu", torch.bfloat16)
        if optimized:
            npu_strategy.optimize(layer)
        options = {"device": "npu", "dtype": torch.bfloat16, "requires_grad": True}
        tokens = torch.ones(_TOKENS, _WIDTH, **options)
        shares = torch.ones(_TOKENS, _CHOICES, **options)
        choices = torch.arange(_TOKENS * _CHOICES).view(_TOKENS, _CHOICES) % experts
        with recorder.counting() as found:
            layer(tokens, choices.to("npu"), shares).sum().backward()
        return found.total()

    return {
        name: [count(experts, name == "optimized") for experts in EXPERTS]
        for name in ("stock", "optimized")
    }


def figures() -> Iterator[Figure]:
    """Run `launches` in a new process."""
    _runtime.require()
    if not _runtime.torch_npu():
        raise Unavailable("needs torch-npu")
    if not HAS_STOCK_PRODUCT:
        raise Unavailable("needs torch-npu 2.8 or newer, whose torch has grouped products")
    found = under_recorded_kernels(__name__)
    for experts, ours, stock in zip(EXPERTS, found["optimized"], found["stock"], strict=True):
        yield Figure(f"a layer of {experts} experts", "stock", ours, stock, 1.0, "launches")


if __name__ == "__main__":
    print(json.dumps(launches()))
