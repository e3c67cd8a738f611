"""The producer of a SharedLoader.

A consumer keeps one connection open for as long as it is a member, and opens another for each epoch
that it wants. On that one it grants a buffer for each batch, so the producer cannot run ahead.
"""

from __future__ import annotations

import enum
import time
from collections import deque
from collections.abc import Iterable
from multiprocessing.connection import Connection, wait
from typing import Any

from torch._utils import ExceptionWrapper

from npu_strategy.data import _sockets
from npu_strategy.data._delivery import Courier, Grant, Packed
from npu_strategy.data._outbox import Outbox


class Says(enum.Enum):
    """Each message is one of these and a value."""

    # From a consumer
    MEMBER = enum.auto()
    EPOCH = enum.auto()
    GRANT = enum.auto()
    # From the producer
    LENGTH = enum.auto()
    BATCH = enum.auto()
    END = enum.auto()
    ERROR = enum.auto()
    DISMISSED = enum.auto()


class _Peer:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.outbox = Outbox(connection)
        self.courier = Courier()
        self.consumer: bytes | None = None
        self.is_member = False
        self.grants: deque[Grant | None] = deque()


class Server:
    def __init__(
        self, loader: Iterable[Any], name: str, patience: float, timeout: float | None
    ) -> None:
        self._loader = loader
        self._patience = patience
        self._timeout = timeout
        self._listener = _sockets.listen(name)
        self._peers: dict[Connection, _Peer] = {}
        self._waiting: list[_Peer] = []
        self._feeding: list[_Peer] = []
        self._closing: list[Outbox] = []
        # Those who have asked for an epoch or left, and those who had the last one.
        self._heard_from: set[bytes | None] = set()
        self._expected: set[bytes | None] = set()

    def run(self, consumers: int, epochs: int | None) -> int:
        served = 0
        farewell: tuple[Says, object] = Says.DISMISSED, "was interrupted"
        try:
            while served != epochs and self._gather(consumers if served == 0 else 0):
                self._feed_epoch()
                served += 1
            farewell = Says.DISMISSED, "has served all its epochs"
        except Exception:
            farewell = Says.ERROR, _current_error("in the producer of a SharedLoader")
            raise
        finally:
            self._listener.close()
            for peer in list(self._peers.values()):
                self._drop(peer, farewell)
            deadline = time.monotonic() + self._patience
            for outbox in self._closing:
                outbox.close(wait=max(deadline - time.monotonic(), 0))
        return served

    def _gather(self, consumers: int) -> bool:
        """Waits for an epoch's consumers. False if they have all left."""
        deadline = None
        self._listen(0)
        while True:
            members = {peer.consumer for peer in self._peers.values() if peer.is_member}
            late = (self._expected & members) - {peer.consumer for peer in self._waiting}
            complete = not late and len(self._heard_from) >= consumers
            if not self._waiting:
                deadline = None
                if not self._peers and complete:
                    return False
            elif complete or (deadline is not None and time.monotonic() >= deadline):
                return True
            elif deadline is None:
                deadline = time.monotonic() + self._patience
            self._listen(None if deadline is None else deadline - time.monotonic())

    def _feed_epoch(self) -> None:
        self._feeding, self._waiting = self._waiting, []
        self._expected = {peer.consumer for peer in self._feeding}
        for batch in self._loader:
            self._feed(Packed(batch))
            if not self._feeding:
                break
        for peer in list(self._feeding):
            self._drop(peer, (Says.END, None))

    def _feed(self, packed: Packed) -> None:
        deadline = None if self._timeout is None else time.monotonic() + self._timeout
        hungry = list(self._feeding)
        self._listen(0)
        while hungry := [peer for peer in hungry if peer in self._feeding]:
            if ready := next((peer for peer in hungry if peer.grants), None):
                hungry.remove(ready)
                self._deliver(packed, ready)
            elif not self._listen(None if deadline is None else deadline - time.monotonic()):
                reason = f"went on without this consumer, which took no batch for {self._timeout} s"
                for peer in hungry:
                    self._expected.discard(peer.consumer)
                    self._drop(peer, (Says.DISMISSED, reason))

    def _deliver(self, packed: Packed, peer: _Peer) -> None:
        try:
            peer.outbox.put((Says.BATCH, peer.courier.deliver(packed, peer.grants.popleft())))
        except RuntimeError:
            # Most likely it has just died or left. In any case the others need not suffer.
            error = _current_error("while a SharedLoader's producer was delivering")
            self._drop(peer, (Says.ERROR, error))

    def _listen(self, timeout: float | None) -> bool:
        """Handles what has come, after waiting for something. False if nothing came."""
        heard = False
        while ready := wait([self._listener, *self._peers], 0 if heard else timeout):
            heard = True
            for source in ready:
                if source is self._listener:
                    if connection := _sockets.accept(self._listener):
                        self._peers[connection] = _Peer(connection)
                elif isinstance(source, Connection) and source in self._peers:
                    self._hear(self._peers[source])
        return heard

    def _hear(self, peer: _Peer) -> None:
        try:
            says, value = peer.connection.recv()
        except (EOFError, OSError):
            if peer.is_member:
                self._heard_from.add(peer.consumer)
                self._dismiss(peer.consumer, "was told that this consumer has left")
            self._drop(peer, None)
            return
        if says is Says.GRANT:
            peer.grants.append(value)
        elif says is Says.MEMBER:
            peer.consumer, peer.is_member = value, True
            peer.outbox.put((Says.LENGTH, _length_of(self._loader)))
        else:
            # An iterator that was abandoned but not destroyed would hold everyone up.
            self._dismiss(value, "has begun to serve a newer iterator")
            peer.consumer = value
            self._heard_from.add(value)
            self._waiting.append(peer)

    def _dismiss(self, consumer: bytes | None, reason: str) -> None:
        for peer in (*self._feeding, *self._waiting):
            if peer.consumer == consumer:
                self._drop(peer, (Says.DISMISSED, reason))

    def _drop(self, peer: _Peer, last_message: tuple[Says, object] | None) -> None:
        del self._peers[peer.connection]
        for group in (self._waiting, self._feeding):
            if peer in group:
                group.remove(peer)
        if last_message is not None:
            peer.outbox.put(last_message)
        peer.outbox.close()
        self._closing = [outbox for outbox in (*self._closing, peer.outbox) if not outbox.closed]


def _current_error(where: str) -> ExceptionWrapper:
    error = ExceptionWrapper(where=where)
    # A consumer may be another program, which cannot import the class. The text still names it.
    if error.exc_type.__module__ != "builtins":
        error.exc_type = RuntimeError
    return error


def _length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None
