"""Keeps a restarted job from reading what an earlier attempt left in the launcher's store."""

import logging
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any

_log = logging.getLogger("npu_strategy")
#: The seconds between two reports of the ranks that are late.
PATIENCE = 15.0


def wait_for_rank_0(store: Any, has_answered: Callable[[], object]) -> None:
    """Wait for as long as the store allows. Its own way of waiting would not heed Ctrl-C."""
    began = time.monotonic()
    while not has_answered():
        waited = time.monotonic() - began
        if waited > store.timeout.total_seconds():
            raise TimeoutError(
                f"The ranks did not meet within {store.timeout}. Rank 0 names those that are late."
            )
        # The pauses grow, so that the ranks of a large job do not keep the store busy.
        time.sleep(min(0.005 + waited / 4, 0.5))


def fresh_store(store: Any, rank: int, size: int) -> Any:
    """Return a part of `store` that no earlier group has used. Every rank must call this.

    Hosts count restarts differently, and any fixed key may be stale. So each rank leaves a random
    name, under which rank 0 answers with its own, until that rank confirms.
    """
    name = prefix = uuid.uuid4().hex
    if rank > 0:
        store.set(f"npu/asks/{rank}", name)
        wait_for_rank_0(store, lambda: store.check([f"npu/answer/{name}"]))
        prefix = store.get(f"npu/answer/{name}").decode()
        store.set(f"{prefix}/confirms/{rank}", "")
    pending = set(range(1, size)) if rank == 0 else set()
    deadline = time.monotonic() + store.timeout.total_seconds()
    next_report = time.monotonic() + PATIENCE
    while pending:
        for peer in sorted(pending):
            if not store.check([f"npu/asks/{peer}"]):
                continue
            # In this order, because a rank that has confirmed may ask again, for another group.
            asker = store.get(f"npu/asks/{peer}").decode()
            if store.check([f"{prefix}/confirms/{peer}"]):
                pending.remove(peer)
            else:
                store.set(f"npu/answer/{asker}", prefix)
        if pending and time.monotonic() > deadline:
            raise TimeoutError(f"Ranks {sorted(pending)} did not join within {store.timeout}.")
        if pending and time.monotonic() > next_report:
            _log.warning("Rank 0 is still waiting for ranks %s to join.", sorted(pending))
            next_report = time.monotonic() + PATIENCE
        time.sleep(0.005)
    return sys.modules["torch"].distributed.PrefixStore(prefix, store)
