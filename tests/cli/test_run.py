import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.support import COMMAND, npu_strategy
from tests.config.support import CONFIGS

pytestmark = pytest.mark.no_device

REPORT = """
import json, os, sys
from npu_strategy._config import active
mask = os.environ["ASCEND_RT_VISIBLE_DEVICES"]
print(json.dumps([__name__, sys.argv[1:], input(), mask, str(active().allocator.limit)]))
sys.exit(7)
"""


@pytest.mark.parametrize("target", [["my script.py"], ["-m", "my script"], ["--", "my script.py"]])
def test_arguments_input_config_and_exit_code_are_passed_on(target):
    Path("my script.py").write_text(REPORT)
    os.environ["NPU_STRATEGY_CONFIG"] = "beaten-by-the-argument.yaml"
    words = ["--", "--config", "x", "-h", "", "a b", "$(touch ran); *", "--"]
    config = ["--config", CONFIGS / "sim.yaml", "--set", "allocator.limit=1GiB"]
    result = npu_strategy("run", *config, *target, *words, input="typed\n")
    assert (result.returncode, result.stderr) == (7, "")
    assert json.loads(result.stdout) == ["__main__", words, "typed", "1,3", "1GiB"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_signals_reach_a_program(number):
    command = [*COMMAND, "run", "-c", "sim", "sh", "-c", "echo $NPU_SIM_DEVICES; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"4\n"
        process.send_signal(number)
        assert process.wait(30) == -number


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "no such script or program: missing.py"),
        (["train.ipynb"], "train.ipynb is a notebook; convert it first"),
        (["job.yaml", "train.py"], "write: run --config job.yaml SCRIPT"),
        (["--config", "job.yaml", "train.py"], "job.yaml:1: runtime: 'gpu' is not one of"),
    ],
)
def test_nothing_starts_after_a_user_error(cli, words, message, monkeypatch):
    Path("job.yaml").write_text("runtime: gpu")
    Path("train.py").touch()
    monkeypatch.setattr(os, "execv", lambda *_: pytest.fail("the script was started"))
    status, _, err = cli("run", *words)
    assert status == 2
    assert message in err


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "npu_strategy", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "pydantic", "rich", "yaml", "npu_strategy._runtime"}
    assert "check" in result.stdout


def test_a_reader_that_leaves_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "check", "sim"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=60)
    os.close(writer)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")


def test_a_full_disk_causes_no_traceback():
    with Path("/dev/full").open("w") as full:
        command = [*COMMAND, "check", "sim", "--json"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, timeout=60)
    assert result.returncode == 1
    assert result.stderr == "npu-strategy: output: No space left on device\n"
