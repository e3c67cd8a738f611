"""The NPU accelerator, strategies and precision plug-ins for `lightning.fabric`."""

from npu_strategy import lightning

TYPE_CHECKING = False
if TYPE_CHECKING:
    from npu_strategy.lightning._fabric.classes import *  # noqa: F403

lightning.load(__name__)
