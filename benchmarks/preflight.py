"""A training step under `npu-strategy preflight`, beside the same step on the plain simulator.

The checks are on for a whole process, so each contender is a child that takes a step when asked.
"""

import functools
import resource
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.harness import Figure, race

# The model, and the most that its step may take over a plain one.
CASES = {"transformer": 1.5, "tiny transformer": 4}
ANSWER = "peak KiB:"


def serve() -> None:
    import torch

    from benchmarks.training_step import MODELS, trainer

    torch.set_num_threads(1)
    trainers = {name: trainer(*make(), "npu:0", 1) for name, make, _, _ in MODELS}
    for request in sys.stdin:
        name, steps = request.split(",")
        for _ in range(int(steps)):
            trainers[name]()
        print(ANSWER, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, flush=True)


def start(command: str) -> "subprocess.Popen[str]":
    words = [sys.executable, "-m", "npu_strategy", command, "-c", "sim", "-m", __name__]
    return subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def train(child: "subprocess.Popen[str]", name: str, steps: int) -> int:
    """The child's peak memory, in bytes, after these steps."""
    assert child.stdin
    assert child.stdout
    print(name, steps, sep=",", file=child.stdin, flush=True)
    return 1024 * int(next(line for line in child.stdout if ANSWER in line).removeprefix(ANSWER))


def measure() -> Iterator[Figure]:
    with start("preflight") as checked, start("run") as plain:
        # This comes first, since a larger model's peak would hide the growth.
        early, late = (train(checked, "tiny MLP", steps) for steps in (1_000, 9_000))
        yield Figure("memory after 10,000 steps", "after 1,000", late, early, 1 / 1.01, "B")
        for name, slowdown in CASES.items():
            children = {"checked": checked, "plain": plain}
            times = race({k: functools.partial(train, c, name, 3) for k, c in children.items()})
            yield Figure(
                name, "a plain step", times["checked"] / 3, times["plain"] / 3, 1 / slowdown
            )
        for child in (checked, plain):
            child.communicate()
    assert checked.returncode == plain.returncode == 0


if __name__ == "__main__":
    serve()
