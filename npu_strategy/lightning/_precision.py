"""What the Trainer's mixed precision and Fabric's have in common."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from npu_strategy import runtime
from npu_strategy.lightning._accelerator import npu


def default_scaler(precision: str) -> Any:
    """The NPU's own gradient scaler for fp16, and none for bf16."""
    runtime.require()
    return npu().amp.GradScaler() if precision == "16-mixed" else None


def scaler_state(state: dict[str, Any]) -> dict[str, Any]:
    """Complete a state saved on CUDA: torch_npu's scaler needs one more key."""
    return {"dynamic": True, **state} if state else state


@contextmanager
def insist_on(autocast: AbstractContextManager[Any], precision: str) -> Iterator[None]:
    """Enter `autocast`, which by itself would go on in float32 on a chip that lacks its dtype."""
    with autocast:
        if not torch.is_autocast_enabled("npu"):
            raise RuntimeError(
                f"{runtime.describe()} cannot compute in `precision={precision!r}`."
                " Use '16-mixed' or '32-true'."
            )
        yield
