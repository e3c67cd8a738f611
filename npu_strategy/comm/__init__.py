"""Collectives between the NPUs of one process, with the signatures of ``torch.nn.parallel.comm``.

Each call is ordered with the current stream of every device that it touches. None of them is
differentiable.
"""

from npu_strategy.comm._broadcast import broadcast, broadcast_coalesced
from npu_strategy.comm._pieces import gather, scatter
from npu_strategy.comm._plan import Plan
from npu_strategy.comm._reduce import reduce_add, reduce_add_coalesced
from npu_strategy.comm._transport import transport

__all__ = [
    "Plan",
    "broadcast",
    "broadcast_coalesced",
    "gather",
    "reduce_add",
    "reduce_add_coalesced",
    "scatter",
    "transport",
]
