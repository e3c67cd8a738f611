"""The Trainer's DeepSpeed strategy on NPUs."""

from npu_strategy.lightning._common.distributed import require_deepspeed_on_npus

from .distributed import MultiProcessStrategy
from .upstream import pl


class _OnAnyAccelerator(pl.strategies.DeepSpeedStrategy):
    def setup_environment(self) -> None:
        require_deepspeed_on_npus()
        # All that the stock method adds to its parent's is a refusal of anything but CUDA.
        super(pl.strategies.DeepSpeedStrategy, self).setup_environment()


class NPUDeepSpeedStrategy(MultiProcessStrategy, _OnAnyAccelerator):
    """DeepSpeed's ZeRO on NPUs. It takes `DeepSpeedStrategy`'s arguments."""

    strategy_name = "npu_deepspeed"
