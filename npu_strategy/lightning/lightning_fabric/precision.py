"""Fabric's `precision="16-mixed"` and `"bf16-mixed"` on NPUs."""

from contextlib import AbstractContextManager
from typing import Any, Literal

from npu_strategy.lightning._precision import default_scaler, insist_on, scaler_state

from ._upstream import lf


class NPUMixedPrecision(lf.plugins.MixedPrecision):
    """Autocast on the NPU. `scaler` replaces the default `torch.npu.amp.GradScaler` for fp16."""

    def __init__(self, precision: Literal["16-mixed", "bf16-mixed"], scaler: Any = None) -> None:
        super().__init__(precision, "npu", scaler or default_scaler(precision))

    def forward_context(self) -> AbstractContextManager[None]:
        return insist_on(super().forward_context(), self.precision)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(scaler_state(state_dict))
