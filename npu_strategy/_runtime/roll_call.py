"""Lets the ranks of several hosts exchange notes with rank 0, through their process group's store.

Rank 0 names the ranks that are late. A rank that has reached the store but leaves no mark in it
runs a release without this module, and the others then call the exchange off for all. The store's
work grows with the number of ranks, and it needs no `check`, which torch_npu's own store lacks.
"""

import itertools
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from npu_strategy import _env
from npu_strategy._backend import fresh_store, rendezvous
from npu_strategy.errors import ConfigError

_log = logging.getLogger("npu_strategy")

# A release that changes any note must change this, and is then taken for one that leaves no mark.
_KEYS = "npu/roll_call/1"
_POLL_SECONDS = 0.02
# How long rank 0, with which the store may end, waits for the others to read an error.
_LINGER_SECONDS = 5.0

#: torch's `rendezvous`, with its address bound. It takes a rank, a size and a timeout.
Rendezvous = Callable[..., Iterator[tuple[Any, int, int]]]


class CalledOffError(Exception):
    """A rank does not take part, so the job goes on without the exchange."""


@dataclass
class RollCall:
    """One rank's side of the exchanges that come before one process group."""

    #: The store for the process group.
    store: Any
    rank: int
    size: int
    host: str
    #: The launcher's whole store, of which `store` may be a part.
    _marks: Any
    #: Tells rank 0 whether every rank has reached the store, given how many have come again. It is
    #: None where nobody can tell.
    _has_everyone_connected: Callable[[int], bool] | None
    _prefix: str = field(init=False)

    def __post_init__(self) -> None:
        # One store may serve several groups in turn.
        self._prefix = f"{_KEYS}/{self.store.add(f'{_KEYS}/finished', 0)}"

    def exchange(
        self,
        step: str,
        note: Any,
        decide: Callable[[list[Any]], Any],
        *,
        is_last: bool = False,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Any:
        """Give rank 0 a note, and return what it makes of all the notes, in the order of ranks.

        Rank 0 calls `meanwhile` as it waits. Notes and answers are anything that JSON can hold.
        """
        key = f"{self._prefix}/{step}"
        is_decided = self._take_place(key)
        envelope = {"rank": self.rank, "size": self.size, "host": self.host, "note": note}
        self.store.set(f"{key}/{self.store.add(f'{key}/count', 1)}", json.dumps(envelope))
        if self.rank == 0:
            outcome = self._collect(key, is_decided, meanwhile)
            if "notes" in outcome:
                outcome = {"answer": decide(outcome["notes"])}
                if is_last:
                    self.store.add(f"{_KEYS}/finished", 1)
            self._publish(key, outcome)
        elif not self._has_rank_0_left_its_mark():
            self._publish(key, {"silent": [0]})
        rendezvous.wait_for_rank_0(self.store, is_decided)
        outcome = json.loads(self.store.get(f"{key}/outcome"))
        if "silent" in outcome:
            raise CalledOffError(outcome["silent"])
        if "conflict" in outcome:
            try:
                self.fail([outcome["conflict"]])
            finally:  # A notebook's traceback keeps the store for the next attempt.
                if self.rank == 0:
                    self.store.add(f"{_KEYS}/finished", 1)
        return outcome["answer"]

    def fail(self, lines: list[str]) -> None:
        """Raise the error that every rank has been told of, once the others have read it too."""
        key, deadline = f"{self._prefix}/read", time.monotonic() + _LINGER_SECONDS
        self.store.add(key, 1)
        while self.rank == 0 and self.store.add(key, 0) < self.size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        raise ConfigError(
            "\n- ".join(["The hosts of this job cannot start HCCL together:", *lines])
        )

    def _take_place(self, key: str) -> Callable[[], bool]:
        """Claim this rank's place in a step, and return what tells whether that step is decided.

        A rank may be interrupted and started again while the others wait. So a second claim is a
        conflict only if whoever made the first is still there to see it.
        """
        claims = f"{key}/claims/{self.rank}"
        turn = self.store.add(claims, 1)
        self.store.set(f"{claims}/{turn}", self.host)

        def is_decided() -> bool:
            if self.store.add(claims, 0) > turn:
                rival = self.store.get(f"{claims}/{turn + 1}").decode()
                conflict = (
                    f"Both {self.host} and {rival} have a rank {self.rank}. Give each host a "
                    "number of its own, as in NODE_RANK, and each job a port of its own, as in "
                    "MASTER_PORT."
                )
                self._publish(key, {"conflict": conflict})
            return bool(self.store.add(f"{key}/decided", 0))

        return is_decided

    def _publish(self, key: str, outcome: dict[str, Any]) -> None:
        """Decide a step for every rank, unless another rank has done so already."""
        if self.store.add(f"{key}/decided", 1) == 1:
            self.store.set(f"{key}/outcome", json.dumps(outcome))

    def _collect(
        self, key: str, is_decided: Callable[[], bool], meanwhile: Callable[[], None]
    ) -> dict[str, Any]:
        """Wait for all the notes, or until it is clear that they will not come."""
        arrived: dict[int, dict[str, Any]] = {}
        deadline = time.monotonic() + self.store.timeout.total_seconds()
        next_look = time.monotonic() + rendezvous.PATIENCE
        # How many ranks had come again when a count of the connections showed nobody missing.
        repeats_at_full_count = None
        read = 0
        while not is_decided():
            for _ in range(read, self.store.add(f"{key}/count", 0)):
                read += 1
                envelope = json.loads(self.store.get(f"{key}/{read}"))
                if conflict := self._conflict(envelope):
                    return {"conflict": conflict}
                arrived[envelope["rank"]] = envelope
            late = [rank for rank in range(self.size) if rank not in arrived]
            if not late:
                return {"notes": [arrived[rank]["note"] for rank in range(self.size)]}
            if time.monotonic() > deadline:
                raise TimeoutError(f"Ranks {late} did not join within {self.store.timeout}.")
            if time.monotonic() > next_look:
                unmarked = [rank for rank in late if not self._arrivals(rank)]
                repeats = sum(max(self._arrivals(rank) - 1, 0) for rank in range(self.size))
                # A rank that came again while the connections were counted may have been taken
                # for a late one. So a full count holds only if no rank has come again since.
                if unmarked and repeats == repeats_at_full_count:
                    return {"silent": unmarked}
                _log.warning("Rank 0 is still waiting for ranks %s to join.", late)
                if unmarked and self._has_everyone_connected:
                    is_full = self._has_everyone_connected(repeats)
                    repeats_at_full_count = repeats if is_full else None
                next_look = time.monotonic() + rendezvous.PATIENCE
            meanwhile()
            time.sleep(_POLL_SECONDS)
        return {}

    def _conflict(self, envelope: dict[str, Any]) -> str | None:
        """Say why the job can never be complete, if this rank's place in it shows that."""
        rank, host = envelope["rank"], envelope["host"]
        if envelope["size"] != self.size:
            return (
                f"The job has {self.size} ranks on {self.host} (rank 0), but {envelope['size']} on "
                f"{host} (rank {rank}). Give every host the same number of devices and of hosts. "
                "If `devices` is left open, see that `npu-smi info` shows as many NPUs on each."
            )
        return None

    def _arrivals(self, rank: int) -> int:
        """Return how many marks that rank has left, which is one each time it reaches the store."""
        return int(self._marks.add(f"{_KEYS}/marks/{rank}", 0))

    def _has_rank_0_left_its_mark(self) -> bool:
        """Wait a while for that mark, which rank 0 leaves as soon as it has reached the store."""
        deadline = time.monotonic() + rendezvous.PATIENCE
        while self._has_everyone_connected and not self._arrivals(0):
            if time.monotonic() > deadline:
                return False
            time.sleep(10 * _POLL_SECONDS)
        return True


def begin(connect: Rendezvous, url: str, rank: int, size: int, timeout: timedelta) -> RollCall:
    """Reach the store, as `init_process_group` would with these arguments, and leave our mark."""
    has_agent = _env.is_on("TORCHELASTIC_USE_AGENT_STORE")
    if url == "env://":
        rank = rank if rank >= 0 else _number("RANK")
        size = size if size >= 0 else _number("WORLD_SIZE")
    is_served = _is_served_by_rank_0(url) and not has_agent and min(rank, size) >= 0
    with _naming_rank_0(url, rank) if rank > 0 else nullcontext():
        if is_served and rank == 0:
            # torch's server would wait for all the ranks here, and could name none of them.
            whole, _, _ = next(connect(0, 1, timeout=timeout))
        else:
            whole, rank, size = next(connect(rank, size, timeout=timeout))
        # torch sets this only afterwards, and until then a store in a file waits for five minutes.
        whole.set_timeout(timeout)
        whole.add(f"{_KEYS}/marks/{rank}", 1)
        store = fresh_store(whole, rank, size) if has_agent else whole
    everyone = (lambda _: True) if has_agent else _counter(connect, size) if is_served else None
    return RollCall(store, rank, size, os.uname().nodename, whole, everyone)


def _number(name: str) -> int:
    """Return a launcher's variable, or -1 to leave its absence for torch to report."""
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else -1


def _is_served_by_rank_0(url: str) -> bool:
    """Whether the store is torch's own TCPStore, and the address leaves the ranks to us."""
    if url == "env://":
        return os.environ.get("TORCH_NPU_USE_PARALLEL_TCPSTORE") != "True"
    return url.startswith("tcp://") and "?" not in url


def _counter(connect: Rendezvous, size: int) -> Callable[[int], bool]:
    """Return a function that tells whether all ranks have connected to rank 0's TCPStore.

    The server counts its clients under a key that Python cannot read. But a second store on the
    same port shares that server, adds itself to the count, and fails unless a given sum is reached.
    """
    sums = itertools.count(size + 1)

    def has_everyone_connected(repeats: int) -> bool:
        try:
            next(connect(0, next(sums) + repeats, timeout=timedelta(seconds=2)))
        except RuntimeError:
            return False
        return True

    return has_everyone_connected


@contextmanager
def _naming_rank_0(url: str, rank: int) -> Iterator[None]:
    """Say from time to time, while the block waits, that it is rank 0 that has not come."""
    if url == "env://":
        url = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    done = threading.Event()

    def remind() -> None:
        while not done.wait(rendezvous.PATIENCE):
            _log.warning("Rank %d is still waiting for rank 0, at %s.", rank, url)

    reminder = threading.Thread(target=remind, name="npu-roll-call", daemon=True)
    reminder.start()
    try:
        yield
    finally:
        done.set()
        reminder.join()
