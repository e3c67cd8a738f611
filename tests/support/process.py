"""Fresh interpreters. One that imports torch costs seconds, so let cases share a launch."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]

_OURS = (
    "NPU_SIM_",
    "NPU_STRATEGY_CONFIG",
    "NPU_STRATEGY_APPLIED",
    "NPU_STRATEGY_HCCL",
    "ASCEND_",
    "HCCL_",
)


def environment(config=None, **variables):
    """This process's environment without its configuration. A variable given as None is unset."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith(_OURS)}
    merged = {**clean, "NPU_STRATEGY_CONFIG": config, **variables}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(*command, config="sim", check=True, cwd=None, timeout=400, **variables):
    result = subprocess.run(
        [str(word) for word in command],
        env=environment(config, **variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
        stdin=subprocess.DEVNULL,
    )
    assert not check or result.returncode == 0, f"{result.stdout}\n{result.stderr}"
    return result


def run_python(code, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), **options)


def last_json(result):
    """What the child printed last. torch_npu prints lines of its own before it."""
    return json.loads(result.stdout.splitlines()[-1])


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
