"""The patches to torch, and what applies them when a process is attached."""

import functools
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from npu_strategy import _env, _runtime
from npu_strategy._applier import Patch, Stock, Table
from npu_strategy._backend import fresh_store
from npu_strategy._runtime import agreement, distributed, rank_table, roll_call


def install() -> None:
    """Make every patch that an attached process gets. After a failure it is called again."""
    from npu_strategy._patches import repairs, sharing

    TABLE.require()
    sharing.TABLE.require()
    if _runtime.torch_npu():
        from npu_strategy._patches import limit, transfer_to_npu

        limit.TABLE.require()
        transfer_to_npu.install()
    repairs.install()


def _meet(
    stock: Stock, url: str, rank: int = -1, world_size: int = -1, **kwargs: Any
) -> Iterator[Any]:
    """Prepare the store of a process group that Lightning or Accelerate is making."""
    if not distributed.has_hccl_defaults():
        found: Iterator[Any] = stock(url, rank, world_size, **kwargs)
        return found
    timeout = kwargs.pop("timeout", None) or distributed.DEFAULT_TIMEOUT
    connect = functools.partial(stock, url, **kwargs)
    try:
        return iter([_prepare_group(connect, url, rank, world_size, timeout)])
    except BaseException:
        # torch has numbered the group already, so this rank's next attempt would use other keys
        # than a rank's first. This can go when `init_process_group` undoes that after a failure:
        # https://github.com/pytorch/pytorch/blob/main/torch/distributed/distributed_c10d.py
        sys.modules["torch"].distributed.distributed_c10d._world.group_count = 0
        raise


def _prepare_group(
    connect: roll_call.Rendezvous, url: str, rank: int, size: int, timeout: timedelta
) -> tuple[Any, int, int]:
    """Give the group keys of its own in torchrun's store, and check that HCCL can start.

    That store outlives a restart, and torch_npu would read a dead rank's address from it. The fresh
    keys can go when torch_npu's differ between attempts:
    https://github.com/Ascend/pytorch/blob/master/torch_npu/csrc/distributed/ProcessGroupHCCL.cpp
    """
    # A group that the script makes itself may use gloo, or have members that know nothing of us.
    announced = distributed.take_announcement()
    # With shapes only, rank 0 runs alone.
    if _env.is_on(_env.SHAPES_ONLY):
        announced = None
    if announced and not announced.one_host:
        call = roll_call.begin(connect, url, rank, size, timeout)
        agreement.require(call, announced.device)
        return call.store, call.rank, call.size
    store, rank, size = next(connect(rank, size, timeout=timeout))
    if _env.is_on("TORCHELASTIC_USE_AGENT_STORE"):
        store = fresh_store(store, rank, size)
    if announced:
        agreement.require_fitting_table(size, rank_table.find())
    return store, rank, size


TABLE = Table("torch", [Patch("torch.distributed.distributed_c10d", "rendezvous", _meet)])
