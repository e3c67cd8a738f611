"""The public classes, and the names under which the Trainer finds them."""

from npu_strategy.lightning._distributed import DDP_VARIANTS
from npu_strategy.lightning._patches import Integration

from ._upstream import pl
from .accelerator import NPUAccelerator
from .data_parallel import NPUDataParallelForwardStrategy, NPUDataParallelStrategy
from .ddp import NPUDDPStrategy
from .precision import NPUMixedPrecision
from .profiler import NPUProfiler
from .sharded import NPUFSDPPrecision, NPUFSDPStrategy, NPUModelParallelStrategy
from .single_device import SingleNPUStrategy

__all__ = [
    "NPUAccelerator",
    "NPUDDPStrategy",
    "NPUDataParallelForwardStrategy",
    "NPUDataParallelStrategy",
    "NPUFSDPPrecision",
    "NPUFSDPStrategy",
    "NPUMixedPrecision",
    "NPUModelParallelStrategy",
    "NPUProfiler",
    "SingleNPUStrategy",
]

if "npu" not in pl.accelerators.AcceleratorRegistry:
    pl.accelerators.AcceleratorRegistry.register("npu", NPUAccelerator, "Huawei Ascend NPUs")

_register = pl.strategies.StrategyRegistry.register
_register("npu_dp", NPUDataParallelStrategy, "One process; each step is split over NPUs")
_register("npu_dp_forward", NPUDataParallelForwardStrategy, "The same as npu_dp")
_register("npu_fsdp", NPUFSDPStrategy, "One process per NPU; the model is sharded")
for _name, _arguments in DDP_VARIANTS.items():
    _register(_name, NPUDDPStrategy, "One process and one model per NPU", **_arguments)

Integration(
    namespace=pl.__name__,
    accelerator=NPUAccelerator,
    mixed_precision=NPUMixedPrecision,
    single_device=SingleNPUStrategy,
    replacements={
        pl.strategies.DDPStrategy: NPUDDPStrategy,
        pl.strategies.FSDPStrategy: NPUFSDPStrategy,
        pl.strategies.ModelParallelStrategy: NPUModelParallelStrategy,
        pl.strategies.SingleDeviceStrategy: SingleNPUStrategy,
    },
).install()
