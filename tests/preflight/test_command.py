import json
import signal
import subprocess
import sys

import pytest

from npu_strategy._config import Config
from npu_strategy._sim.checks.records import Record
from npu_strategy.cli import main
from npu_strategy.cli.preflight import report, table
from tests.preflight.support import of_kind, preflight
from tests.support.process import ROOT, environment, is_alive

ENDLESS = ["-m", "tests.preflight.jobs.endless"]


def test_steps_ends_every_rank_and_their_findings_are_merged(tmp_path):
    result, found = preflight(tmp_path, "--steps", "3", *ENDLESS, "npu_ddp_spawn", "2")
    assert (result.returncode, found["status"], found["steps"]) == (1, 0, 3)
    (race,) = of_kind(found["findings"], "race")
    assert race["count"] == result.stdout.count("stepping") == 2 * 3
    assert f"tests/preflight/jobs/endless.py:{race['line']}  aten::sum: reads" in result.stdout
    assert [device["id"] for device in found["devices"]] == [0, 1]
    for device in found["devices"]:
        assert 400 << 20 < device["peak_bytes"] < device["capacity_bytes"] == 64 << 30


def test_steps_counts_each_step_once_and_leaves_no_helper(tmp_path):
    result, found = preflight(tmp_path, "--steps", "4", "-m", "tests.preflight.jobs.steps")
    assert found["steps"] == result.stdout.count("stepping") == 4
    assert of_kind(found["findings"], "changing_shapes") == []
    assert not is_alive(int(result.stdout.partition("helper:")[2].split()[0]))


def test_running_out_of_memory_is_a_finding(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import torch\ntorch.empty(1 << 36, device='npu')\n")
    _, found = preflight(tmp_path, script)
    alarms = [finding for finding in found["findings"] if finding["severity"] != "note"]
    assert [(finding["kind"], finding["line"]) for finding in alarms] == [("memory", 2)]
    assert "synchronize" not in [finding["operator"] for finding in found["findings"]]


def test_waits_at_exit_are_not_the_jobs(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import torch\ntorch.ones(4, device='npu') + 1\n")
    _, found = preflight(tmp_path, script)
    assert [device["id"] for device in found["devices"]] == [0]
    assert of_kind(found["findings"], "host_wait") == []


@pytest.mark.no_device
def test_an_interrupted_job_is_reported(tmp_path):
    path = tmp_path / "report.json"
    command = [
        sys.executable,
        "-m",
        "npu_strategy",
        "preflight",
        "--json",
        path,
        *ENDLESS,
        "auto",
        "1",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment(), cwd=ROOT) as process:
        assert b"stepping\n" in iter(process.stdout.readline, b"")
        process.send_signal(signal.SIGINT)
        assert b"1 error and" in process.stdout.read()
    found = json.loads(path.read_text())
    assert found["status"] != 0
    assert of_kind(found["findings"], "race")


@pytest.mark.no_device
def test_a_failing_test_suite_keeps_its_status_and_its_counts(tmp_path):
    suite = tmp_path / "test_it.py"
    suite.write_text("import torch\ndef test():\n    assert torch.ones(1).npu().item() == 2\n")
    result, found = preflight(
        tmp_path,
        "--devices",
        "2,3",
        "-m",
        "pytest",
        "-c",
        "/dev/null",
        "--rootdir",
        tmp_path,
        suite,
    )
    assert result.returncode == found["status"] == pytest.ExitCode.TESTS_FAILED
    waits = of_kind(found["findings"], "host_wait")
    assert {(wait["file"], wait["line"]) for wait in waits} == {(str(suite), 3)}
    assert [device["id"] for device in found["devices"]] == [2]


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("flags", "script", "status"),
    [([], "exit 7", 7), ([], "kill -9 $$", 137), (["--strict"], ":", 1)],
)
def test_a_job_that_uses_no_npu_is_not_called_fine(tmp_path, flags, script, status):
    result, found = preflight(tmp_path, *flags, "sh", "-c", script)
    assert result.returncode == status
    assert [(f["kind"], f["severity"]) for f in found["findings"]] == [("not_checked", "warning")]


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "name a script"),
        (["absent.py"], "no such script"),
        (["--steps", "0", "sh"], "--steps must be 1 or more"),
        (["--steps", "3", "-m", "pytest"], "before it reports its failures"),
        (["--json", "/absent/report.json", "sh"], "cannot write to"),
    ],
)
def test_mistakes_are_refused_before_the_job_starts(words, complaint, capsys):
    assert main(["preflight", *words]) == 2
    assert complaint in capsys.readouterr().err


@pytest.mark.no_device
@pytest.mark.parametrize(("second_starts", "peak", "warnings"), [(5, 80, 1), (20, 40, 0)])
def test_peaks_add_up_only_for_processes_alive_together(second_starts, peak, warnings, capsys):
    records = [Record([], [(0, 40 << 30)], 1, start, start + 10) for start in (0, second_starts)]
    found = report.build(records, Config(runtime="sim"), "simulated chip", 0)
    assert len(of_kind(found["findings"], "memory")) == warnings
    table.show(found)
    assert f"{peak}.0 GiB of 64.0 GiB" in capsys.readouterr().out
