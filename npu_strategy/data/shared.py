"""One producer that decodes each batch once, for several training processes."""

from __future__ import annotations

import contextlib
import os
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from torch.types import Device

from npu_strategy import _runtime
from npu_strategy.data import connections
from npu_strategy.data.delivery import Grant
from npu_strategy.data.interrupts import Guard
from npu_strategy.data.loader import checked_device
from npu_strategy.data.ring import Ring, Sizing
from npu_strategy.data.server import MessageType, Server

_RETRY_SECONDS = 0.05
# A producer answers between batches, so it gets this long however short `wait` is.
_SECONDS_TO_ANSWER = 5


class SharedLoader:
    """The batches that another process serves under a name, on an NPU.

    Each iteration joins the producer's next epoch. A consumer gets its own copy of every batch, in
    its own memory, so it may change or keep them whatever the others do.

    Args:
        name: As given to :meth:`serve`, by a process of this user on this host.
        device: Where the batches arrive. The producer must see that device too.
        prefetch: How many batches the producer may deliver ahead.
        wait: Seconds to wait for the producer to appear and answer, and later for one that has been
            stopped to go on.
    """

    def __init__(
        self, name: str, device: Device = "npu", *, prefetch: int = 2, wait: float = 120
    ) -> None:
        connections.address_of(name)
        _check_count("prefetch", prefetch)
        _check_seconds("wait", wait)
        self.name = name
        self.device = checked_device(device)
        self._prefetch = prefetch
        self._wait = wait
        self._sizing = Sizing()
        self._membership: Connection | None = None
        self._identity = b""
        self._length: int | None = None

    @staticmethod
    def serve(
        loader: Iterable[Any],
        name: str,
        *,
        consumers: int = 1,
        epochs: int | None = None,
        patience: float = 60,
        timeout: float | None = None,
    ) -> int:
        """Be the producer, until the epochs are done or every consumer has left.

        Args:
            loader: Iterated once an epoch for batches on the host, as a stock DataLoader is.
            name: What the consumers ask for.
            consumers: How many the first epoch waits for.
            epochs: How many to serve at most.
            patience: Seconds that an epoch waits for the others once one consumer is ready.
                Whoever is later joins the next.
            timeout: Seconds after which a consumer that takes no batch is dropped from the epoch.
                By default the others wait for as long as it lives.

        Returns:
            The number of epochs served.
        """
        _check_count("consumers", consumers)
        _check_seconds("patience", patience)
        if epochs is not None:
            _check_count("epochs", epochs)
        if timeout is not None:
            _check_seconds("timeout", timeout)
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(f"The loader must be iterable, unlike {type(loader).__name__}.")
        if isinstance(loader, Iterator):
            if epochs not in (None, 1):
                raise ValueError("An iterator lasts for one epoch. Pass what it came from.")
            epochs = 1
        _runtime.require()
        return Server(loader, name, patience, timeout).run(consumers, epochs)

    def __len__(self) -> int:
        self._join()
        if self._length is None:
            raise TypeError(f"The loader behind {self.name!r} has no length.")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return _Epoch(self._batches())

    def _batches(self) -> Generator[Any, None, None]:
        """Ask for the next epoch and yield its batches, granting a buffer for each."""
        if (membership := self._join()).poll():
            # This raises how the producer ended. Another may have its name now.
            self._receive(membership)
        ring = Ring(self.device, self._sizing)
        if (connection := connections.connect(self.name)) is None:
            raise self._ended()
        try:
            _send(connection, MessageType.EPOCH, self._identity)
            grants: deque[Grant | None] = deque()
            for _ in range(self._prefetch):
                _grant(ring, grants, connection)
            while (message := self._receive(connection)) is not None:
                # In a list, so that this frame does not keep the batch while it is suspended.
                batch = [ring.receive(grants.popleft(), message)]
                _grant(ring, grants, connection)
                yield batch.pop()
        finally:
            connection.close()
            del ring  # An exception's traceback keeps this frame, and would keep the buffers too.

    def close(self) -> None:
        """Leave, so that no later epoch waits for this consumer. Exiting does the same."""
        if self._membership is not None:
            self._membership.close()
            self._membership = None

    def __enter__(self) -> SharedLoader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy joins the producer as a consumer of its own."""
        return {**self.__dict__, "_membership": None}

    def _join(self) -> Connection:
        """Become one of the producer's consumers, if not yet, and return that connection."""
        if self._membership is not None and not self._membership.closed:
            return self._membership
        deadline = time.monotonic() + self._wait
        while (connection := connections.connect(self.name)) is None:
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"No process of this user has served {self.name!r} within {self._wait} s. "
                    "Start one that calls SharedLoader.serve() with that name."
                )
            time.sleep(_RETRY_SECONDS)
        self._identity = os.urandom(16)
        _send(connection, MessageType.MEMBER, self._identity)
        if not connection.poll(max(deadline - time.monotonic(), _SECONDS_TO_ANSWER)):
            connection.close()
            raise TimeoutError(
                f"The producer of {self.name!r} has not answered within {self._wait} s. It is "
                "stopped, or busy with one batch. Resume it, or pass a longer `wait`."
            )
        self._length = self._receive(connection)
        self._membership = connection
        return connection

    def _receive(self, connection: Connection) -> Any:
        """Return the value of the producer's next message, or raise what ended the producer."""
        while not connection.poll(max(self._wait, _SECONDS_TO_ANSWER)):
            if connections.peer_is_stopped(connection):
                raise TimeoutError(
                    f"The producer of {self.name!r} is stopped, and has sent nothing for "
                    f"{self._wait} s. Resume it, or pass a longer `wait`."
                )
        try:
            kind, value = connection.recv()
        except (EOFError, OSError):
            raise self._ended() from None
        if kind is MessageType.ERROR:
            value.reraise()
        if kind is MessageType.DISMISSED:
            raise RuntimeError(f"The producer of {self.name!r} {value}.")
        return value

    def _ended(self) -> RuntimeError:
        return RuntimeError(
            f"The producer of {self.name!r} has ended: it died, or has served all its epochs."
        )


class _Epoch(Iterator[Any]):
    """Iterates one epoch, and refuses to go on after an exception.

    A bare generator would then say that the epoch is complete.
    """

    def __init__(self, batches: Generator[Any, None, None]) -> None:
        self._batches = batches
        self._guard = Guard(StopIteration)

    def __next__(self) -> Any:
        return self._guard.run(next, self._batches)

    def close(self) -> None:
        self._batches.close()


def _grant(ring: Ring, grants: deque[Grant | None], connection: Connection) -> None:
    grants.append(ring.grant())
    _send(connection, MessageType.GRANT, grants[-1])


def _send(connection: Connection, kind: MessageType, value: object) -> None:
    # The producer may have sent its last batches and gone. If it died, reading will say so.
    with contextlib.suppress(ConnectionError):
        connection.send((kind, value))


def _check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a positive whole number, not {value!r}.")


def _check_seconds(name: str, value: object) -> None:
    if not isinstance(value, (int, float)) or not 0 <= value <= 1e6:
        raise ValueError(f"{name} must be from 0 to a million seconds, not {value!r}.")
