"""One lasting thread for each device, and the calling thread's part in a step."""

import contextlib
import contextvars
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import torch

from npu_strategy import _runtime as runtime

# How long Ctrl-C and teardown wait for a replica that is stuck outside any module or metric.
_PATIENCE = 5.0
_SIGNAL_LATENCY = 0.1

_Serve = Callable[[Sequence[int], Sequence[Any]], Sequence[Any]]


class Stopped(BaseException):
    """Unwinds a replica after another has failed. Not an Exception, so user code lets it pass."""


class _Worker(threading.Thread):
    def __init__(self, device: torch.device) -> None:
        super().__init__(name=f"npu_dp {device}", daemon=True)
        self.inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def run(self) -> None:
        while (job := self.inbox.get()) is not None:
            job()
            del job  # It holds the batch.


def in_replica() -> bool:
    return isinstance(threading.current_thread(), _Worker)


class Workers:
    """The threads end with `close()`, or when this object is collected."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.threads = [_Worker(device) for device in devices]
        for thread in self.threads:
            thread.start()
        self.close = weakref.finalize(self, _end, self.threads)


def _end(threads: Sequence[_Worker]) -> None:
    for thread in threads:
        thread.inbox.put(None)
    deadline = time.monotonic() + _PATIENCE
    for thread in threads:
        if thread is not threading.current_thread() and thread.is_alive():
            thread.join(max(0, deadline - time.monotonic()))


class _ThreadState:
    """What torch keeps for each thread, and a new thread does not inherit."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._npu = torch.get_device_module("npu")
        self._streams = {device: runtime.current_stream(device.index) for device in devices}
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._autocast = [
            partial(torch.autocast, kind, torch.get_autocast_dtype(kind), True, cache)
            for cache in [torch.is_autocast_cache_enabled()]
            for kind in ("npu", "cpu")
            if torch.is_autocast_enabled(kind)
        ]

    @contextlib.contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        self._npu.set_device(device)
        self._npu.set_stream(self._streams[device])
        with contextlib.ExitStack() as stack:
            if self._inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for autocast in self._autocast:
                stack.enter_context(autocast())
            yield


@dataclass
class _Request:
    topic: Hashable
    payload: Any
    serve: _Serve
    reply: SimpleQueue[Any] = field(default_factory=SimpleQueue)


@dataclass
class _Finish:
    result: Any = None
    error: BaseException | None = None


class Round:
    """One job on each device. The calling thread waits, and does what must be done only once."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._events: SimpleQueue[tuple[int, _Request | _Finish]] = SimpleQueue()
        self._running: set[int] = set()
        self._waiting: dict[int, _Request] = {}
        self._stopped = False

    def meet(self, rank: int, topic: Hashable, payload: Any, serve: _Serve) -> Any:
        """Called by a replica: wait for the others, then get this replica's share of one `serve`.

        `serve` gets the ranks and payloads of the replicas that came for the same topic. One that
        takes another branch is not waited for beyond its next meeting or its end.
        """
        if not in_replica():  # Activation checkpointing is running the code again.
            return serve([rank], [payload])[0]
        request = _Request(topic, payload, serve)
        self._events.put((rank, request))
        reply = Stopped if self._stopped else request.reply.get()
        if reply is Stopped:
            raise Stopped
        return reply

    def run(
        self, workers: Workers, jobs: Sequence[Callable[[], Any]], stop: Callable[[], None]
    ) -> list[Any]:
        """Return the jobs' results, or `stop` them and raise the first error once all end."""
        state = _ThreadState(self._devices)
        results: list[Any] = [None] * len(jobs)
        try:
            for rank, job in enumerate(jobs):
                work = partial(contextvars.copy_context().run, self._work, rank, job, state)
                self._running.add(rank)
                workers.threads[rank].inbox.put(work)
            while self._running:
                if len(self._waiting) == len(self._running):
                    self._serve()
                    continue
                rank, event = self._next_event()
                if isinstance(event, _Request):
                    self._waiting[rank] = event
                    continue
                self._running.remove(rank)
                results[rank] = event.result
                if event.error is not None:
                    add_note(event.error, f"Raised in replica {rank}, on {self._devices[rank]}.")
                    raise event.error
        except BaseException as error:
            stop()
            self._unwind(_PATIENCE if isinstance(error, KeyboardInterrupt) else None)
            raise
        return results

    def _next_event(self) -> tuple[int, _Request | _Finish]:
        # A signal does not end a wait if it comes just before, or goes to another thread.
        while True:
            with contextlib.suppress(Empty):
                return self._events.get(timeout=_SIGNAL_LATENCY)

    def _work(self, rank: int, job: Callable[[], Any], state: _ThreadState) -> None:
        finish = _Finish()
        try:
            with state.on(self._devices[rank]):
                finish.result = job()
        except BaseException as error:
            finish.error = error
        self._events.put((rank, finish))

    def _serve(self) -> None:
        first = self._waiting[min(self._waiting)]
        ranks = sorted(rank for rank, other in self._waiting.items() if other.topic == first.topic)
        replies = first.serve(ranks, [self._waiting[rank].payload for rank in ranks])
        for rank, reply in zip(ranks, replies, strict=True):
            self._waiting.pop(rank).reply.put(reply)

    def _unwind(self, patience: float | None) -> None:
        self._stopped = True
        for request in self._waiting.values():
            request.reply.put(Stopped)
        with contextlib.suppress(Empty):
            while self._running:
                rank, event = self._events.get(timeout=patience)
                if isinstance(event, _Request):
                    event.reply.put(Stopped)
                else:
                    self._running.discard(rank)


def add_note(error: BaseException, note: str) -> None:
    if hasattr(error, "add_note"):
        error.add_note(note)
    elif error.args and isinstance(error.args[0], str):  # Python 3.10
        error.args = (f"{error.args[0]}\n{note}", *error.args[1:])
