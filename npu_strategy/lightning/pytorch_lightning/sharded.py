"""The Trainer's `npu_fsdp`, and its strategy for FSDP2 and tensor parallelism."""

from typing import Any

from torch.nn import Module

from npu_strategy.lightning._sharding import ShardedPrecision, mesh_on_npus, refuse_fp16_mixed

from ._upstream import pl
from .multi_process import MultiProcessStrategy


class NPUFSDPPrecision(ShardedPrecision, pl.plugins.FSDPPrecision):
    """Autocast on the NPU under FSDP. `scaler` replaces the default `ShardedGradScaler`."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Under the stock class's name, the scaler's state moves between NPUs and GPUs.
        if type(self).__qualname__ in checkpoint:
            checkpoint["FSDPPrecision"] = checkpoint.pop(type(self).__qualname__)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "FSDPPrecision" in checkpoint:
            self.load_state_dict(checkpoint["FSDPPrecision"])


class NPUFSDPStrategy(MultiProcessStrategy, pl.strategies.FSDPStrategy):
    """Shards the model over NPUs. It takes `FSDPStrategy`'s arguments."""

    strategy_name = "npu_fsdp"
    _wrapper: Module | None = None

    def setup_environment(self) -> None:
        with mesh_on_npus(self.kwargs):
            super().setup_environment()

    def _setup_model(self, model: Module) -> Module:
        # Lightning would wrap the module again for `test` after `fit`, and so shard its shards.
        if self._wrapper is None or getattr(self._wrapper, "module", None) is not model:
            self._wrapper = super()._setup_model(model)
        # The end of a stage moves logged metrics to the CPU.
        pl.strategies.fsdp._move_torchmetrics_to_device(model, self.root_device)  # type: ignore[attr-defined]
        return self._wrapper

    def _npu_precision(self, name: Any) -> NPUFSDPPrecision:
        return NPUFSDPPrecision(name)


class NPUModelParallelStrategy(MultiProcessStrategy, pl.strategies.ModelParallelStrategy):
    """FSDP2 and tensor parallelism on NPUs. It takes `ModelParallelStrategy`'s arguments."""

    def _npu_precision(self, name: str) -> None:
        refuse_fp16_mixed(name)
