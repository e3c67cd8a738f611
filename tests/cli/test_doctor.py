import json
import os
import sys
from pathlib import Path

import pytest

from npu_strategy._runtime import ascend
from npu_strategy.cli import checkup, probe
from tests.support.lanes import LANE
from tests.support.process import run


def doctor(*words, **variables):
    command = [sys.executable, "-m", "npu_strategy", "doctor", *words]
    return run(*command, config=None, check=False, **variables)


@pytest.fixture
def torch_that(monkeypatch):
    """Puts a torch.py with the given body in front of the real one, for child processes."""

    def install(body):
        Path("broken").mkdir()
        Path("broken/torch.py").write_text(body)
        monkeypatch.setenv("PYTHONPATH", str(Path("broken").absolute()), prepend=os.pathsep)

    return install


@pytest.mark.full
def test_devices_memory_capabilities_and_lane():
    result = doctor("--json", "--config", "sim", "--devices", "3,1", "--set", "sim.chip=910A")
    report = json.loads(result.stdout)
    assert (result.returncode, report["problems"]) == (0, [])
    assert report["lane"] == LANE.title
    assert [(d["name"], d["physical"], d["chip"], d["memory"]) for d in report["devices"]] == [
        ("npu:0", 1, "Ascend910A", 8 << 30),
        ("npu:1", 3, "Ascend910A", 8 << 30),
    ]
    assert report["capabilities"]["hccl"]
    assert report["network"]["interface"]["address"]
    assert not report["capabilities"]["bfloat16"]
    states = {patch["target"]: patch["state"] for patch in report["patches"]}
    assert states["multiprocessing.queues.Queue.put"] == "applied"
    assert states["accelerate.state.PartialState.__init__"] == "applied"
    assert states["lightning.fabric.connector._Connector._choose_strategy"] == "applied"
    assert set(states.values()) <= {"applied", "applied when needed"}


@pytest.mark.full
@pytest.mark.one_lane
def test_a_device_that_does_not_start(cli):
    fault = "sim.faults={function: aclInit, code: 507899}"
    status, out, _ = cli("doctor", "--config", "sim", "--set", fault)
    assert status == 1
    assert "507899" in out
    assert "Remove any injected faults" in out


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            "raise RuntimeError('no backend') from ImportError('libhccl.so: cannot open')",
            "raised ImportError: libhccl.so: cannot open",
        ),
        (
            "import os; os.write(2, b'bad \\xff'); os.kill(os.getpid(), 9)",
            "killed the process (Killed), after printing: bad",
        ),
        ("import os; os._exit(0)", "ended the process with exit code 0"),
    ],
)
def test_a_broken_torch_is_reported(torch_that, body, cause):
    torch_that(body)
    result = doctor("--json", "--config", "sim")
    report = json.loads(result.stdout)
    assert (result.returncode, result.stderr) == (1, "")
    assert report["versions"]["torch"]
    [problem] = report["problems"]
    assert problem["cause"].startswith(f"`import torch` {cause}")
    assert "reinstall torch" in problem["fix"]


@pytest.mark.no_device
def test_a_torch_that_hangs_is_given_up_on(cli, torch_that):
    torch_that("import time; time.sleep(600)")
    status, out, _ = cli("doctor", "--config", "sim", "--timeout", "200ms")
    assert status == 1
    assert "`import torch` did not finish within 0.2 s" in out


@pytest.mark.no_device
@pytest.mark.skipif(
    any(Path(home).expanduser().exists() for home in ascend.DEFAULT_HOMES),
    reason="CANN is installed",
)
def test_a_machine_without_cann(torch_that):
    torch_that("")
    result = doctor(LD_LIBRARY_PATH=None)
    assert result.returncode == 1
    assert "Install the CANN toolkit" in result.stdout
    assert "npu-strategy doctor --config sim" in result.stdout
    assert "\x1b" not in result.stdout


@pytest.mark.no_device
def test_a_broken_config_is_one_more_problem(cli, torch_that):
    torch_that("")
    Path("job.yaml").write_text("devices: [1, 1]")
    os.environ["NPU_STRATEGY_CONFIG"] = "job.yaml"
    status, out, _ = cli("doctor", "--json")
    report = json.loads(out)
    assert (status, report["lane"]) == (1, None)
    [problem] = report["problems"]
    assert problem["cause"] == "job.yaml:1: devices: device 1 is listed more than once"


@pytest.mark.no_device
def test_a_library_that_the_patches_do_not_fit_is_a_problem(torch_that):
    torch_that("")
    Path("broken/accelerate.py").write_text("__version__ = '9.0'")
    report = json.loads(doctor("--json", "--config", "{runtime: nothing}").stdout)
    assert "with accelerate 9.0: accelerate.commands" in report["problems"][-1]["cause"]
    assert {patch["state"] for patch in report["patches"] if patch["library"] == "accelerate"} == {
        "is missing"
    }


@pytest.mark.no_device
def test_being_disabled_is_a_problem_and_no_job_is_run(cli, torch_that):
    torch_that("")
    os.environ["NPU_STRATEGY_DISABLE"] = "1"
    status, out, _ = cli("doctor", "--config", "sim")
    assert (status, "NPU_STRATEGY_DISABLE has turned" in out) == (1, True)
    Path("train.py").touch()
    status, _, err = cli("launch", "--config", "sim", "train.py")
    assert (status, "NPU_STRATEGY_DISABLE has turned" in err) == (2, True)


@pytest.mark.no_device
def test_the_verdict_leads_and_sound_patches_are_listed_on_request(cli, monkeypatch):
    states = {"one": "applied", "two": "applied when needed", "three": "is missing"}
    patches = [{"target": f"patch.{name}", "state": state} for name, state in states.items()]
    outcome = probe.Outcome(patches=patches, incompatible=["It does not fit."])
    monkeypatch.setattr(probe, "examine", lambda **_: outcome)
    monkeypatch.setattr(checkup, "_build_simulator", list)
    _, out, _ = cli("doctor", "--config", "sim")
    assert out.startswith("1 problem found.\n\nProblem\n  cause  It does not fit.")
    assert [name for name in states if f"patch.{name}" in out] == ["three"]
    _, out, _ = cli("doctor", "--config", "sim", "--patches")
    assert all(f"patch.{name}" in out for name in states)
