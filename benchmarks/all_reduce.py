"""All-reduce between processes: `hccl` on NPU tensors against gloo on CPU tensors.

NPU_STRATEGY_CONFIG=sim python -m benchmarks.all_reduce [--ranks 2 4]
"""

import argparse
import os
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.multiprocessing

from benchmarks.harness import race, report
from npu_strategy import runtime

# Bytes, and how many calls make one sample.
SIZES = {"4 KiB": (4 << 10, 50), "1 MiB": (1 << 20, 10), "64 MiB": (64 << 20, 1)}


def contender(
    tensor: torch.Tensor, calls: int, group: dist.ProcessGroup | None
) -> Callable[[], None]:
    """Each call is waited for before the next, so this is latency and not a pipeline's rate."""
    wait = torch.npu.current_stream().synchronize if tensor.device.type == "npu" else lambda: None
    ranks = dist.get_world_size()
    tensor.fill_(dist.get_rank() + 1)
    dist.all_reduce(tensor, group=group)
    assert (tensor == ranks * (ranks + 1) / 2).all()
    tensor.zero_()

    def sample() -> None:
        for _ in range(calls):
            dist.all_reduce(tensor, group=group)
            wait()

    return sample


def measure(rank: int, ranks: int, meeting_place: str) -> None:
    torch.set_num_threads(1)
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{meeting_place}", rank=rank, world_size=ranks)
    gloo = dist.new_group(backend="gloo")
    rows = []
    for label, (size, calls) in SIZES.items():
        contenders = {
            "gloo": contender(torch.empty(size // 4), calls, gloo),
            "hccl": contender(torch.empty(size // 4, device="npu"), calls, None),
        }
        timings = race(contenders, rounds=15, warm_up=2)
        slow, fast = (timings[name].median / calls * 1e6 for name in contenders)
        rows.append([label, f"{slow:,.0f}", f"{fast:,.0f}", f"{slow / fast:.1f}x"])
    if rank == 0:
        columns = ["size", "gloo, median µs", "hccl, median µs", "speed-up"]
        report(f"all_reduce of float32, {ranks} ranks", columns, rows, on=runtime.describe())
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    runtime.require()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    for ranks in parser.parse_args().ranks:
        with tempfile.TemporaryDirectory() as directory:
            arguments = (ranks, f"{directory}/store")
            torch.multiprocessing.start_processes(measure, arguments, ranks, start_method="fork")


if __name__ == "__main__":
    main()
