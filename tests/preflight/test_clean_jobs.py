"""Our examples, and common models under each strategy, have no error and no false warning."""

import sys

import pytest

from tests.preflight.support import of_kind, preflight

STRATEGIES = ("npu_dp", "npu_ddp", "npu_fsdp", "npu_deepspeed")
LAUNCH = (sys.executable, "-m", "npu_strategy", "launch", "--devices", "2")
EXAMPLES = [("--steps", "3", "examples/digits.py"), ("--steps", "3", "examples/device_loader.py")]
SLOW_JOBS = [
    *(("-m", "tests.preflight.jobs.models", strategy) for strategy in STRATEGIES),
    ("--steps", "3", "examples/fused_transformer.py"),
    ("--steps", "3", "examples/shared_loader.py"),
    ("examples/shared_weights.py",),
    ("--steps", "3", *LAUNCH, "examples/language_model.py"),
    ("--steps", "3", "--devices", "2", "examples/finetune_llama.py", "--tiny"),
]
JOBS = [
    pytest.param(("-m", "tests.preflight.jobs.stock"), marks=pytest.mark.full),
    *(pytest.param(job, marks=[pytest.mark.full, pytest.mark.one_lane]) for job in EXAMPLES),
    *(pytest.param(job, marks=pytest.mark.release) for job in SLOW_JOBS),
]


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job[-1])
def test_it_has_no_error_and_no_race(tmp_path, job):
    result, report = preflight(tmp_path, *job)
    assert result.returncode == 0, result.stdout + result.stderr
    assert report["steps"] > 0
    assert report["devices"]
    assert of_kind(report["findings"], "race") == []
    warnings = [finding for finding in report["findings"] if finding["severity"] == "warning"]
    assert [w for w in warnings if w["kind"] in ("cuda", "no_gradient", "unfused", "ai_cpu")] == []
    assert [w for w in warnings if "computes on the CPU" in w["message"]] == []
