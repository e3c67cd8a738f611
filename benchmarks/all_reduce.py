"""All-reduce between processes: `hccl` on NPU tensors, beside gloo on CPU tensors."""

import os
import tempfile
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import torch.multiprocessing

from benchmarks.harness import Figure, devices, processes, race

# Bytes, how many calls make one sample, and the target for two ranks.
SIZES = {"4 KiB": (4 << 10, 50, 10), "1 MiB": (1 << 20, 10, 3), "64 MiB": (64 << 20, 1, 3)}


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


def run_rank(rank: int, ranks: int, meeting_place: str, figures) -> None:
    torch.set_num_threads(1)
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{meeting_place}", rank=rank, world_size=ranks)
    gloo = dist.new_group(backend="gloo")
    for label, (size, calls, target) in SIZES.items():
        contenders = {
            "hccl": contender(torch.empty(size // 4, device="npu"), calls, None),
            "gloo": contender(torch.empty(size // 4), calls, gloo),
        }
        ours, theirs = (time / calls for time in race(contenders, rounds=16, warm_up=2).values())
        if rank == 0:
            case = f"{label}, {ranks} ranks"
            figures.put(Figure(case, "gloo", ours, theirs, target if ranks == 2 else None))
    dist.destroy_process_group()


def measure() -> Iterator[Figure]:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    figures = processes.SimpleQueue()
    for ranks in (2, 4):
        devices(ranks)
        with tempfile.TemporaryDirectory() as directory:
            arguments = (ranks, f"{directory}/store", figures)
            torch.multiprocessing.start_processes(
                run_rank, arguments, ranks, start_method="forkserver"
            )
        yield from (figures.get() for _ in SIZES)
