"""A training step under `npu_strategy.DataParallel`, against its peers.

NPU_STRATEGY_CONFIG=sim python -m benchmarks.data_parallel
"""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

import npu_strategy
from benchmarks.harness import keep_freed_memory, race, report
from npu_strategy import runtime

DEVICES = [0, 1]


def stack_of_layers(depth: int, width: int) -> nn.Module:
    torch.manual_seed(0)
    layers = [nn.Linear(width, width) for _ in range(depth)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)  # Keeps gradients from vanishing, so they can be checked.
    return nn.Sequential(*(module for layer in layers for module in (layer, nn.Tanh())))


def stepper(model: nn.Module, batch: Tensor) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2, foreach=True)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        torch.npu.current_stream(batch.device).synchronize()

    return step


def check_against_one_device(models: list[nn.Module], batch: Tensor) -> None:
    for model in models:
        stepper(model, batch)()
    expected, *others = ([p.grad.cpu() for p in model.parameters()] for model in models)
    for found in others:
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


def overhead() -> None:
    plain = stack_of_layers(100, 16).to("npu:0")
    batch = torch.randn(32, 16, device="npu:0")
    models = {
        "one device": plain,
        "torch.nn.DataParallel": nn.DataParallel(copy.deepcopy(plain), DEVICES),
        "npu_strategy.DataParallel": npu_strategy.DataParallel(copy.deepcopy(plain), DEVICES),
    }
    check_against_one_device(list(models.values()), batch)
    times = race({name: stepper(model, batch) for name, model in models.items()}, rounds=60)
    one, stock = times["one device"].median, times["torch.nn.DataParallel"].median
    rows = [
        (name, time, f"{time.median / one:.2f}x", f"{stock / time.median:.2f}x")
        for name, time in times.items()
    ]
    columns = ("", "Step", "Time over one device's", "Speed over torch.nn.DataParallel's")
    report("200 tiny tensors, 2 devices", columns, rows, runtime.describe())


def scaling() -> None:
    plain = stack_of_layers(4, 512)
    batch = torch.randn(4096, 512, device="npu:0")
    ours = npu_strategy.DataParallel(copy.deepcopy(plain), DEVICES)
    check_against_one_device([copy.deepcopy(plain).to("npu:0"), ours], batch)
    halves = [
        stepper(copy.deepcopy(plain).to(f"npu:{index}"), half.to(f"npu:{index}"))
        for index, half in zip(DEVICES, batch.chunk(2), strict=True)
    ]
    pools = [
        ThreadPoolExecutor(1, initializer=torch.npu.set_device, initargs=(i,)) for i in DEVICES
    ]

    def independently() -> None:
        for future in [pool.submit(half) for pool, half in zip(pools, halves, strict=True)]:
            future.result()

    times = race(
        {
            "two independent threads": independently,
            "npu_strategy.DataParallel": stepper(ours, batch),
        }
    )
    best = times["two independent threads"].median
    rows = [(name, time, f"{best / time.median:.0%}") for name, time in times.items()]
    title = "Compute-bound, 2 devices of one thread each"
    report(title, ("", "Step", "Throughput"), rows, runtime.describe())


def memory() -> None:
    model = npu_strategy.DataParallel(stack_of_layers(4, 64), DEVICES)
    step = stepper(model, torch.randn(32, 64, device="npu:0"))
    rows = []
    for count in range(1, 1001):
        step()
        if count in (10, 100, 1000):
            measures = (torch.npu.memory_allocated, torch.npu.memory_reserved)
            rows.append([count, *(measure(index) for measure in measures for index in DEVICES)])
    names = [f"{kind} on npu:{index}" for kind in ("Allocated", "Reserved") for index in DEVICES]
    report("Bytes of device memory", ("Steps", *names), rows, runtime.describe())


def main() -> None:
    keep_freed_memory()
    runtime.start()
    torch.set_num_threads(1)
    memory()
    overhead()
    scaling()


if __name__ == "__main__":
    main()
