"""What the installed package adds to programs that do not use it."""

import os
import statistics
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.harness import Figure

# The difference between two whole starts would drown in their noise, so our part is timed alone.
# -S keeps the .pth file from having done it already.
_PROGRAM = """
import os, sys, time
sys.path[:] = sys.argv[1:]
start = time.perf_counter()
import npu_strategy
installed = time.perf_counter()

watcher, spent = sys.meta_path[0], 0.0
def timed(*arguments, find=watcher.find_spec):
    global spent
    start = time.perf_counter()
    spec = find(*arguments)
    spent += time.perf_counter() - start
    return spec
watcher.find_spec = timed
import torch
assert spent > 0
assert "npu_strategy._runtime" not in sys.modules
print(installed - start, spent)
"""


def measure() -> Iterator[Figure]:
    import npu_strategy

    unused = {**os.environ, "NPU_STRATEGY_CONFIG": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    command = [sys.executable, "-S", "-c", _PROGRAM, f"{npu_strategy.__path__[0]}/..", *sys.path]
    runs = [subprocess.check_output(command, env=unused).split() for _ in range(5)]
    python, torch = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    yield Figure("added to Python's start", "the budget", python, 5e-3, 1)
    yield Figure("added to import torch", "the budget", torch, 20e-3, 1)
