"""Runs the checks in one process: counts its steps, saves its record, and ends it on request."""

import atexit
import contextlib
import ctypes
import logging
import multiprocessing.util
import os
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakSet

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from npu_strategy._sim.checks import entries, findings, native, records

# A process that is killed loses at most this much of its record.
_SAVE_EVERY_S = 0.5
# After one rank has taken its last step, the others have this long to take theirs.
_LAST_STEP_S = 1.5

_process: "_Process"


def start(directory: Path, kernels: ctypes.CDLL) -> None:
    def start_here() -> None:
        global _process
        native.start(kernels)
        _process = _Process(directory)

    native.follow_operators()
    start_here()
    os.register_at_fork(after_in_child=start_here)
    register_optimizer_step_pre_hook(lambda optimizer, *_: _process.stepping.add(optimizer))
    register_optimizer_step_post_hook(lambda optimizer, *_: _process.count_step(optimizer))
    gathers = logging.getLogger("npu_strategy.gathers")
    gathers.addFilter(_record_gather)
    gathers.setLevel(logging.DEBUG)
    atexit.register(native.stop)
    atexit.register(_save)
    # multiprocessing ends its children without `atexit`, and drops their inherited finalizers.
    multiprocessing.util.register_after_fork(_save, _save_at_multiprocessing_exit)
    _save_at_multiprocessing_exit(_save)


class _Process:
    def __init__(self, directory: Path) -> None:
        self._started = time.time()
        self._path = directory / f"{os.getpid()}-{time.time_ns()}.json"
        self._stop = directory / records.STOP
        self._last_step = int(os.environ.get(records.STEPS) or 0)
        self._steps = 0
        self.stepping: WeakSet[Optimizer] = WeakSet()
        self._steps_of: WeakKeyDictionary[Optimizer, Counter[int]] = WeakKeyDictionary()
        self._saving = threading.Lock()
        threading.Thread(target=self._keep_saving, name="npu-preflight", daemon=True).start()

    def count_step(self, optimizer: Optimizer) -> None:
        """A job with several optimizers has taken as many steps as the busiest of them."""
        # The hooks run twice for a subclass that calls `super().step()`.
        if optimizer not in self.stepping:
            return
        self.stepping.discard(optimizer)
        # DeepSpeed gives an optimizer one part of the weights at a time, and steps it for each.
        part = id(next((p for group in optimizer.param_groups for p in group["params"]), None))
        steps = self._steps_of.setdefault(optimizer, Counter())
        steps[part] += 1
        self._steps = max(self._steps, steps[part])
        native.set_step(self._steps)
        if self._steps == self._last_step:
            self._stop.touch()
            self._end()

    def save(self) -> None:
        # A daemon of the job may outlive the command, which has then removed the directory.
        with self._saving, contextlib.suppress(FileNotFoundError):
            found, peaks = entries.collect()
            record = records.Record(
                found, [*peaks.items()], self._steps, self._started, time.time()
            )
            records.save(record, self._path)

    def _keep_saving(self) -> None:
        while not self._stop.exists():
            time.sleep(_SAVE_EVERY_S)
            self.save()
        self._end()

    def _end(self) -> NoReturn:
        """An exception would not do: launchers wait for ever for the result of a rank that left."""
        try:
            time.sleep(max(0, self._stop.stat().st_mtime + _LAST_STEP_S - time.time()))
            self.save()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(0)


def _save() -> None:
    _process.save()


def _save_at_multiprocessing_exit(save: Any) -> None:
    multiprocessing.util.Finalize(None, save, exitpriority=0)


def _record_gather(record: logging.LogRecord) -> bool:
    name, size = record.args  # type: ignore[misc]
    findings.record(entries.gathered(str(name)), size)  # type: ignore[arg-type]
    return False
