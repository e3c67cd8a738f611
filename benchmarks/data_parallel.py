"""A training step on two devices with the engine of `npu_dp`."""

import copy
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

import npu_strategy
from benchmarks.harness import Figure, devices, race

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


def overhead() -> Iterator[Figure]:
    plain = stack_of_layers(100, 16).to("npu:0")
    batch = torch.randn(32, 16, device="npu:0")
    models = {
        "one device": plain,
        "torch.nn.DataParallel": nn.DataParallel(copy.deepcopy(plain), DEVICES),
        "npu_strategy.DataParallel": npu_strategy.DataParallel(copy.deepcopy(plain), DEVICES),
    }
    check_against_one_device(list(models.values()), batch)
    times = race({name: stepper(model, batch) for name, model in models.items()}, rounds=60)
    one, stock, ours = times.values()
    yield Figure("200 tiny tensors", "torch.nn.DataParallel", ours, stock, 1.5)
    yield Figure("200 tiny tensors", "one device", ours, one)


def throughput() -> Figure:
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

    times = race({"ours": stepper(ours, batch), "theirs": independently})
    return Figure("compute-bound", "two independent threads", **times, target=0.9)


def measure() -> Iterator[Figure]:
    devices(len(DEVICES))
    torch.set_num_threads(1)
    yield from overhead()
    yield throughput()
