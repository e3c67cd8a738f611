"""Data parallelism in one process: a step runs once, on tensors that lie in pieces on the NPUs."""

import sys

from npu_strategy.parallel import module
from npu_strategy.parallel.engine import Engine, LossReduction, SplitBatch
from npu_strategy.parallel.module import DataParallel

__all__ = ["DataParallel", "Engine", "LossReduction", "SplitBatch"]

# A DataParallel that was pickled by 0.1.0 names this module.
sys.modules[f"{__name__}._module"] = module
