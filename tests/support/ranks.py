"""Runs a function as the ranks of a job, in the environment that torchrun would give them.

The ranks are forked from a server that has imported torch but not started the device, so a launch
costs a fraction of a second.
"""

import atexit
import ctypes
import functools
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from tests.support.process import ROOT, environment

_PR_SET_PDEATHSIG = 1
_TIMEOUT = 300
_GRACE_AFTER_A_FAILURE = 6
# A rank that uses a module on the left imports those on the right when it first trains or saves.
# The server imports them beforehand, so that each rank need not.
_LATE_IMPORTS = {
    "pytorch_lightning": ("omegaconf",),
    "tests.accelerate.test_training": ("deepspeed",),
    "tests.distributed.test_deepspeed": ("deepspeed", "torch._inductor.compile_fx"),
}


@dataclass
class Outcome:
    value: object = None
    error: str | None = None
    output: str = ""


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def launch(function, *arguments, size=2, hosts=1, config=None, check=True, **variables):
    """What `function(*arguments)` returns on each rank, or with `check=False` their Outcomes.

    `config` is added to the preset `sim`. `hosts=0` runs one process that is nobody's rank.
    """
    environments = [
        {name: str(value) for name, value in (own | variables).items()}
        for own in (_torchrun_variables(size, hosts) if hosts else [{}])
    ]
    grace = _GRACE_AFTER_A_FAILURE if check else _TIMEOUT
    job = (function.__module__, function.__name__, pickle.dumps(arguments), config)
    job += (environments, grace)
    if _server(bool(config)).poll() is not None:  # An earlier test has failed by ending it.
        _server.cache_clear()
    server = _server(bool(config))
    pickle.dump(job, server.stdin)
    server.stdin.flush()
    outcomes = [Outcome(**fields) for fields in pickle.load(server.stdout)]
    if not check:
        return outcomes
    report = [f"rank {i}:\n{o.output}\n{o.error}" for i, o in enumerate(outcomes) if o.error]
    assert not report, "\n".join(report)
    return [outcome.value for outcome in outcomes]


def _torchrun_variables(size, hosts):
    per_host = size // hosts
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    common |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": per_host, "TORCHELASTIC_RUN_ID": "test"}
    return [
        common | {"RANK": rank, "LOCAL_RANK": rank % per_host, "GROUP_RANK": rank // per_host}
        for rank in range(size)
    ]


@functools.cache
def _server(for_configs):
    """There are two: under torch_npu, importing Accelerate or DeepSpeed fixes the settings."""
    server = subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=ROOT,
        env=environment("sim", OMP_NUM_THREADS=1),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(server.communicate)
    return server


def _serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import torch._dynamo
    import torch.distributed.checkpoint.state_dict
    import torch.distributed.fsdp  # noqa: F401

    from npu_strategy import _build, _sim
    from tests.support.overhead import freeze_the_imports

    for part in _sim.choose().parts(distributed=True):
        _build.build(part)
    while sys.stdin.buffer.peek():
        module, name, *job = pickle.load(sys.stdin.buffer)
        with tempfile.TemporaryDirectory() as directory:
            if module not in sys.modules:
                _import_for_the_ranks(module)
                freeze_the_imports()
            function = getattr(sys.modules[module], name)
            pickle.dump(_run_job(Path(directory), function, *job), replies)
        replies.flush()


def _import_for_the_ranks(module):
    importlib.import_module(module)
    for importer, names in _LATE_IMPORTS.items():
        if importer in sys.modules:
            for name in names:
                importlib.import_module(name)


def _run_job(directory, function, arguments, config, environments, grace):
    stems = {}
    for rank, variables in enumerate(environments):
        stem = directory / str(rank)
        if (process := os.fork()) == 0:
            _be_rank(stem, function, arguments, config, variables)
        stems[process] = stem
    results = {}
    deadline = time.monotonic() + _TIMEOUT
    while len(results) < len(stems) and time.monotonic() < deadline:
        time.sleep(0.02)
        for process in stems.keys() - results.keys():
            if (file := stems[process].with_suffix(".result")).exists():
                results[process] = pickle.loads(file.read_bytes())
            elif end := os.waitid(os.P_PID, process, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                results[process] = {"error": f"ended with status or signal {end.si_status}"}
            if "error" in results.get(process, ()):
                deadline = min(deadline, time.monotonic() + grace)
    for process in stems:
        os.killpg(process, signal.SIGKILL)
        os.waitpid(process, 0)
    return [
        results.get(process, {"error": "did not finish"})
        | {"output": stem.with_suffix(".log").read_text(errors="replace")}
        for process, stem in stems.items()
    ]


def _be_rank(stem, function, arguments, config, variables):
    import torch

    import npu_strategy

    try:
        os.setpgid(0, 0)
        # Out of the server's process group, a rank would outlive an interrupted test run.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        log = os.open(stem.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.chdir(stem.parent)
        os.environ.update(variables)
        # A rank stands for a fresh process. A CUDA build of torch would know it for a fork of one
        # that has counted the GPUs, and Lightning would refuse to fork it in turn.
        torch.cuda._is_in_bad_fork = lambda: False
        if config:
            npu_strategy.configure({"runtime": "sim", **config})
        result = pickle.dumps({"value": function(*pickle.loads(arguments))})
    except BaseException:
        result = pickle.dumps({"error": traceback.format_exc()})
    sys.stdout.flush()
    stem.write_bytes(result)
    stem.rename(stem.with_suffix(".result"))
    # The others may still need this rank's store or memory. The server ends all at once.
    time.sleep(_TIMEOUT)
    os._exit(1)


if __name__ == "__main__":
    _serve()
