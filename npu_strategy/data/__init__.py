"""Data loaders whose batches arrive on the NPU."""

from npu_strategy import _moved
from npu_strategy.data.loader import DataLoader
from npu_strategy.data.shared import SharedLoader

__all__ = ["DataLoader", "SharedLoader"]

_moved.keep_names(__name__, _loader="loader", _ring="ring", _shared="shared")
