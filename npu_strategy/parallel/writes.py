"""Says which arguments a function may write to, from its name and its module.

A split tensor must be gathered for good before such a call, so this has to be known beforehand.
tests/parallel/test_torch_internals.py compares the answers with ATen's schemas.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from npu_strategy._tree import tensors_in

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}
# These write to other arguments than the first, or hand out memory that anyone may write to.
_ANYWHERE = """set_ batch_norm native_batch_norm instance_norm batch_norm_update_stats
    fused_moving_avg_obs_fake_quant rrelu_with_noise rrelu_with_noise_ data_ptr const_data_ptr
    storage untyped_storage __dlpack__ record_stream is_set_to"""
# Other functions whose names begin with an underscore may write to anything, but these only read.
_READING = "_weight_norm _weight_norm_interface"
# These change what their first argument is, and not its values.
_RESHAPING = """as_strided_ detach_ rename_ resize_ resize_as_ share_memory_ squeeze_ swapaxes_
    swapdims_ t_ transpose_ unsqueeze_"""
_FLAGS = ("grad", "requires_grad")


def is_in_place(name: str) -> bool:
    """Say whether a function of this name writes to its first argument, as `add_` does."""
    is_spelled_so = name.endswith("_") and not name.endswith("__")
    return name in _IN_PLACE or (is_spelled_so and name != "requires_grad_")


@functools.lru_cache(4096)
def _writes_to(func: Any) -> Literal["any", "first", "out"]:
    """Say which arguments a function may write to: any, the first, or only `out`.

    The name says so for torch's public functions. Any other function may write to anything.
    """
    name = func.__name__
    if name in ("__get__", "__set__", "__delete__"):
        return "any" if name == "__set__" and func.__self__.__name__ not in _FLAGS else "out"
    module = f"{getattr(getattr(func, '__objclass__', func), '__module__', None)}."
    if not module.startswith("torch.") or module.startswith(("torch._ops", "torch.distributed")):
        return "any"
    is_private = name.startswith("_") and not name.endswith("__")
    if name in _ANYWHERE.split() or (is_private and name not in _READING.split()):
        return "any"
    return "first" if is_in_place(name) else "out"


def writes_values_only(func: Any) -> bool:
    """Say whether a function is known to change nothing but the values of what it writes to."""
    is_script = isinstance(func, (torch.ScriptFunction, torch.ScriptMethod))
    return not is_script and _writes_to(func) != "any" and func.__name__ not in _RESHAPING.split()


def renormalises(kwargs: Mapping[str, Any]) -> bool:
    """Say whether a look-up with these keywords writes to its table."""
    return kwargs.get("max_norm") is not None


def written(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """List the tensors that this call may write to."""
    is_script = isinstance(func, (torch.ScriptFunction, torch.ScriptMethod))
    target = "any" if is_script or renormalises(kwargs) else _writes_to(func)
    if target == "any":
        return tensors_in((args, kwargs))
    if target == "first" or kwargs.get("inplace"):
        return tensors_in(args[0] if args else kwargs)
    return tensors_in(kwargs["out"]) if "out" in kwargs else []
