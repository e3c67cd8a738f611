"""Runs the job as a child, so that there is a report however it ends."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from npu_strategy._sim.checks import records
from npu_strategy.errors import UserError

# By then each process that uses an NPU has ended by itself, and only a launcher can be left.
_AFTER_LAST_STEP_S = 15


def run(command: list[str], directory: Path) -> int:
    """The job's exit status, as a shell would give it."""
    try:
        child = subprocess.Popen(command, close_fds=False)
    except OSError as error:
        raise UserError(f"cannot run {command[0]}: {error.strerror}") from None
    # The job shares our process group, so the terminal sends it Ctrl-C too. Only the signals that
    # another process has aimed at us are passed on.
    passed_on = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {*passed_on, signal.SIGCHLD})
    try:
        waited = 0
        while child.poll() is None:
            received = signal.sigtimedwait({*passed_on, signal.SIGCHLD}, 1)
            if received and received.si_signo in passed_on and received.si_pid:
                child.send_signal(received.si_signo)
            waited += (directory / records.STOP).exists()
            if waited == _AFTER_LAST_STEP_S:
                child.terminate()
        while signal.sigtimedwait(passed_on, 0):
            pass
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    if (directory / records.STOP).exists():
        return 0
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def end_helpers(directory: Path) -> None:
    """After the last step no exit handler has run, so what the job started may still be there."""
    if not (directory / records.STOP).exists():
        return
    mark = os.fsencode(f"{records.DIRECTORY}={directory}")
    for environment in Path("/proc").glob("[0-9]*/environ"):
        # The process may have ended meanwhile, or be another user's.
        with contextlib.suppress(OSError):
            if mark in environment.read_bytes().split(b"\0"):
                os.kill(int(environment.parent.name), signal.SIGTERM)
