"""The public classes, and the names under which Fabric finds them."""

from npu_strategy.lightning._patches import Integration

from ._upstream import lf
from .accelerator import NPUAccelerator
from .data_parallel import NPUDataParallelStrategy
from .precision import NPUMixedPrecision
from .single_device import SingleNPUStrategy

__all__ = [
    "NPUAccelerator",
    "NPUDataParallelStrategy",
    "NPUMixedPrecision",
    "SingleNPUStrategy",
]

if "npu" not in lf.accelerators.ACCELERATOR_REGISTRY:
    lf.accelerators.ACCELERATOR_REGISTRY.register("npu", NPUAccelerator, "Huawei Ascend NPUs")

_register = lf.strategies.STRATEGY_REGISTRY.register
_register("npu_dp", NPUDataParallelStrategy, "One process; each call is split over NPUs")

Integration(
    namespace=lf.__name__,
    accelerator=NPUAccelerator,
    mixed_precision=NPUMixedPrecision,
    single_device=SingleNPUStrategy,
    replacements={
        lf.strategies.DataParallelStrategy: NPUDataParallelStrategy,
        lf.strategies.SingleDeviceStrategy: SingleNPUStrategy,
    },
).install()
