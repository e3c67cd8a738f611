"""Data loaders whose batches arrive on the NPU."""

from npu_strategy.data._loader import DataLoader
from npu_strategy.data._shared import SharedLoader

__all__ = ["DataLoader", "SharedLoader"]
