"""Restores the arguments that torch drops when it hands a call to a mode or a tensor subclass.

torch's Python functions pass their arguments to `handle_torch_function` by hand, and a few leave
one out. Under `npu_dp`, `loss_rows` or a default device, the call would then run without it.
Scripts import those functions by name, so the patch is on the helper that they look up at each
call. A row of `LOST` can go once its function passes that argument on:
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/functional.py
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/functional.py
"""

import sys
from typing import Any

from npu_strategy._applier import Patch, Stock, Table

#: For a module and a function in it, the argument that the function leaves out. A test compares
#: this with torch's source.
LOST = {("torch.nn.functional", "l1_loss"): "weight", ("torch.functional", "chain_matmul"): "out"}


def _hand_over(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """Hand a call over, with the argument that the calling function has left out."""
    # The function that is handed over says nothing, since a script may have replaced it.
    caller = sys._getframe(2)  # The applier's own frame lies between.
    name = LOST.get((caller.f_globals.get("__name__", ""), caller.f_code.co_name))
    # A mode that names each argument may not know this one, so it gets it only if it is set.
    if name is not None and (value := caller.f_locals.get(name)) is not None:
        kwargs[name] = value
    return stock(*args, **kwargs)


TABLE = Table(
    "torch",
    [
        Patch("torch.nn.functional", "handle_torch_function", _hand_over),
        Patch("torch.functional", "handle_torch_function", _hand_over),
    ],
)
