"""Fabric's `npu_ddp`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from npu_strategy.lightning import _checkpoint

from ._upstream import lf
from .multi_process import MultiProcessStrategy


class NPUDDPStrategy(MultiProcessStrategy, lf.strategies.DDPStrategy):
    """One process and one copy of the model per NPU. It takes `DDPStrategy`'s arguments."""

    def setup_module(self, module: Module) -> DistributedDataParallel:
        return DistributedDataParallel(
            module=module, device_ids=[self.root_device.index], **self._ddp_kwargs
        )

    def save_checkpoint(
        self,
        path: str | Path,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        state = self._convert_stateful_objects_in_state(state, filter=filter or {})
        if self.is_global_zero:
            super().save_checkpoint(path, _checkpoint.on_cpu(state), storage_options)
