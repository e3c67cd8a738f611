"""Scripts that import torch_npu's `transfer_to_npu`, after which "cuda" and "nccl" mean NPUs."""

import sys
import warnings


def is_imported() -> bool:
    return "torch_npu.contrib.transfer_to_npu" in sys.modules


def passes_for_a_gpu() -> bool:
    """Whether stock Lightning can start on it. It asks for a compute capability, and gets None
    unless the user has made one up."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sys.modules["torch"].cuda.get_device_capability() is not None


def translate(name: str) -> str:
    """What the name of a device or of a process group's backend means in this process."""
    return name.replace("nccl", "hccl").replace("cuda", "npu") if is_imported() else name
