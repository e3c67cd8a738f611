"""What the oldest or the newest supported frameworks lack."""

from importlib import metadata

import pytest
import torch
from packaging.version import Version


def is_older(distribution, version):
    return Version(metadata.version(distribution)) < Version(version)


def torchscript():
    """Returns `torch.jit`, or skips the test where it cannot script or trace, as in torch 2.16."""
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit


needs_torchs_pickling = pytest.mark.skipif(
    torch.Tensor.__reduce_ex__.__module__.startswith("torch_npu"),
    reason="this torch_npu pickles a copy of each tensor, and forgets its device",
)
