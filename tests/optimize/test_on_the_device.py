"""What torch_npu's own kernels launch, and what preflight says, without and with `optimize`."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import npu_strategy
from benchmarks import _experts
from npu_strategy._sim import recorder
from tests.preflight.support import of_kind, preflight
from tests.support import simulator
from tests.support.lanes import needs_torch_npu
from tests.support.recorded import failed, under_recorded_kernels

# The second device shows a launch that is made on the current one by mistake.
DEVICE = "npu:1"


def ones(*shape):
    return torch.ones(shape, device=DEVICE, requires_grad=True)


def step(kind, **options):
    weight = ones(4)
    weight.grad = torch.ones_like(weight)
    kind([weight], fused=True, **options).step()


def scatter(reduce):
    index = torch.zeros(5, 3, dtype=torch.int64, device=DEVICE)
    found = ones(4, 3).scatter_reduce(0, index, ones(5, 3), reduce, include_self=False)
    # The derivative of a product asks whether there are zeros, so the host waits.
    if reduce != "prod":
        found.sum().backward()


def grouped():
    ends = torch.ones(4, dtype=torch.int32, device=DEVICE)
    torch._grouped_mm(ones(8, 8), ones(4, 8, 8), ends).square().sum().backward()


def loss_in_parts():
    labels = torch.zeros(8, dtype=torch.int64, device=DEVICE)
    layer = npu_strategy.optimize(nn.Linear(4, 64, device=DEVICE), loss_rows=2)
    F.cross_entropy(layer(ones(8, 4)), labels, label_smoothing=0.1).backward()


ON_THE_CPU = {
    "Adam": lambda: step(torch.optim.Adam, weight_decay=0.1),
    "Adam with a tensor lr": lambda: step(torch.optim.Adam, lr=torch.tensor(0.1)),
    "AdamW with a tensor lr": lambda: step(torch.optim.AdamW, lr=torch.tensor(0.1)),
    "huber_loss": lambda: F.huber_loss(ones(4), ones(4)).backward(),
    "weight norm": lambda: torch._weight_norm_interface(ones(4, 3), ones(4, 1))[0].sum().backward(),
    **{name: functools.partial(scatter, name) for name in ("sum", "mean", "prod", "amax", "amin")},
}
CASES = {**ON_THE_CPU, **({"grouped": grouped} if hasattr(torch, "_grouped_mm") else {})}


def observe(case):
    case()
    with recorder.counting() as launches, simulator.counted_calls() as calls:
        case()
    return {
        "waits": sum(n for name, n in calls.items() if "Synchronize" in name),
        "failed": failed(launches),
        "functions": sorted({launch.function for launch in launches}),
    }


def peak_of_the_loss(rows):
    """Llama-3-8B's output layer on 8,192 tokens, with every size divided by 16."""
    tokens, width, classes = 512, 256, 8016
    layer = nn.Linear(width, classes, bias=False, device=DEVICE, dtype=torch.bfloat16)
    hidden = ones(tokens, width).bfloat16()
    labels = torch.zeros(tokens, dtype=torch.int64, device=DEVICE)
    npu_strategy.optimize(layer, loss_rows=rows and rows // 16)
    torch.npu.reset_peak_memory_stats(DEVICE)
    before = torch.npu.memory_allocated(DEVICE)
    logits = layer(hidden)
    F.cross_entropy(logits.float(), labels).backward()
    return torch.npu.max_memory_allocated(DEVICE) - before


def record():
    stock = {name: observe(case) for name, case in CASES.items()}
    layer = _experts.launches()
    ours = {name: observe(case) for name, case in (CASES | {"loss": loss_in_parts}).items()}
    return stock, ours, layer, [peak_of_the_loss(rows) for rows in (None, 1024)]


@pytest.fixture(scope="module")
def recorded():
    return under_recorded_kernels(record)


@pytest.mark.full
@needs_torch_npu
def test_the_host_no_longer_waits(recorded):
    stock, ours, *_ = recorded
    assert [name for name, seen in stock.items() if not seen["waits"]] == []
    assert [name for name, seen in ours.items() if seen["waits"] or seen["failed"]] == []
    assert "aclnnApplyAdamWV2" in ours["Adam"]["functions"]
    assert all(name.startswith("aclnn") for seen in ours.values() for name in seen["functions"])


@pytest.mark.full
@needs_torch_npu
def test_the_launches_of_a_layer_do_not_grow_with_its_experts(recorded):
    layer = recorded[2]
    assert len(set(layer["optimized"])) == 1
    if _experts.HAS_STOCK_PRODUCT:
        assert layer["optimized"][0] < layer["stock"][0] < layer["stock"][-1]


@pytest.mark.full
@needs_torch_npu
def test_the_peak_of_the_loss(recorded):
    stock, ours = recorded[3]
    assert ours < 0.3 * stock


@pytest.mark.release
def test_preflight_finds_nothing(tmp_path):
    result, report = preflight(tmp_path, "-m", "tests.optimize.test_on_the_device")
    assert report["status"] == 0, result.stderr
    assert of_kind(report["findings"], "cpu_fallback") == []
    assert [each for each in report["findings"] if each["severity"] == "error"] == []


if __name__ == "__main__":
    npu_strategy.optimize(nn.Identity())
    for each in (*CASES.values(), loss_in_parts):
        each()
