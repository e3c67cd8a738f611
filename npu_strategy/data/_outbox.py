"""Sends on a connection without waiting for the reader."""

import contextlib
import pickle
import queue
import threading
from multiprocessing.connection import Connection


class Outbox:
    """Owns the connection. The reader's grants bound the number of messages."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._send, name="npu_strategy.data", daemon=True)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return not self._thread.is_alive()

    def put(self, message: object) -> None:
        self._messages.put(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def close(self, wait: float = 0) -> None:
        """The connection closes once the messages before this have gone."""
        self._messages.put(None)
        self._thread.join(wait)

    def _send(self) -> None:
        while (message := self._messages.get()) is not None:
            with contextlib.suppress(OSError):  # whoever reads the connection will see it end
                self._connection.send_bytes(message)
        self._connection.close()
