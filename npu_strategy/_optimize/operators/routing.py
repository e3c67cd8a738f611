"""Offers the calls of an operator on an NPU to a function of ours, and replaces no kernel.

The function is registered for `BackendSelect`, the last dispatch key before a device's own. So
autograd, autocast and tensor subclasses have had their turn, and a call that the function declines
goes on to the kernel that it always had.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from npu_strategy import _runtime
from npu_strategy._backend import series

FLOATS = (torch.float16, torch.bfloat16, torch.float32)

# The last release of torch-npu of which we know what its kernels leave to the CPU. For a newer one,
# `test_the_host_no_longer_waits` shows under recorded kernels whether they still do.
_LAST_KNOWN = "2.14"
_REGISTRATION = re.compile(r"^PrivateUse1(?: \(inactive\))?: (.*?) ::", re.MULTILINE)

# Registrations last as long as their library.
_libraries: dict[str, torch.library.Library] = {}


def route(name: str, function: Callable[..., Any]) -> None:
    """Offer an operator's calls to `function`, which returns `NotImplemented` to decline one.

    Nothing happens if the operator does not exist, or has been routed already.
    """
    if name in _libraries or (operator := _find(name)) is None:
        return

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        below = keys.remove(DispatchKey.BackendSelect)
        with torch._C.DisableTorchFunction():
            if below.highestPriorityTypeId() == DispatchKey.PrivateUse1:
                with torch._C._DisableAutocast(), torch.no_grad():
                    found = function(*args, **kwargs)
                if found is not NotImplemented:
                    return found
            return operator.redispatch(below, *args, **kwargs)

    namespace, _, own_name = name.partition("::")
    _libraries[name] = library = torch.library.Library(namespace, "IMPL")
    library.impl(own_name, kernel, "BackendSelect", with_keyset=True)


def route_if_missing(name: str, function: Callable[..., Any]) -> None:
    """Route an operator, unless torch_npu has a kernel for it."""
    if not has_kernel(name):
        route(name, function)


def _find(name: str) -> Any:
    namespace, _, name = name.partition("::")
    name, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name, None), overload or "default", None)


@functools.cache
def has_kernel(name: str) -> bool:
    """Say whether torch_npu or another library has given the operator a kernel for NPUs."""
    # The simulator stands in for CANN's kernels and the CPU fallback alike, so it does not count.
    places = _REGISTRATION.findall(torch._C._dispatch_dump(name))
    return any("sim/torch/" not in place for place in places)


def is_known_release() -> bool:
    """Say whether we know which calls the installed torch_npu's kernels send to the CPU."""
    return series(torch.__version__) <= series(_LAST_KNOWN)


@functools.cache
def is_a2_or_later() -> bool:
    """Say whether the chips have the fused kernels that came with bfloat16, in the Atlas A2."""
    return bool(_runtime.npu().is_bf16_supported())


def are_alike(*tensors: Tensor, dtypes: tuple[torch.dtype, ...] = FLOATS) -> bool:
    """Say whether the tensors are on one device, and all have one of `dtypes`, the same."""
    return len({(t.device, t.dtype) for t in tensors}) == 1 and tensors[0].dtype in dtypes
