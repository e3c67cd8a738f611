"""Scripts that import torch_npu's `transfer_to_npu`, after which "cuda" and "nccl" mean NPUs."""

import functools
import os
import sys
from typing import Any

from npu_strategy import _triggers
from npu_strategy._applier import Patch, Stock, Table

MODULE = "torch_npu.contrib.transfer_to_npu"
_CAPABILITY = "TORCH_NPU_DEVICE_CAPABILITY"


def is_imported() -> bool:
    return MODULE in sys.modules


def passes_for_a_gpu() -> bool:
    """Whether the user has made up a compute capability, without which stock Lightning fails."""
    return bool(os.environ.get(_CAPABILITY))


def translate(name: str) -> str:
    """Return what the name of a device or of a process group's backend means in this process."""
    return name.replace("nccl", "hccl").replace("cuda", "npu") if is_imported() else name


def _default_capability(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Answer 8.0, the value that torch_npu suggests, where the user has made up no capability.

    torch_npu answers None, on which torch's `broadcast` fails. This can go when it has a default:
    https://github.com/Ascend/pytorch/blob/master/torch_npu/npu/__init__.py
    """
    return stock(*args, **kwargs) if os.environ.get(_CAPABILITY) else (8, 0)


def install() -> None:
    """Make the repairs once the script has imported the module, now or later."""
    _triggers.after_import(MODULE, _require_table)
    _triggers.after_import(MODULE, _restore_cache)
    _triggers.after_import(MODULE, _keep_stream_contexts_uncompiled)


def _restore_cache() -> None:
    """Cache the function that has replaced Inductor's `get_gpu_type`, as the original was.

    The first `torch.compile` clears that cache, and fails without one. This can go when the
    replacement has it:
    https://github.com/Ascend/pytorch/blob/master/torch_npu/contrib/transfer_to_npu.py
    """
    inductor: Any = sys.modules.get("torch._inductor.utils")
    if inductor and not hasattr(inductor.get_gpu_type, "cache_clear"):
        inductor.get_gpu_type = functools.cache(inductor.get_gpu_type)


def _keep_stream_contexts_uncompiled() -> None:
    """Keep Dynamo from compiling a method of torch_npu's `StreamContext` as a frame of its own.

    It does that when code that it skips, such as FSDP's, enters a stream. The class is now also
    `torch.cuda.StreamContext`, so Dynamo asks it for its stream before `__init__` has set one.
    This can go when torch_npu has Dynamo skip these frames, as it does skip CUDA's:
    https://github.com/Ascend/pytorch/blob/master/torch_npu/contrib/transfer_to_npu.py
    """
    from torch._dynamo.eval_frame import skip_code

    context = sys.modules["torch_npu.npu.utils"].StreamContext
    for method in (context.__init__, context.__enter__, context.__exit__):
        skip_code(method.__code__)


@functools.cache
def _require_table() -> None:
    # A table that is listed earlier would have `doctor` import the module.
    patch = Patch(MODULE, "torch.cuda.get_device_capability", _default_capability)
    Table("torch_npu", [patch]).require()
