"""Ten times the work, beside ten runs of the usual work; and 16 devices beside 4."""

import gc
from collections.abc import Callable, Iterator

import torch

import npu_strategy
from benchmarks.data_parallel import check_against_one_device, stack_of_layers, stepper
from benchmarks.harness import Figure, devices, race, seconds
from benchmarks.send import Receiver, ones
from npu_strategy import memory

Step = Callable[[], None]


def training(count: int, tensors: int = 200, rows: int = 32, width: int = 16) -> tuple[Step, int]:
    """A step on `count` devices, and the most device memory that it has taken."""
    indices = devices(count)
    batch = torch.randn(rows, width, device="npu:0")
    plain, other = (stack_of_layers(tensors // 2, width).to("npu:0") for _ in range(2))
    check_against_one_device([plain, npu_strategy.DataParallel(other, indices)], batch)

    def allocated(moment: str) -> int:
        return sum(memory.stats(index)[f"allocated_bytes.all.{moment}"] for index in indices)

    gc.collect()
    for index in indices:
        memory.reset_peaks(index)
    before = allocated("current")
    model = stack_of_layers(tensors // 2, width).to("npu:0")
    step = stepper(npu_strategy.DataParallel(model, indices), batch)
    step()
    return step, allocated("peak") - before


def compare(
    case: str, factor: int, usual: tuple[Step, int], large: tuple[Step, int]
) -> Iterator[Figure]:
    times = race({"usual": usual[0], "large": large[0]}, rounds=16)
    peer = f"{factor} times the usual"
    yield Figure(f"{case}: time", peer, times["large"], factor * times["usual"], 1)
    yield Figure(f"{case}: memory", peer, large[1], factor * usual[1], 1, "B")


def repetition(case: str, call: Callable[[], object], usual: int) -> Figure:
    call()
    times = [seconds(call) for _ in range(10 * usual)]
    return Figure(case, f"10 times the first {usual:,}", sum(times), 10 * sum(times[:usual]), 1)


def measure() -> Iterator[Figure]:
    torch.set_num_threads(1)
    yield from compare("2,000 tensors", 10, training(2), training(2, tensors=2000))
    batches = (training(2, tensors=4, rows=rows, width=256) for rows in (1024, 10240))
    yield from compare("a 10 MiB batch", 10, *batches)
    yield repetition("5,000 steps", training(2, tensors=8)[0], 500)
    receiver, tensor = Receiver(), ones(4096)
    assert receiver.round_trip(tensor, check=True) == 1
    yield repetition("10,000 sends", lambda: receiver.round_trip(tensor), 1000)
    yield from compare("16 devices", 4, training(4, 40), training(16, 40, rows=128))
