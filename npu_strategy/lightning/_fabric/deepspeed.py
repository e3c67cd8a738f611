"""Fabric's DeepSpeed strategy on NPUs."""

from npu_strategy.lightning._common.distributed import require_deepspeed_on_npus

from .distributed import MultiProcessStrategy
from .upstream import lf


class _OnAnyAccelerator(lf.strategies.DeepSpeedStrategy):
    def setup_environment(self) -> None:
        require_deepspeed_on_npus()
        # All that the stock method adds to its parent's is a refusal of anything but CUDA.
        super(lf.strategies.DeepSpeedStrategy, self).setup_environment()


class NPUDeepSpeedStrategy(MultiProcessStrategy, _OnAnyAccelerator):
    """DeepSpeed's ZeRO on NPUs. It takes `DeepSpeedStrategy`'s arguments."""
