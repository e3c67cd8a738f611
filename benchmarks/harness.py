"""Times contenders side by side, and prints the ratios."""

import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table


@dataclass(frozen=True)
class Timing:
    """Seconds per call."""

    samples: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def __str__(self) -> str:
        low, high = min(self.samples) * 1e3, max(self.samples) * 1e3
        return f"{self.median * 1e3:.4g} ms ({low:.3g} to {high:.3g}, n={len(self.samples)})"


def race(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 30, warm_up: int = 3
) -> dict[str, Timing]:
    """Call the contenders in turn, so that drift in the machine's speed touches all alike.

    A contender that starts asynchronous work must also wait for it.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name, call in contenders.items():
            start = time.perf_counter()
            call()
            samples[name].append(time.perf_counter() - start)
    return {name: Timing(times[warm_up:]) for name, times in samples.items()}


def report(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]], on: str) -> None:
    """Print a table whose caption says what it ran on."""
    cores = len(os.sched_getaffinity(0))
    table = Table(*columns, title=title, caption=f"{on}; {cores} {platform.machine()} cores")
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=None if sys.stdout.isatty() else 160).print(table)


def keep_freed_memory() -> None:
    """Restart with glibc set to keep freed memory, as a caching allocator does.

    Otherwise a CPU contender pays for page faults that a device contender is spared.
    """
    tuning = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 30))
    if not tuning.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **tuning})
