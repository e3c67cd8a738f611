"""What Fabric's DDP, FSDP and model-parallel strategies have in common."""

from typing import Any

from npu_strategy.lightning._distributed import OverHccl, reduce_without_average

from ._upstream import lf


class MultiProcessStrategy(OverHccl, lf.strategies.ParallelStrategy):
    _namespace = lf.__name__

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return reduce_without_average(super().all_reduce, tensor, group, reduce_op)  # type: ignore[safe-super]
