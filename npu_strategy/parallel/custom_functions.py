"""Says whether a custom `autograd.Function` may be given split tensors, and guards what it gets.

Gathering its arguments is always right. Leaving them split is right too if its code calls only
torch, since every such call then meets a rule or is gathered, as in the rest of a step. Native code
that got a split tensor would raise an error. So the choice never changes a result.
"""

import dis
import functools
import inspect
import math
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from npu_strategy.parallel.split import Gathered, Wrapper, is_sharded, is_weight
from npu_strategy.parallel.torch_internals import base_of

# The packages whose custom functions call nothing but torch on an NPU.
_ONLY_TORCH_CALLS = ("torch.", "transformers.models.")
_MODULES = ("torch", "torch.nn.functional", "torch_npu", math.__name__)
_BUILT_INS = "abs all any bool enumerate float int isinstance len list max min range sum tuple zip"
# Through these attributes, code may reach native code that torch does not show to a step.
_WAYS_AROUND = {"Tensor", "apply", "classes", "contrib", "distributed", "jit", "library", "utils"}
# A function that calls this returns its very argument, which a wrapper for autograd would not be.
_WRITES_IN_PLACE = "mark_dirty"
_VALUES = (bool, int, float, str, torch.dtype, type(None))


def may_stay_split(cls: type, args: tuple[Any, ...]) -> bool:
    """Say whether a function's arguments need no gathering."""
    # One that is given a function is taken to run model code, as every kind of checkpointing does.
    if cls.__module__.startswith(_ONLY_TORCH_CALLS) or any(map(callable, args)):
        return True
    return all(map(_is_plain_argument, args)) and _calls_only_torch(cls)


def refuse_lost_gradients(cls: Any, args: tuple[Any, ...]) -> None:
    """Raise if a function may assign `grad` of a sharded weight, of which it gets only a copy."""
    if any(map(is_weight, args)) and _assigns_grad(cls):
        raise RuntimeError(
            f"npu_dp_sharded: {cls.__name__}.backward assigns a tensor's `grad`. It is given a "
            "gathered copy of a sharded weight, whose `grad` would be lost. Return the gradient "
            "from `backward` instead, or do not shard the weights."
        )


@functools.lru_cache(256)
def _assigns_grad(cls: Any) -> bool:
    """Say whether the code of a function's backward pass assigns to an attribute named `grad`."""
    backward = inspect.unwrap(cls.backward)
    code = dis.get_instructions(backward) if type(backward) is FunctionType else ()
    return any((each.opname, each.argval) == ("STORE_ATTR", "grad") for each in code)


def note_view_of_argument(output: Tensor, args: tuple[Any, ...]) -> None:
    """Mark a split output that is a view of an argument, as gradient reversal's is.

    A write to either would bypass the function's backward, which torch refuses. The mark makes
    such a write gather both, so that torch judges it as on one device.
    """
    if not isinstance(output, Wrapper) or isinstance(output, Gathered) or is_sharded(output):
        return
    if output.shared_data is None or (base_of(output) is base_of(output.pieces[0]) is None):
        return
    sharers = (x for x in args if isinstance(x, Wrapper) and x.shared_data is output.shared_data)
    output.viewed_argument = next(sharers, None)


def _is_plain_argument(value: Any) -> bool:
    """Say whether an argument has no methods but torch's and Python's own."""
    if type(value) in (list, tuple, torch.Size):
        return all(type(item) in _VALUES for item in value)
    if isinstance(value, Wrapper):
        return not is_sharded(value)
    return type(value) in (*_VALUES, Tensor, nn.Parameter)


@functools.lru_cache(256)
def _calls_only_torch(cls: type) -> bool:
    """Say whether the code of a function's two passes names nothing but torch and constants."""
    methods = [getattr(cls, name) for name in ("forward", "setup_context", "backward", "vjp")]
    return all(map(_names_only_torch, methods))


def _names_only_torch(function: Any) -> bool:
    if type(function) is not FunctionType:
        return False
    if function.__globals__.get("__package__") in ("torch.autograd", "torch.amp"):
        # It is the base class's method, or a decorator such as `once_differentiable`.
        return not hasattr(function, "__wrapped__") or _names_only_torch(function.__wrapped__)
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    if function.__closure__ or not all(type(value) in _VALUES for value in defaults):
        return False
    return _is_plain_code(function.__code__, function.__globals__)


def _is_plain_code(code: CodeType, names: dict[str, Any]) -> bool:
    """Say whether code and all that is nested in it, such as a comprehension, names only torch."""
    if any(name in _WAYS_AROUND or name.startswith("_") for name in code.co_names):
        return False
    if _WRITES_IN_PLACE in code.co_names:
        return False
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith("IMPORT"):
            return False
        if instruction.opname == "LOAD_GLOBAL" and not _is_plain_global(instruction.argval, names):
            return False
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return all(_is_plain_code(each, names) for each in nested)


def _is_plain_global(name: str, names: dict[str, Any]) -> bool:
    if name not in names:
        return name in _BUILT_INS.split()
    value = names[name]
    if isinstance(value, ModuleType):
        return value.__name__ in _MODULES
    # A name that holds None may be given an extension when that is first needed.
    return type(value) in _VALUES and value is not None
