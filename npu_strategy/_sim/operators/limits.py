"""How an operator states the limits that op-plugin documents for the 910B family."""

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class LimitError(Exception):
    """Ascend would refuse the call. The kernel adds the operator's name and arguments."""


class ModeError(Exception):
    """Ascend may have what the call asks for, and the simulator does not."""


def require(holds: object, limit: str) -> None:
    if not holds:
        raise LimitError(limit)


def dtype_of(number: int | torch.dtype) -> torch.dtype | None:
    """Operators take torch's dtypes as integers, and Ascend's own from 256 on, which give None."""
    if isinstance(number, int) and number >= 256:
        return None
    dtype: torch.dtype = torch.ops.aten.empty([0], dtype=number, device="cpu").dtype
    return dtype


def require_floats(*tensors: Tensor) -> None:
    require(all(t.dtype in FLOATS for t in tensors), "it takes float16, bfloat16 or float32")
