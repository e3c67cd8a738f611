"""broadcast_coalesced of 200 tensors to 4 devices, beside torch_npu's and beside memcpy."""

import ctypes
from collections.abc import Callable, Iterator

import torch

from benchmarks.harness import Figure, Unavailable, devices, race
from npu_strategy import _runtime, comm

TENSORS = 200


def checked_and_awaited(
    broadcast: Callable[[], list], values: torch.Tensor, indices: list[int]
) -> Callable[[], None]:
    for index, row in zip(indices, broadcast(), strict=True):
        assert {tensor.device for tensor in row} == {torch.device("npu", index)}
        assert torch.equal(torch.stack([tensor.cpu() for tensor in row]), values)
    streams = [_runtime.current_stream(index) for index in indices]

    def call() -> None:
        kept = broadcast()
        for stream in streams:
            stream.synchronize()
        del kept

    return call


def times_for(kib: int, indices: list[int]) -> dict[str, float]:
    values = torch.randn(TENSORS, kib * 256)
    tensors = [row.to("npu:0") for row in values]
    plan = comm.Plan(tensors, indices)
    broadcasts = {
        "ours": lambda: comm.broadcast_coalesced(tensors, indices),
        "plan": lambda: plan.broadcast(tensors),
    }
    if _runtime.torch_npu():
        broadcasts["theirs"] = lambda: torch.nn.parallel.comm.broadcast_coalesced(tensors, indices)

    # One thread delivers the same bytes: the whole list, to each of the other devices.
    copies = [torch.zeros_like(values) for _ in indices[1:]]

    def memcpy() -> None:
        for copy in copies:
            ctypes.memmove(copy.data_ptr(), values.data_ptr(), values.nbytes)

    contenders = {
        name: checked_and_awaited(broadcast, values, indices)
        for name, broadcast in broadcasts.items()
    }
    return race({**contenders, "memcpy": memcpy}, rounds=60)


def measure() -> Iterator[Figure]:
    indices = devices(4)
    times = {kib: times_for(kib, indices) for kib in (1, 256)}
    yield Figure(
        "256 KiB each, with a plan", "memcpy", times[256]["plan"], times[256]["memcpy"], 0.7
    )
    if not _runtime.torch_npu():
        raise Unavailable("the comparison with torch_npu needs torch-npu")
    for kib, time in times.items():
        yield Figure(f"{kib} KiB each", "torch_npu", time["ours"], time["theirs"], 1.5)
