"""broadcast_coalesced of 200 tensors to 4 devices, against torch_npu's and against memcpy.

Run it as ``NPU_STRATEGY_CONFIG=sim python -m benchmarks.broadcast``. torch_npu's column needs
torch-npu installed.
"""

import ctypes

import torch

from benchmarks.harness import keep_freed_memory, race, report
from npu_strategy import comm, runtime
from npu_strategy.runtime import allocator

DEVICES = [0, 1, 2, 3]
TENSORS = 200


def measure(size: int) -> list[str]:
    values = torch.randn(TENSORS, size // 4)
    tensors = [row.to("npu:0") for row in values]
    plan = comm.Plan(tensors, DEVICES)
    broadcasts = {
        "ours": lambda: comm.broadcast_coalesced(tensors, DEVICES),
        "plan": lambda: plan.broadcast(tensors),
    }
    if allocator.has_torch_npu():
        broadcasts["torch_npu"] = lambda: torch.nn.parallel.comm.broadcast_coalesced(
            tensors, DEVICES
        )
    for broadcast in broadcasts.values():
        for device, row in zip(DEVICES, broadcast(), strict=True):
            assert {tensor.device for tensor in row} == {torch.device("npu", device)}
            assert torch.equal(torch.stack([tensor.cpu() for tensor in row]), values)

    streams = [runtime.current_stream(device) for device in DEVICES]

    def to_completion(broadcast):
        def call() -> None:
            kept = broadcast()
            for stream in streams:
                stream.synchronize()
            del kept

        return call

    # One thread delivers the same bytes: the whole list, to each of the other devices.
    copies = [torch.zeros_like(values) for _ in DEVICES[1:]]

    def memcpy() -> None:
        for copy in copies:
            ctypes.memmove(copy.data_ptr(), values.data_ptr(), values.nbytes)

    contenders = {name: to_completion(broadcast) for name, broadcast in broadcasts.items()}
    times = race({**contenders, "memcpy": memcpy}, rounds=60)
    ours, planned, peer = times["ours"], times["plan"], times.get("torch_npu")
    rate = len(copies) * values.nbytes / times["memcpy"].median / 1e9
    return [
        f"{size // 1024} KiB",
        str(peer or "not installed"),
        str(ours),
        f"{peer.median / ours.median:.2f}x" if peer else "",
        str(planned),
        f"{times['memcpy'].median / planned.median:.0%} of {rate:.1f} GB/s",
    ]


def main() -> None:
    keep_freed_memory()
    runtime.start()
    report(
        f"{TENSORS} tensors to {len(DEVICES)} devices",
        ["each", "torch_npu", "ours", "speed-up", "with a plan", "plan against memcpy"],
        [measure(size) for size in (1024, 256 * 1024)],
        on=runtime.describe(),
    )


if __name__ == "__main__":
    main()
