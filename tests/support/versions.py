"""What the oldest supported frameworks lack."""

from importlib import metadata

import pytest
import torch
from packaging.version import Version


def is_older(distribution, version):
    return Version(metadata.version(distribution)) < Version(version)


needs_torchs_pickling = pytest.mark.skipif(
    torch.Tensor.__reduce_ex__.__module__.startswith("torch_npu"),
    reason="this torch_npu pickles a copy of each tensor, and forgets its device",
)
