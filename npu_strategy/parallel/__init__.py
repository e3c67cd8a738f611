"""Data parallelism in one process: one thread and one copy of the weights for each NPU."""

from npu_strategy.parallel._module import DataParallel

__all__ = ["DataParallel"]
