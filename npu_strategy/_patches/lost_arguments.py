"""Restores the arguments that torch drops when it hands a call to a mode or a tensor subclass.

torch's Python functions pass their arguments to `handle_torch_function` by hand, and a few leave
one out. Under `npu_dp`, `loss_rows` or a default device, the call would then run without it.
Scripts import those functions by name, so the patch is on the helper that they look up at each
call. A row of `LOST` can go once its function passes that argument on:
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/functional.py
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/functional.py
"""

import sys
import traceback
from typing import Any

from npu_strategy._applier import Patch, Stock, Table

#: For a function's name, the argument that it leaves out. A test compares this with torch's source.
LOST = {"l1_loss": "weight", "chain_matmul": "out"}


def _hand_over(stock: Stock, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Hand a call over, with the argument that its function has left out."""
    name = getattr(function, "__name__", "")  # A script may have put a `partial` in its place.
    if name in LOST:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next(frame for frame in frames if frame.f_code.co_name == name)
        # A mode that names each argument may not know this one, so it gets it only if it is set.
        if (value := caller.f_locals.get(LOST[name])) is not None:
            kwargs[LOST[name]] = value
    return stock(function, *args, **kwargs)


TABLE = Table(
    "torch",
    [
        Patch("torch.nn.functional", "handle_torch_function", _hand_over),
        Patch("torch.functional", "handle_torch_function", _hand_over),
    ],
)
