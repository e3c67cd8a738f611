import json
import linecache
import signal
import subprocess
import sys

import pytest

from npu_strategy.cli import main
from npu_strategy.cli.preflight.chips import CAPACITY
from tests.config.support import unconfigured
from tests.preflight.support import of_kind, preflight
from tests.support.process import ROOT, environment, is_alive, run

ENDLESS = ["-m", "tests.preflight.jobs.endless"]


@pytest.mark.no_device
def test_steps_ends_a_job_script_which_changes_nothing_and_leaves_no_helper(tmp_path):
    checkpoint = tmp_path / "model.safetensors"
    checkpoint.write_text("a week of training")
    script = '"$0" -m tests.preflight.jobs.steps "$1" | cat; echo published'
    words = ["--steps", "4", "sh", "-c", script, sys.executable, checkpoint]
    result, found = preflight(tmp_path, *words)
    assert (result.returncode, found["status"], found["stopped"]) == (0, 0, True), result.stdout
    assert found["steps"] == result.stdout.count("stepping") == 4
    assert "published" not in result.stdout
    assert of_kind(found["findings"], "changing_shapes") == []
    assert not is_alive(int(result.stdout.partition("helper:")[2].split()[0]))
    assert checkpoint.read_text() == "a week of training"
    changes = {change["path"]: change["change"] for change in found["writes"]["changes"]}
    assert changes[str(checkpoint)] == "changed"


@pytest.mark.full
@pytest.mark.one_lane
def test_steps_ends_every_rank_and_their_findings_are_merged(tmp_path):
    result, found = preflight(tmp_path, "--steps", "3", *ENDLESS, "npu_ddp_spawn", "2")
    assert (result.returncode, found["status"], found["steps"]) == (1, 0, 3)
    (race,) = of_kind(found["findings"], "race")
    assert race["count"] == result.stdout.count("stepping") == 2 * 3
    assert f"tests/preflight/jobs/endless.py:{race['line']}  aten::sum: reads" in result.stdout
    assert [device["id"] for device in found["devices"]] == [0, 1]
    for device in found["devices"]:
        assert (
            400 << 20 < device["peak_bytes"] < device["capacity_bytes"] == CAPACITY["Ascend910B2"]
        )


def end(folder, way, *flags):
    """Runs a job of jobs/endings.py in a pipeline, which hides its status, and gives its errors."""
    script = '"$0" -m tests.preflight.jobs.endings "$1" | cat'
    result, found = preflight(folder, *flags, "sh", "-c", script, sys.executable, way)
    errors = [finding for finding in found["findings"] if finding["severity"] == "error"]
    assert (found["status"], result.returncode) == (0, 1 if errors else 0), result.stderr
    return errors, found


@pytest.mark.full
@pytest.mark.no_device
@pytest.mark.parametrize(
    ("way", "kind", "words"),
    [
        ("exits_at_once", "race", "on another stream"),
        ("fills_the_disk", "failed", "could not save its findings"),
        ("runs_tests", "failed", "--steps ended a run of tests"),
        ("loses_a_workers_race", "failed", "before it had saved its findings"),
        ("chooses_the_cpu", "not_checked", "nothing ran on an NPU"),
    ],
)
def test_no_job_passes_by_accident(tmp_path, way, kind, words):
    errors, _ = end(tmp_path, way, "--steps", "2")
    assert [(error["kind"], words in error["message"]) for error in errors] == [(kind, True)], (
        errors
    )


@pytest.mark.no_device
@pytest.mark.full
def test_threads_workers_new_optimizers_and_exec_are_followed(tmp_path):
    _, found = end(tmp_path, "hides_failures_and_becomes_another_program", "-c", "sim")
    assert [(f["severity"], f["message"]) for f in of_kind(found["findings"], "failed")] == [
        ("error", "a thread of the job raised an exception"),
        ("warning", "a worker ended with status 1"),
    ]
    assert found["steps"] == 3 * 2
    assert found["devices"][0]["simulated_bytes"] == 8 << 30


@pytest.mark.no_device
def test_a_closed_output_still_gives_the_jobs_status():
    script = '"$0" -m npu_strategy preflight --keep-writes sh -c "exit 7" >&-'
    result = run("sh", "-c", script, sys.executable, config=None, check=False)
    assert (result.returncode, result.stderr) == (7, "")


@pytest.mark.full
@pytest.mark.no_device
def test_a_killed_process_fails_with_its_whole_peak_and_a_terminated_one_does_not(tmp_path):
    (error,), found = end(tmp_path, "is_killed")
    assert "was killed" in error["message"]
    assert found["devices"][0]["peak_bytes"] >= 16 << 20
    assert end(tmp_path, "is_terminated")[0] == []


@pytest.mark.full
@pytest.mark.parametrize(
    ("way", "kind", "source"),
    [
        pytest.param("raises", "failed", "raise ValueError", marks=pytest.mark.one_lane),
        ("runs_out_of_memory", "memory", "62 << 30"),
    ],
)
def test_an_exception_is_an_error_at_its_line(tmp_path, way, kind, source):
    errors, found = end(tmp_path, way)
    (status,) = (error for error in errors if not error["file"])
    assert "ended with status 1" in status["message"]
    (error,) = (error for error in errors if error["file"])
    assert error["kind"] == kind
    assert source in linecache.getline(error["file"], error["line"])
    assert "synchronize" not in [finding["operator"] for finding in found["findings"]]


@pytest.mark.full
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
        assert b"interrupted by SIGINT" in process.stdout.read()
    found = json.loads(path.read_text())
    assert found["status"] != 0
    assert of_kind(found["findings"], "race")


@pytest.mark.full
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
def test_keep_writes_runs_in_place_and_the_jobs_status_is_the_commands(tmp_path):
    script = ': > "$0"; exit 7'
    result, found = preflight(tmp_path, "--keep-writes", "sh", "-c", script, tmp_path / "new")
    assert (result.returncode, found["status"], found["writes"]) == (7, 7, None)
    assert [finding["kind"] for finding in found["findings"]] == ["failed", "not_checked"]
    assert (tmp_path / "new").exists()


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "name a script"),
        (["absent.py"], "no such script"),
        (["--steps", "0", "sh"], "--steps must be 1 or more"),
        (["--steps", "3", "-m", "pytest"], "before it reports its failures"),
        (["--json", "/absent/report.json", "sh"], "cannot write to"),
        (["--json", "-", "sh"], "mixed with the job's own output"),
        (["--json", "/dev/stdout", "sh"], "mixed with the job's own output"),
        (["--json", __file__, "sh"], "which is not a report"),
        (["--html", __file__, "sh"], "which is not a report"),
        (["--json", "report", "--html", "./report", "sh"], "name the same file"),
        (["--steps", "3", "-m", "unittest"], "before it reports its failures"),
        (["--set", "sim.chip=Ascend910B2C", "sh"], "--set sim.memory="),
    ],
)
def test_mistakes_are_refused_before_the_job_starts(words, complaint, capsys):
    with unconfigured():
        assert main(["preflight", *words]) == 2
    assert complaint in capsys.readouterr().err
