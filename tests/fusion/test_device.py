"""Kernels on simulated devices."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from npu_strategy import _runtime
from tests.fusion.graphs import RandomKernel, assert_same, check_random_kernel, kernel_of
from tests.support.simulator import slow_copies

MATRIX = torch.ones(2, 2)


def normalize(k, x):
    return k.div(x, k.sum(x, [-1], True))


@pytest.mark.parametrize("batch", [pytest.param(0, marks=pytest.mark.smoke), 1, 2])
def test_random_graphs_match_the_reference(batch):
    for seed in range(1000 + batch * 60, 1060 + batch * 60):
        check_random_kernel(seed, f"npu:{batch}")


def test_the_torch_executor_is_the_default_where_the_host_cannot_reach_the_device(monkeypatch):
    as_on_ascend = dataclasses.replace(_runtime.capabilities(), host_kernels=False)
    monkeypatch.setattr(_runtime, "capabilities", lambda: as_on_ascend)
    monkeypatch.delattr(_runtime, "host_addresses")
    for seed in range(60):
        case = RandomKernel(seed)
        kernel = case.kernel()
        assert kernel.executor("npu:1") == "torch"
        assert_same(kernel(*case.inputs("npu:1")), kernel(*case.inputs()), f"seed {seed}")
    with pytest.raises(ValueError, match="runs on the CPU and on simulated devices"):
        kernel.using("vm")(*case.inputs("npu:1"))


def test_dvm_is_refused_on_the_simulator():
    with pytest.raises(ValueError, match="machine code for a real NPU"):
        kernel_of(normalize, MATRIX, executor="dvm")(MATRIX.to("npu"))


def test_only_a_cpu_scalar_may_come_from_another_device():
    scale = kernel_of(lambda k, x, factor: k.mul(x, factor), MATRIX, MATRIX[0, 0])
    result = scale(MATRIX.to("npu:2"), torch.tensor(3.0))
    assert result.device == torch.device("npu:2")
    assert_same(result, MATRIX * 3)
    for x, factor in [("npu:0", "npu:1"), ("cpu", "npu:1")]:
        with pytest.raises(ValueError, match=f"on {x} and {factor}; move them"):
            scale(MATRIX.to(x), torch.tensor(3.0).to(factor))


@pytest.mark.parametrize("device", ["npu:0", "npu:3"])
@pytest.mark.parametrize("side_stream", [False, True])
def test_a_kernel_waits_for_what_its_stream_holds(device, side_stream):
    double = kernel_of(lambda k, x: k.mul(x, 2), MATRIX)
    source, seen = torch.rand(64, 64).pin_memory(), torch.empty(64, 64).pin_memory()
    x, out = torch.zeros(64, 64, device=device), torch.zeros(64, 64, device=device)
    double(x)
    torch.npu.synchronize(device)
    stream = torch.npu.Stream(device) if side_stream else torch.npu.current_stream(device)
    with torch.npu.stream(stream), slow_copies(), torch.npu.device(0):
        seen.copy_(out, non_blocking=True)  # must not see the result
        x.copy_(source, non_blocking=True)
        double.run(x, out)
    stream.synchronize()
    assert_same((out, seen), (source * 2, torch.zeros(64, 64)))


def test_the_workspace_comes_from_the_device_allocator_and_goes_back():
    x = torch.rand(512, 512, device="npu:1")
    chain = kernel_of(lambda k, x: k.sum(k.matmul(k.exp(x), k.neg(x)), []), x)
    before = torch.npu.memory_allocated(1)
    torch.npu.reset_peak_memory_stats(1)
    result = chain(x)
    assert torch.npu.max_memory_allocated(1) - before >= 3 * x.nbytes
    assert torch.npu.memory_allocated(1) - before < x.nbytes
    torch.testing.assert_close(result.cpu(), (x.cpu().exp() @ -x.cpu()).sum())


def test_eight_threads_share_a_dynamic_kernel_across_devices():
    kernel = kernel_of(normalize, MATRIX)
    start = threading.Barrier(8)

    def work(index):
        device = torch.device("npu", index % 4)
        start.wait()
        for step in range(20):
            x = torch.rand(1 + step % 5, 17 + 2500 * index + step)
            result = kernel(x.to(device))
            assert result.device == device
            torch.testing.assert_close(result.cpu() * x.sum(-1, keepdim=True), x)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
