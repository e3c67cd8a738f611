"""The Trainer's `npu_fsdp`, and its strategy for FSDP2 and tensor parallelism."""

from contextlib import AbstractContextManager
from typing import Any

from npu_strategy.lightning._distributed import (
    autocast_for,
    mesh_on_npus,
    refuse_fp16_mixed,
)
from npu_strategy.lightning._precision import scaler_state

from ._upstream import pl
from .multi_process import MultiProcessStrategy


class NPUFSDPPrecision(pl.plugins.FSDPPrecision):
    """FSDP's precision, with autocast on the NPU."""

    def forward_context(self) -> AbstractContextManager[Any]:
        return autocast_for(self.precision) or super().forward_context()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(scaler_state(state_dict))


class NPUFSDPStrategy(MultiProcessStrategy, pl.strategies.FSDPStrategy):
    """Shards the model over NPUs. It takes `FSDPStrategy`'s arguments."""

    strategy_name = "npu_fsdp"

    def setup_environment(self) -> None:
        with mesh_on_npus(self.kwargs):
            super().setup_environment()

    def _npu_precision(self, name: Any) -> NPUFSDPPrecision:
        return NPUFSDPPrecision(name)


class NPUModelParallelStrategy(MultiProcessStrategy, pl.strategies.ModelParallelStrategy):
    """FSDP2 and tensor parallelism on NPUs. It takes `ModelParallelStrategy`'s arguments."""

    def _npu_precision(self, name: str) -> None:
        refuse_fp16_mixed(name)
