"""The vendor lane: the unmodified torch_npu, with the simulator's operators under it."""

import torch

from npu_strategy import _build
from npu_strategy._sim import decompositions, libraries


def install_simulated_kernels() -> None:
    libraries.register(_build.load(libraries.vendor_kernels()))
    decompositions.register()
    # torch_npu's own code, such as its process group, casts through these.
    decompositions.implement("npu::_npu_dtype_cast", _cast)
    decompositions.implement("npu::npu_dtype_cast", _cast)


def _cast(tensor: torch.Tensor, dtype: torch.dtype, input_dtype: int | None = None) -> torch.Tensor:
    if input_dtype is not None or not isinstance(dtype, torch.dtype):
        raise NotImplementedError(
            "npu_dtype_cast with Ascend's own type numbers exists only on Ascend hardware."
        )
    return torch.empty_like(tensor, dtype=dtype).copy_(tensor)
