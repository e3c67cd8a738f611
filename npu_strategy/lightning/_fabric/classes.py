"""The public classes."""

from .data_parallel import NPUDataParallelStrategy
from .deepspeed import NPUDeepSpeedStrategy  # noqa: F401  (it takes the stock class's place)
from .distributed import NPUDDPStrategy, NPUFSDPStrategy, NPUModelParallelStrategy
from .plugins import NPUAccelerator, NPUFSDPPrecision, NPUMixedPrecision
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
