"""What a job of one process per device needs from its environment, whoever launched it."""

from __future__ import annotations

import functools
import math
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from npu_strategy.runtime import startup
from npu_strategy.runtime.diagnosis import Lane

_DEFAULT_TIMEOUT = timedelta(minutes=30)  # torch's
_SHARDED_SCALER = "torch.distributed.fsdp.sharded_grad_scaler"
LONGEST_SECONDS = 2**31 - 1
HCCL_VARIABLES = ("HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT", "HCCL_HOST_SOCKET_PORT_RANGE")


def prepare_hccl(timeout: timedelta | None, *, one_host: bool) -> timedelta:
    """Fill in the `HCCL_VARIABLES` that the user left unset, and return the group's timeout.

    HCCL ignores the process group's timeout. Left alone, it gives up on a rank that is two minutes
    late, and two jobs on one host fight over its ports.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        _hide_earlier_attempts()
    seconds = math.ceil((timeout or _DEFAULT_TIMEOUT).total_seconds())
    os.environ.setdefault("HCCL_CONNECT_TIMEOUT", str(min(max(seconds, 120), 7200)))
    if one_host and "HCCL_IF_BASE_PORT" not in os.environ:
        os.environ.setdefault("HCCL_HOST_SOCKET_PORT_RANGE", "auto")
    execution = os.environ.setdefault("HCCL_EXEC_TIMEOUT", str(min(seconds, LONGEST_SECONDS)))
    if timeout in (None, _DEFAULT_TIMEOUT) and execution.isdecimal():
        # Or else the group's watchdog would cut a longer setting short. HCCL reads 0 as never.
        return max(_DEFAULT_TIMEOUT, timedelta(seconds=int(execution) or LONGEST_SECONDS))
    return timeout or _DEFAULT_TIMEOUT


@functools.cache
def _hide_earlier_attempts() -> None:
    """torchrun's store outlives a restart, and torch_npu would find a dead rank's address in it."""
    c10d = sys.modules["torch"].distributed.distributed_c10d
    stock = c10d.rendezvous

    @functools.wraps(stock)
    def rendezvous(*args: Any, **kwargs: Any) -> Iterator[tuple[Any, int, int]]:
        for store, rank, size in stock(*args, **kwargs):
            yield fresh_store(store, rank, size), rank, size

    c10d.rendezvous = rendezvous


def fresh_store(store: Any, rank: int, size: int) -> Any:
    """A part of `store` that no earlier group has used. Every rank must call this.

    Hosts count restarts differently, and any fixed key may be stale. So each rank leaves a random
    name, under which rank 0 answers with its own, until that rank confirms.
    """
    name = prefix = uuid.uuid4().hex
    if rank > 0:
        store.set(f"npu/asks/{rank}", name)
        prefix = store.get(f"npu/answer/{name}").decode()
        store.set(f"{prefix}/confirms/{rank}", "")
    pending = set(range(1, size)) if rank == 0 else set()
    deadline = time.monotonic() + store.timeout.total_seconds()
    while pending:
        for peer in sorted(pending):
            # In this order, because a rank that has confirmed may ask again, for another group.
            asker = store.get(f"npu/asks/{peer}").decode()
            if store.check([f"{prefix}/confirms/{peer}"]):
                pending.remove(peer)
            else:
                store.set(f"npu/answer/{asker}", prefix)
        if pending and time.monotonic() > deadline:
            raise TimeoutError(f"Ranks {sorted(pending)} did not join within {store.timeout}.")
        time.sleep(0.005)
    return sys.modules["torch"].distributed.PrefixStore(prefix, store)


def register_comm_hook(model: Any, state: object, hook: Callable[..., Any]) -> None:
    """Register a hook with a DDP model. By their names, torch refuses its bf16 hooks off GPUs."""
    if model.device_type == "npu" and hook.__name__.startswith("bf16_compress"):
        refused = hook

        def hook(state, bucket):  # type: ignore[no-untyped-def]  # DDP checks any annotations.
            return refused(state, bucket)

    model.register_comm_hook(state, hook)


def aim_sharded_scaler(module: str = _SHARDED_SCALER) -> None:
    """Make the NPU the default device of FSDP's gradient scaler, as importing torch_npu does.

    On its own default, CUDA, the scaler turns itself off, and fp16 gradients underflow.
    """
    if module in sys.modules and startup.lane() is Lane.BUILT_IN:
        construct = sys.modules[module].ShardedGradScaler.__init__
        construct.__defaults__ = tuple("npu" if d == "cuda" else d for d in construct.__defaults__)
