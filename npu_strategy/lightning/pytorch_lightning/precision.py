"""The Trainer's `precision="16-mixed"` and `"bf16-mixed"` on NPUs."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import Any, Literal

from npu_strategy.lightning._precision import default_scaler, insist_on, scaler_state

from ._upstream import pl

# Lightning files the scaler's state under the plug-in's class name. Using the stock name lets a
# checkpoint move between NPUs and GPUs.
_STOCK_KEY = "MixedPrecision"


class NPUMixedPrecision(pl.plugins.MixedPrecision):
    """Autocast on the NPU. `scaler` replaces the default `torch.npu.amp.GradScaler` for fp16."""

    def __init__(self, precision: Literal["16-mixed", "bf16-mixed"], scaler: Any = None) -> None:
        super().__init__(precision, "npu", scaler or default_scaler(precision))

    @contextmanager
    def forward_context(self) -> Generator[None, None, None]:
        with insist_on(super().forward_context(), self.precision):
            yield

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(scaler_state(state_dict))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if type(self).__qualname__ in checkpoint:
            checkpoint[_STOCK_KEY] = checkpoint.pop(type(self).__qualname__)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if _STOCK_KEY in checkpoint:
            self.load_state_dict(checkpoint[_STOCK_KEY])
