"""A training step with the engine of `npu_dp`."""

import copy
import os
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import npu_strategy
from benchmarks.harness import Figure, devices, race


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


def stepper_without_an_engine(plain: nn.Module, batch: Tensor, count: int) -> Callable[[], None]:
    """Launch only the operators of a data-parallel step, from one thread, and transfer nothing.

    Each device keeps a model and a piece of the batch, so this trains nothing. It is what a step
    would cost if the engine and its transfers were free.
    """
    models = [copy.deepcopy(plain).to(f"npu:{index}") for index in devices(count)]
    pieces = [piece.to(f"npu:{index}") for index, piece in enumerate(batch.chunk(count))]
    weights = [weight for model in models for weight in model.parameters()]
    optimizer = torch.optim.SGD(models[0].parameters(), lr=1e-2, foreach=True)

    def step() -> None:
        for weight in weights:
            weight.grad = None
        losses = []
        for model, piece in zip(models, pieces, strict=True):
            with torch.npu.device(piece.device):
                losses.append(model(piece).square().mean())
        torch.autograd.backward(losses)
        optimizer.step()
        torch.npu.current_stream(batch.device).synchronize()

    return step


def check_against_one_device(models: list[nn.Module], batch: Tensor) -> None:
    for model in models:
        stepper(model, batch)()
    expected, *others = ([p.grad.cpu() for p in model.parameters()] for model in models)
    for found in others:
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


def tiny_transformer() -> nn.Module:
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True) for _ in range(6))
    return nn.Sequential(*layers, nn.Linear(32, 4))


def overhead(
    case: str, plain: nn.Module, batch: Tensor, count: int, target: float | None
) -> Iterator[Figure]:
    models = {
        "one device": plain.to("npu:0"),
        "torch.nn.DataParallel": nn.DataParallel(copy.deepcopy(plain), devices(count)),
        "npu_strategy.DataParallel": npu_strategy.DataParallel(
            copy.deepcopy(plain), devices(count)
        ),
    }
    check_against_one_device(list(models.values()), batch)
    steps = {name: stepper(model, batch) for name, model in models.items()}
    steps["no engine"] = stepper_without_an_engine(plain, batch, count)
    one, stock, ours, bare = race(steps, rounds=60).values()
    yield Figure(f"{case}, {count} devices", "torch.nn.DataParallel", ours, stock, target)
    yield Figure(f"{case}, {count} devices", "one device", ours, one)
    yield Figure(f"{case}, {count} devices", "its operators alone", ours, bare)


def compute_bound(count: int) -> Figure:
    """In CPU time, since the simulated devices share this machine's cores."""
    plain = stack_of_layers(4, 512).to("npu:0")
    batch = torch.randn(4096, 512, device="npu:0")
    ours = npu_strategy.DataParallel(copy.deepcopy(plain), devices(count))
    check_against_one_device([plain, ours], batch)
    steps = {"ours": stepper(ours, batch), "theirs": stepper(plain, batch)}
    times = race(steps, clock=time.process_time)
    return Figure(
        f"compute-bound, {count} devices, CPU time", "one device", **times, target=1 / 1.1
    )


def measure() -> Iterator[Figure]:
    # With torch_npu's task queue, the stock class fails at random: see docs/data-parallel.md.
    os.environ["TASK_QUEUE_ENABLE"] = "0"
    devices(2)
    torch.set_num_threads(1)
    rows, sequences = torch.randn(32, 16, device="npu:0"), torch.randn(8, 8, 32, device="npu:0")
    for count, target, for_transformer in ((2, None, None), (4, 1.8, 1.5)):
        yield from overhead("200 tiny tensors", stack_of_layers(100, 16), rows, count, target)
        yield from overhead(
            "tiny transformer", tiny_transformer(), sequences, count, for_transformer
        )
        yield compute_bound(count)
