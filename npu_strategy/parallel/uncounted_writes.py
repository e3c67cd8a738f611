"""Notices the writes of operators that change no version counter, from any thread and at any time.

Those are torch's collectives, its fused optimizers and unscaling, and most of torch_npu's own
operators that write. Other operators count their writes in a kernel for the dispatch key
`ADInplaceOrView`. These have none, so each gets one here. It tells the watches of `aliases.py`, and
leaves the counters alone, since a backward pass that one device accepts must not be refused.
A collective's kernel also gathers the split tensors in its lists, which torch would overlook.

An operator drops out by itself once it has such a kernel of its own. torch makes those with
https://github.com/pytorch/pytorch/blob/v2.13.0/tools/autograd/gen_inplace_or_view_type.py.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from npu_strategy._tree import map_tensors, tensors_in
from npu_strategy.parallel import aliases, torch_internals
from npu_strategy.parallel.split import make_whole

_KEY = "ADInplaceOrView"
# torch takes a call's keys from its tensors, but not from those in a list of lists, as `all_gather`
# passes. In inference mode such a call may lack `_KEY`, so collectives use one that every call has.
_COLLECTIVES_KEY = "BackendSelect"
# The starts of the full names of the operators that may need a kernel.
_PREFIXES = (
    "c10d::",
    "npu::",
    "aten::_amp_foreach_non_finite_check_and_unscale_",
    *(f"aten::_fused_{name}_" for name in ("adagrad", "adam", "adamw", "sgd")),
)


def written_arguments(schema: torch.FunctionSchema) -> list[int]:
    """Return the positions of the arguments that an operator writes to.

    A collective's schema does not say so, but its name ends in an underscore and its results come
    first. Nor do torch_npu's optimizers say so of their `out`.
    """
    if schema.name.startswith("c10d::"):
        return [0] if schema.name.endswith("_") else []
    return [
        position
        for position, argument in enumerate(schema.arguments)
        if argument.name == "out" or (argument.alias_info and argument.alias_info.is_write)
    ]


def _kernel_for(operator: Any, positions: list[int], key: str) -> Callable[..., Any]:
    """Return a kernel that runs an operator, and reports a write to those of its arguments."""
    arguments = torch_internals.schema_of(operator).arguments
    names = [argument.name for argument in arguments]
    later_keys = torch_internals.keys_after(getattr(torch.DispatchKey, key))
    # torch does not look for subclasses in a list of lists. A split tensor there would reach the
    # collective with no memory, so it is gathered here.
    nested = [at for at, each in enumerate(arguments) if str(each.type) == "List[List[Tensor]]"]

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if nested:
            args = tuple(
                map_tensors(make_whole, value) if at in nested else value
                for at, value in enumerate(args)
            )
        given = dict(zip(names, args, strict=False)) | kwargs
        try:
            return operator.redispatch(keys & later_keys, *args, **kwargs)
        finally:
            aliases.note_writes(tensors_in([given.get(names[at]) for at in positions]))

    torch_internals.never_compile(kernel)
    return kernel


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    """Return the library that holds a namespace's kernels. The cache keeps them alive."""
    return torch.library.Library(namespace, "IMPL")


def install() -> None:
    """Give a kernel to each of those operators that has none yet."""
    for full_name in torch_internals.operator_names():
        key = _COLLECTIVES_KEY if full_name.startswith("c10d::") else _KEY
        if not full_name.startswith(_PREFIXES) or torch_internals.has_kernel(full_name, key):
            continue
        namespace, _, name = full_name.partition("::")
        name, _, overload = name.partition(".")
        overloads = getattr(getattr(torch.ops, namespace), name, None)
        # A name may have kernels and no schema, and then nothing can call it.
        operator = getattr(overloads, overload or "default", None)
        if operator and (positions := written_arguments(torch_internals.schema_of(operator))):
            kernel = _kernel_for(operator, positions, key)
            _library(namespace).impl(operator, kernel, key, with_keyset=True)
