"""The places where torch.distributed assumes a GPU."""

import sys
from collections.abc import Callable
from typing import Any

from npu_strategy.runtime import startup
from npu_strategy.runtime.diagnosis import Lane

_SHARDED_SCALER = "torch.distributed.fsdp.sharded_grad_scaler"


def register_comm_hook(model: Any, state: object, hook: Callable[..., Any]) -> None:
    """Register a hook with a DDP model. By their names, torch refuses its bf16 hooks off GPUs."""
    if model.device_type == "npu" and hook.__name__.startswith("bf16_compress"):
        refused = hook

        def hook(state, bucket):  # type: ignore[no-untyped-def]  # DDP checks any annotations.
            return refused(state, bucket)

    model.register_comm_hook(state, hook)


def aim_sharded_scaler(module: str = _SHARDED_SCALER) -> None:
    """Make the NPU the default device of FSDP's gradient scaler, as importing torch_npu does.

    On its own default, CUDA, the scaler turns itself off, and fp16 gradients underflow.
    """
    if module in sys.modules and startup.lane() is Lane.BUILT_IN:
        construct = sys.modules[module].ShardedGradScaler.__init__
        construct.__defaults__ = tuple("npu" if d == "cuda" else d for d in construct.__defaults__)
