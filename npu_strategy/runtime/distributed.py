"""What a job of one process per device needs from its environment, whoever launched it."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from npu_strategy.runtime import startup
from npu_strategy.runtime.diagnosis import Lane

_DEFAULT_TIMEOUT = timedelta(minutes=30)  # torch's
_SHARDED_SCALER = "torch.distributed.fsdp.sharded_grad_scaler"
LONGEST_SECONDS = 2**31 - 1
HCCL_VARIABLES = ("HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT", "HCCL_HOST_SOCKET_PORT_RANGE")


def prepare_hccl(timeout: timedelta | None, *, one_host: bool) -> timedelta:
    """Fill in the `HCCL_VARIABLES` that the user left unset, and return the group's timeout.

    HCCL ignores the process group's timeout. Left alone, it gives up on a rank that is two minutes
    late, and two jobs on one host fight over its ports.
    """
    seconds = math.ceil((timeout or _DEFAULT_TIMEOUT).total_seconds())
    os.environ.setdefault("HCCL_CONNECT_TIMEOUT", str(min(max(seconds, 120), 7200)))
    if one_host and "HCCL_IF_BASE_PORT" not in os.environ:
        os.environ.setdefault("HCCL_HOST_SOCKET_PORT_RANGE", "auto")
    execution = os.environ.setdefault("HCCL_EXEC_TIMEOUT", str(min(seconds, LONGEST_SECONDS)))
    if timeout in (None, _DEFAULT_TIMEOUT) and execution.isdecimal():
        # Or else the group's watchdog would cut a longer setting short. HCCL reads 0 as never.
        return max(_DEFAULT_TIMEOUT, timedelta(seconds=int(execution) or LONGEST_SECONDS))
    return timeout or _DEFAULT_TIMEOUT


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
