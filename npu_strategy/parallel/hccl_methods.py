"""Gives split tensors real memory where torch_npu calls its process group without the dispatcher.

Its `gather`, its `batch_isend_irecv` and its uneven collectives do so, and neither a step's mode
nor the kernels of `uncounted_writes.py` see those calls. A row can go once its caller here uses an
operator:
https://github.com/Ascend/pytorch/blob/master/torch_npu/distributed/distributed_c10d.py
"""

from typing import Any

from npu_strategy._applier import Patch, Stock, Table
from npu_strategy._tree import map_tensors, tensors_in
from npu_strategy.parallel import aliases
from npu_strategy.parallel.split import make_whole
from npu_strategy.parallel.torch_internals import HCCL_GROUPS_MODULE

# Each of these takes its results first.
_COLLECTIVES = (
    "allgather gather alltoallvc all_gather_into_tensor_uneven reduce_scatter_tensor_uneven"
)


def _collective(stock: Stock, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a collective on whole tensors, and report its write."""
    args, kwargs = map_tensors(make_whole, (args, kwargs))
    try:
        return stock(group, *args, **kwargs)
    finally:
        aliases.note_writes(tensors_in(args[0] if args else kwargs))


def _send_and_receive(stock: Stock, group: Any, kinds: list[str], tensors: Any, ranks: Any) -> Any:
    """Run a batch of sends and receives on whole tensors, and report the receives as writes."""
    tensors = map_tensors(make_whole, tensors)
    try:
        return stock(group, kinds, tensors, ranks)
    finally:
        pairs = zip(kinds, tensors, strict=False)
        aliases.note_writes(tensor for kind, tensor in pairs if kind == "irecv")


TABLE = Table(
    "torch_npu",
    [
        *(
            Patch(HCCL_GROUPS_MODULE, f"ProcessGroupHCCL.{name}", _collective)
            for name in _COLLECTIVES.split()
        ),
        Patch(HCCL_GROUPS_MODULE, "ProcessGroupHCCL.batch_isend_irecv", _send_and_receive),
    ],
)
