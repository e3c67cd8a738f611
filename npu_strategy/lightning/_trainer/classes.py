"""The public classes."""

from .data_parallel import NPUDataParallelForwardStrategy, NPUDataParallelStrategy
from .deepspeed import NPUDeepSpeedStrategy  # noqa: F401  (it takes the stock class's place)
from .distributed import NPUDDPStrategy, NPUFSDPStrategy, NPUModelParallelStrategy
from .plugins import NPUAccelerator, NPUFSDPPrecision, NPUMixedPrecision
from .profiler import NPUProfiler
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
