"""What `optimize` saves in a forward and backward pass, as counts, and what its check costs.

The counts are made under recorded kernels, in a child process, so they are those of torch_npu's own
kernels. They say nothing of time on an NPU.
"""

import functools
import gc
import importlib.util
import json
import sys
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

import npu_strategy
from benchmarks import _experts
from benchmarks.harness import Figure, Unavailable, under_recorded_kernels
from npu_strategy._optimize.units import Unit
from npu_strategy._sim import recorder

# They have the real models' depth and proportions, at 1/32 and 1/16 of the width. The figure is
# the largest share of the stock launches that they should make.
SHAPES = {
    "Llama-3-8B": ("llama", 0.45, (32, 128, 448, 4, 1, 4008)),
    "Qwen3-0.6B": ("qwen3", 0.38, (28, 64, 192, 4, 2, 9496)),
}
_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
_BATCH, _LOSS_ROWS, _MOST_MEMORY, _CHECK_BUDGET_S = (2, 2048), 512, 0.35, 5e-6


def build(shape: str, **changes: int) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    kind, _, sizes = SHAPES[shape]
    fields = dict(zip(_FIELDS, sizes, strict=True)) | changes
    config = AutoConfig.for_model(kind, head_dim=32, use_cache=False, **fields)
    return AutoModelForCausalLM.from_config(config).to("npu", torch.bfloat16)


def counts(**changes: int) -> dict[str, dict[str, int]]:
    """For each shape, its launches and its activations' peaks. This needs recorded kernels."""
    tokens = torch.ones(_BATCH, dtype=torch.int64, device="npu")

    def step(model: Any) -> None:
        model(input_ids=tokens, labels=tokens).loss.backward()

    def launches(model: Any) -> int:
        model.zero_grad()
        with recorder.counting() as found:
            step(model)
        return found.total()

    def peak(model: Any) -> int:
        """The gradients exist already, so they do not count."""
        gc.collect()
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        step(model)
        return int(torch.npu.max_memory_allocated() - before)

    found: dict[str, dict[str, int]] = {}
    # transformers reads values to learn whether sequences are packed, and here there are none.
    with mock.patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None):
        for shape in SHAPES:
            stock, ours = build(shape, **changes), npu_strategy.optimize(build(shape, **changes))
            found[shape] = {"stock launches": launches(stock), "launches": launches(ours)}
            found[shape] |= {"stock peak": peak(stock), "peak": peak(ours)}
            for model in (stock, npu_strategy.optimize(ours, loss_rows=_LOSS_ROWS)):
                model.activation_checkpointing_enable()
            found[shape] |= {"stock least peak": peak(stock), "least peak": peak(ours)}
    return found


def check_seconds() -> dict[str, float]:
    """The CPU time that each kind of unit takes to choose its graph, at the best of many tries."""
    seconds: dict[str, float] = {}
    stock_choose = Unit.choose

    def timed(unit: Unit, *call: Any) -> Any:
        choose = functools.partial(stock_choose, unit, *call)
        assert choose()[0].run is not None
        for _ in range(20):
            start = time.thread_time()
            for _ in range(200):
                choose()
            each = (time.thread_time() - start) / 200
            seconds[unit.what] = min(each, seconds.get(unit.what, each))
        return choose()

    model = npu_strategy.optimize(build("Llama-3-8B", num_hidden_layers=1))
    with mock.patch.object(Unit, "choose", timed):
        model(torch.ones(2, 8, dtype=torch.int64, device="npu"))
    return seconds


def measure() -> Iterator[Figure]:
    if not importlib.util.find_spec("transformers"):
        raise Unavailable("needs transformers")
    for what, seconds in check_seconds().items():
        yield Figure(f"the check at a call: {what}", "the budget", seconds, _CHECK_BUDGET_S, 1)
    if not hasattr(sys.modules.get("torch_npu"), "_C"):
        raise Unavailable("needs torch-npu")
    for shape, found in under_recorded_kernels(__name__).items():
        for case, key, target, unit in (
            ("launches", "launches", 1 / SHAPES[shape][1], "launches"),
            ("activations", "peak", None, "B"),
            ("activations, checkpointed, with loss_rows", "least peak", 1 / _MOST_MEMORY, "B"),
        ):
            yield Figure(
                f"{shape}: {case}", "stock", found[key], found[f"stock {key}"], target, unit
            )
    yield from _experts.figures()


if __name__ == "__main__":
    print(json.dumps(counts()))
