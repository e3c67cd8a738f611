import contextlib
import io
import json
import os
import sys
from unittest import mock

import pytest

from npu_strategy.cli import main
from npu_strategy.cli.selftest import checks, launchers, ranks, runner
from tests.support.process import run
from tests.support.ranks import launch


@pytest.fixture
def _unconfigured():
    """Unlike the other commands' tests, these use the test process's devices."""


@pytest.mark.smoke
def test_every_check_passes_and_the_report_says_what_it_ran_on():
    report = runner.run()
    others = [each.check for each in report.outcomes if each.status != "passed"]
    assert others == ["fused kernels on dvm"], report.markdown()
    assert "| fused kernels on dvm | skipped: needs a real NPU |" in report.markdown()
    assert "- Ran on: simulated Ascend910B2" in report.markdown()


def test_a_failure_is_reported_and_the_rest_still_run():
    def broken_thing(devices):
        raise RuntimeError("code 507899")

    text = runner.run(checks=[broken_thing, checks.random_state_can_be_restored]).markdown()
    assert "| broken thing | failed |" in text
    assert "RuntimeError: code 507899" in text
    assert text.endswith("1 passed, 1 failed, 0 skipped.")


@pytest.mark.full
@pytest.mark.one_lane
def test_the_command_prints_json_and_skips_what_needs_two_devices():
    command = (sys.executable, "-m", "npu_strategy", "selftest")
    report = json.loads(run(*command, "-c", "sim", "--devices", "1", "--json", config=None).stdout)
    outcomes = {(outcome["status"], outcome["detail"]) for outcome in report["outcomes"]}
    skipped = {("skipped", "needs two devices"), ("skipped", "needs a real NPU")}
    assert outcomes == {("passed", ""), *skipped}


def selftest_with_a_broken_rank():
    def broken_on_rank_1(devices):
        assert os.environ["RANK"] != "1", "code 507899"

    ranks.CHECKS = [checks.copies_to_and_from_every_device, broken_on_rank_1]
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as output:
        status = main(["selftest", "--json"])
    return status, output.buffer.getvalue()


@pytest.mark.full
def test_under_a_launcher_rank_0_reports_for_all_and_every_rank_fails():
    (status, printed), other = launch(selftest_with_a_broken_rank, hosts=2)
    assert (status, other) == (1, (1, b""))
    outcomes = json.loads(printed)["outcomes"]
    assert [outcome["status"] for outcome in outcomes] == ["passed", "failed", "passed", "passed"]
    assert outcomes[1]["detail"].startswith("Failed on ranks [1].")
    assert "code 507899" in outcomes[1]["detail"]


@pytest.mark.no_device
@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_PROCID=0 SLURM_NTASKS=16 SLURM_LOCALID=0",
        "RANK=0 WORLD_SIZE=2 LOCAL_RANK=0,1 LOCAL_WORLD_SIZE=2",
        "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1",
    ],
)
def test_a_batch_script_or_a_pod_waits_for_no_other_rank(monkeypatch, variables):
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))
    assert launchers.find_place() is None


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("has_terminal", "is_the_task", "is_a_rank"),
    [(False, False, True), (True, True, True), (True, False, False)],
)
def test_a_step_of_slurm_on_some_of_the_jobs_hosts(has_terminal, is_the_task, is_a_rank):
    """It has `--ntasks` alone. In the shell of `srun --pty`, no other task runs the command."""
    variables = {
        "SLURM_JOB_ID": "1234567",
        "SLURM_NODELIST": "npu[01-04]",
        "SLURM_NTASKS": "16",
        "SLURM_STEP_NODELIST": "npu[03-04]",
        "SLURM_STEP_NUM_TASKS": "16",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_PROCID": "0",
        "SLURM_LOCALID": "0",
        "SLURM_TASK_PID": str(os.getpid() if is_the_task else os.getppid()),
    }
    with mock.patch.dict(os.environ, variables), mock.patch("os.isatty", return_value=has_terminal):
        place = launchers.find_place()
        master = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    assert place == (launchers.Place(0, 16, 0, one_host=False) if is_a_rank else None)
    assert master == (("npu03", "19567") if is_a_rank else (None, None))
