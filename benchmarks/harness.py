"""Times contenders side by side."""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_strategy import _runtime
from npu_strategy._sim import recorder

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["npu_strategy.data"])


@dataclass(frozen=True)
class Figure:
    """What one case costs us and a peer. `target` is the least that theirs / ours should be."""

    case: str
    peer: str
    ours: float
    theirs: float
    target: float | None = None
    unit: str = "s"


class Unavailable(Exception):
    """The rest of a topic needs something that this machine lacks."""


def devices(count: int) -> list[int]:
    _runtime.require()
    if _runtime.device_count() < count:
        raise Unavailable(f"needs {count} devices")
    return list(range(count))


def under_recorded_kernels(module: str) -> Any:
    """Run a module in a new process whose kernels are recorded. Return the JSON that it prints."""
    result = subprocess.run(
        [sys.executable, "-m", module],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"NPU_STRATEGY_CONFIG": "sim", recorder.VARIABLE: "1"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(result.stdout.splitlines()[-1])


def seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def race(
    contenders: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 30,
    warm_up: int = 3,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Median seconds per call. A contender that starts asynchronous work must also wait for it.

    They take turns, so that drift in the machine's speed touches all alike. Each finds the caches
    as the one before left them, so the order is reversed halfway.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for number in range(-warm_up, rounds):
        if number == rounds // 2:
            order.reverse()
        for name in order:
            start = clock()
            contenders[name]()
            samples[name].append(clock() - start)
    return {name: statistics.median(times[warm_up:]) for name, times in samples.items()}
