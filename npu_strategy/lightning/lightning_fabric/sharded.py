"""Fabric's `npu_fsdp`, and its strategy for FSDP2 and tensor parallelism."""

from typing import Any

from npu_strategy.lightning._sharding import ShardedPrecision, mesh_on_npus, refuse_fp16_mixed

from ._upstream import lf
from .multi_process import MultiProcessStrategy


class NPUFSDPPrecision(ShardedPrecision, lf.plugins.FSDPPrecision):
    """Autocast on the NPU under FSDP. `scaler` replaces the default `ShardedGradScaler`."""


class NPUFSDPStrategy(MultiProcessStrategy, lf.strategies.FSDPStrategy):
    """Shards the model over NPUs. It takes `FSDPStrategy`'s arguments."""

    def setup_environment(self) -> None:
        with mesh_on_npus(self._fsdp_kwargs):
            super().setup_environment()

    def _npu_precision(self, name: Any) -> NPUFSDPPrecision:
        return NPUFSDPPrecision(name)


class NPUModelParallelStrategy(MultiProcessStrategy, lf.strategies.ModelParallelStrategy):
    """FSDP2 and tensor parallelism on NPUs. It takes `ModelParallelStrategy`'s arguments."""

    def _npu_precision(self, name: str) -> None:
        refuse_fp16_mixed(name)
