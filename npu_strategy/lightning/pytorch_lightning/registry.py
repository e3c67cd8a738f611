"""The public classes, and the names under which the Trainer finds them."""

from npu_strategy.lightning._patches import Integration

from ._upstream import pl
from .accelerator import NPUAccelerator
from .data_parallel import NPUDataParallelStrategy
from .data_parallel_forward import NPUDataParallelForwardStrategy
from .precision import NPUMixedPrecision
from .single_device import SingleNPUStrategy

__all__ = [
    "NPUAccelerator",
    "NPUDataParallelForwardStrategy",
    "NPUDataParallelStrategy",
    "NPUMixedPrecision",
    "SingleNPUStrategy",
]

if "npu" not in pl.accelerators.AcceleratorRegistry:
    pl.accelerators.AcceleratorRegistry.register("npu", NPUAccelerator, "Huawei Ascend NPUs")

_register = pl.strategies.StrategyRegistry.register
_register("npu_dp", NPUDataParallelStrategy, "One process; each step is split over NPUs")
_register("npu_dp_forward", NPUDataParallelForwardStrategy, "One process; only forward is split")

Integration(
    namespace=pl.__name__,
    accelerator=NPUAccelerator,
    mixed_precision=NPUMixedPrecision,
    single_device=SingleNPUStrategy,
    replacements={
        pl.strategies.SingleDeviceStrategy: SingleNPUStrategy,
    },
).install()
