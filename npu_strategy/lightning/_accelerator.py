"""What the Trainer's accelerator and Fabric's have in common."""

from collections.abc import Sequence
from typing import Any

import torch

from npu_strategy import runtime


def npu() -> Any:
    """`torch.npu`, which exists once `runtime.require()` has returned."""
    return torch.get_device_module("npu")


def empty_cache() -> None:
    """Return cached device memory, without starting a device for the purpose."""
    if npu().is_initialized():
        npu().empty_cache()


class AcceleratorMixin:
    """Lightning's `Accelerator` interface, for Ascend NPUs."""

    @staticmethod
    def name() -> str:
        return "npu"

    @staticmethod
    def is_available() -> bool:
        return runtime.is_available()

    @staticmethod
    def auto_device_count() -> int:
        return runtime.device_count()

    @staticmethod
    def parse_devices(devices: int | str | Sequence[int]) -> list[int]:
        """Read `devices` as Lightning does for GPUs: a count, -1, a list of ids, or "0,2"."""
        runtime.require()
        available = runtime.device_count()
        parsed = _parse_text(devices) if isinstance(devices, str) else devices
        if type(parsed) is int and parsed > available:
            raise ValueError(
                f"`devices={devices!r}` asks for {parsed} NPUs, and this process has {available}."
            )
        if type(parsed) is int:
            parsed = range(available if parsed == -1 else parsed)
        if not (isinstance(parsed, Sequence) and parsed and all(type(i) is int for i in parsed)):
            raise ValueError(
                f"`devices={devices!r}` does not select NPUs. Pass a count such as 2, -1 for all,"
                " or ids such as [0, 2] or '0,2'."
            )
        if len(set(parsed)) != len(parsed):
            raise ValueError(f"`devices={devices!r}` names an NPU twice.")
        if missing := [index for index in parsed if not 0 <= index < available]:
            raise ValueError(
                f"`devices={devices!r}` asks for NPU {missing[0]}, and this process has"
                f" {list(range(available))}. Ids count the visible devices from 0."
            )
        return list(parsed)

    @staticmethod
    def get_parallel_devices(devices: Sequence[int]) -> list[torch.device]:
        return [torch.device("npu", index) for index in devices]

    def setup_device(self, device: torch.device) -> None:
        if device.type != "npu":
            raise ValueError(
                f"The accelerator is the NPU, but the strategy's device is {device}. Leave out"
                " `strategy`, give it an NPU, or pass the `accelerator` that it is for."
            )
        runtime.start()
        npu().set_device(device)

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        return dict(npu().memory_stats(device))

    def teardown(self) -> None:
        empty_cache()


def _parse_text(devices: str) -> int | list[int] | None:
    try:
        if "," in devices:
            return [int(part) for part in devices.split(",") if part.strip()]
        return int(devices)
    except ValueError:
        return None
