"""The public classes, and the names under which Fabric finds them."""

from npu_strategy.lightning._distributed import DDP_VARIANTS
from npu_strategy.lightning._patches import Integration

from ._upstream import lf
from .accelerator import NPUAccelerator
from .data_parallel import NPUDataParallelStrategy
from .ddp import NPUDDPStrategy
from .precision import NPUMixedPrecision
from .sharded import NPUFSDPPrecision, NPUFSDPStrategy, NPUModelParallelStrategy
from .single_device import SingleNPUStrategy

__all__ = [
    "NPUAccelerator",
    "NPUDDPStrategy",
    "NPUDataParallelStrategy",
    "NPUFSDPPrecision",
    "NPUFSDPStrategy",
    "NPUMixedPrecision",
    "NPUModelParallelStrategy",
    "SingleNPUStrategy",
]

if "npu" not in lf.accelerators.ACCELERATOR_REGISTRY:
    lf.accelerators.ACCELERATOR_REGISTRY.register("npu", NPUAccelerator, "Huawei Ascend NPUs")

_register = lf.strategies.STRATEGY_REGISTRY.register
_register("npu_dp", NPUDataParallelStrategy, "One process; each call is split over NPUs")
_register("npu_fsdp", NPUFSDPStrategy, "One process per NPU; the model is sharded")
for _name, _arguments in DDP_VARIANTS.items():
    _register(_name, NPUDDPStrategy, "One process and one model per NPU", **_arguments)

Integration(
    namespace=lf.__name__,
    accelerator=NPUAccelerator,
    mixed_precision=NPUMixedPrecision,
    single_device=SingleNPUStrategy,
    replacements={
        lf.strategies.DataParallelStrategy: NPUDataParallelStrategy,
        lf.strategies.DDPStrategy: NPUDDPStrategy,
        lf.strategies.FSDPStrategy: NPUFSDPStrategy,
        lf.strategies.ModelParallelStrategy: NPUModelParallelStrategy,
        lf.strategies.SingleDeviceStrategy: SingleNPUStrategy,
    },
).install()
