"""The examples, run as a user runs them."""

import re
import sys

import pytest

from tests.support.process import ROOT, run


@pytest.mark.full
@pytest.mark.one_lane
def test_digits(tmp_path):
    result = run(sys.executable, ROOT / "examples/digits.py", cwd=tmp_path)
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", result.stdout)[1]) >= 95
    assert "Ran on: simulated" in result.stdout
    assert "summed over 4 NPUs 240 times, through HCCL" in result.stderr
    assert len(list(tmp_path.rglob("*.ckpt"))) == 1


@pytest.mark.release
@pytest.mark.timeout(1800)
def test_distilbert_follows_one_devices_loss_curve(tmp_path):
    script = ROOT / "examples/finetune_distilbert.py"
    options = "--compare", "--devices=3", "--steps=6", "--batch-size=7"
    result = run(sys.executable, script, *options, cwd=tmp_path, timeout=1800)
    losses = [float(loss) for loss in re.findall(r"│ \d+ +│ ([\d.]+)", result.stdout)]
    assert len(set(losses)) == 6
    # In each of the six steps, the weights travel in seven groups.
    assert "summed over 3 NPUs 42 times" in result.stderr
    assert float(re.search(r"Largest difference: (\S+)", result.stdout)[1]) < 1e-3
