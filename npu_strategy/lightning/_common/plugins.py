"""What the Trainer's accelerator and precision plug-ins have in common with Fabric's."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

import torch

from npu_strategy import _runtime


class AcceleratorMixin:
    """Lightning's `Accelerator` interface, for Ascend NPUs."""

    @staticmethod
    def name() -> str:
        return "npu"

    @staticmethod
    def is_available() -> bool:
        return _runtime.is_available()

    @staticmethod
    def auto_device_count() -> int:
        return _runtime.device_count()

    @staticmethod
    def parse_devices(devices: int | str | Sequence[int]) -> list[int]:
        """Read `devices` as Lightning does for GPUs: a count, -1, a list of ids, or "0,2"."""
        _runtime.require()
        available = _runtime.device_count()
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
        _runtime.require()
        # Before CANN 8.3, starting torch_npu with no device selected opens npu:0.
        _runtime.npu().set_device(device)
        _runtime.start()
        _runtime.open_device(_runtime.npu_index(device))
        _runtime.check_health()

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        from npu_strategy import memory

        return memory.stats(device)

    def teardown(self) -> None:
        check_results()
        _runtime.empty_cache()


def check_results() -> None:
    """Raise if a device has dropped work, unless another error is on its way to the user."""
    if sys.exc_info()[0] is None and _runtime.is_started():
        _runtime.check_health()


def _parse_text(devices: str) -> int | list[int] | None:
    """Read a count or a list of ids, and return None for any other text."""
    try:
        if "," in devices:
            return [int(part) for part in devices.split(",") if part.strip()]
        return int(devices)
    except ValueError:
        return None


class _Autocast:
    """Comes before a stock precision plug-in that autocasts, and may have a gradient scaler."""

    precision: Any

    @contextmanager
    def _checked(self, autocast: AbstractContextManager[Any]) -> Iterator[None]:
        """Enter `autocast`, and raise if it turns itself off, as on a chip without its dtype."""
        with autocast:
            if not torch.is_autocast_enabled("npu"):
                raise RuntimeError(
                    f"{_runtime.describe()} cannot compute in `precision={self.precision!r}`."
                    " Use '16-mixed' or '32-true'."
                )
            yield


class MixedPrecisionMixin(_Autocast):
    """Makes the stock `MixedPrecision` autocast on the NPU, and scale with the NPU's scaler."""

    def __init__(self, precision: Literal["16-mixed", "bf16-mixed"], scaler: Any = None) -> None:
        _runtime.require()
        if scaler is None and precision == "16-mixed":
            scaler = _runtime.npu().amp.GradScaler()
        super().__init__(precision, "npu", scaler)  # type: ignore[call-arg]

    def forward_context(self) -> Any:
        return self._checked(super().forward_context())  # type: ignore[misc]


class FSDPPrecisionMixin(_Autocast):
    """Makes the stock `FSDPPrecision` autocast on the NPU, and take a scaler of the user's."""

    def __init__(self, precision: Any, scaler: Any = None) -> None:
        if scaler is not None and precision != "16-mixed":
            raise ValueError(f"`precision={precision!r}` does not use a scaler. Leave it out.")
        _runtime.require()  # Attaching makes the NPU the default scaler's device.
        super().__init__(precision)  # type: ignore[call-arg]
        if scaler is not None:
            self.scaler = scaler

    def forward_context(self) -> AbstractContextManager[Any]:
        dtype = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}.get(self.precision)
        if dtype is None:
            return super().forward_context()  # type: ignore[misc,no-any-return]
        return self._checked(torch.autocast("npu", dtype))
