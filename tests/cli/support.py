import subprocess
import sys

COMMAND = [sys.executable, "-m", "npu_strategy"]


def npu_strategy(*words, **options):
    """Runs the command line in a process of its own."""
    command = [*COMMAND, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
