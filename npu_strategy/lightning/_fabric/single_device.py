"""Fabric on one NPU, and the checkpoints of every strategy that runs in one process."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from npu_strategy import _runtime
from npu_strategy.lightning._common import checkpoints

from .upstream import lf


class SavesCpuTensors(lf.strategies.Strategy):
    """For a strategy whose first process holds the whole model."""

    def save_checkpoint(
        self,
        path: str | Path,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        state = self._convert_stateful_objects_in_state(state, filter=filter or {})
        if self.is_global_zero:
            super().save_checkpoint(path, checkpoints.on_cpu(state), storage_options)


class SingleNPUStrategy(SavesCpuTensors, lf.strategies.SingleDeviceStrategy):
    """Runs on one NPU. `strategy="auto"` chooses it when there is one device."""

    def __init__(self, device: torch.device | str | int = 0, **kwargs: Any) -> None:
        _runtime.require()
        super().__init__(f"npu:{device}" if isinstance(device, int) else device, **kwargs)
