"""Whole jobs under their real launchers, with a rank killed in the middle."""

import sys
import time

import psutil
import pytest

from tests.support.process import ROOT, run
from tests.support.ranks import free_port

pytestmark = pytest.mark.full
JOB = ("-m", "tests.distributed.restartable")


def assert_all_ended(directory, processes):
    def alive(process):
        try:
            return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    started = [int(file.stem) for file in directory.glob("*.pid")]
    assert len(started) == processes
    deadline = time.monotonic() + 30
    while any(map(alive, started)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def assert_resumed(directory):
    assert [file.read_text() for file in directory.glob("*.done")] == ["resumed: True"] * 2
    assert_all_ended(directory, 4)


def test_torchrun_restarts_from_the_last_checkpoint(tmp_path):
    flags = ("--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_port()}")
    run(sys.executable, "-m", "torch.distributed.run", *flags, *JOB, tmp_path, cwd=ROOT)
    assert_resumed(tmp_path)


def test_lightnings_own_launcher_ends_the_job_and_a_rerun_resumes(tmp_path):
    crashed = run(sys.executable, *JOB, tmp_path, cwd=ROOT, check=False)
    assert crashed.returncode != 0
    assert "rank 1 (process" in crashed.stderr or "[rank: 1] Child process" in crashed.stderr
    assert_all_ended(tmp_path, 2)
    run(sys.executable, *JOB, tmp_path, cwd=ROOT)
    assert_resumed(tmp_path)
