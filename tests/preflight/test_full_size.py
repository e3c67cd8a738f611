"""`preflight --shapes-only` on whole jobs: their peaks, their launchers and their weights."""

import json
import re
import sys

import pytest

from benchmarks import full_size
from npu_strategy import _env, _sim
from tests.preflight.support import preflight
from tests.support.lanes import LANE
from tests.support.process import ROOT, last_json, run

GIB = 2**30
LLAMA = ROOT / "benchmarks/jobs/train_llama.py"
SHARDED = ROOT / "tests/preflight/jobs/sharded.py"


@pytest.mark.full
def test_llama_7b_on_eight_devices_fits_and_needs_little_of_the_host(tmp_path):
    path = tmp_path / "report.json"
    cost = full_size.run(full_size.JOBS["Llama 2 7B, FSDP on 8"], path)
    report = json.loads(path.read_text())
    (device,) = report["devices"]
    # An eighth of the weights, their gradients, two moments and AdamW's temporary, in float32.
    assert device["memory"]["tensor_bytes"] == pytest.approx(5 * 4 * 6.738e9 / 8, rel=0.01)
    assert report["steps"] == 3
    assert [each for each in report["findings"] if each["severity"] != "note"] == []
    assert cost.resident_bytes < full_size.MOST_BYTES


@pytest.mark.release
def test_llama_7b_trains_in_mixed_precision_on_eight_devices_of_one_process(tmp_path):
    options = ["--strategy", "npu_dp_sharded", "--devices", 8, "--batch", 8]
    full_size.run([LLAMA, "7b", "--precision", "bf16-mixed", *options], path := tmp_path / "r.json")
    report, weights = json.loads(path.read_text()), 4 * 6.738e9
    assert (report["verdict"]["result"], report["steps"]) == ("fits", 3)
    assert [each for each in report["findings"] if each["severity"] != "note"] == []
    assert len(report["devices"]) == 8
    for device in report["devices"]:
        held = device["memory"]["by_kind"]
        assert held["weights"] == pytest.approx(weights / 8, rel=0.01)
        assert held["optimizer state"] == pytest.approx(2 * weights / 8, rel=0.01)
        assert held.get("buffers of parallelism", 0) < weights / 6


@pytest.mark.release
@pytest.mark.parametrize(
    "options",
    [
        "",
        "--lora --recompute",
        "--strategy npu_ddp --devices 2",
        "--strategy npu_fsdp --devices 2",
        "--strategy npu_deepspeed --devices 2",
        "--strategy npu_dp --devices 2",
        "--strategy npu_dp_sharded --devices 2",
    ],
)
def test_the_peak_is_that_of_the_computed_run(options):
    def peak(**variables):
        sizes = ["small", "--tokens", 512, "--batch", 2, "--precision", "32-true"]
        # Otherwise it depends on a timer whether torch_npu still holds DDP's first bucket.
        variables["MULTI_STREAM_MEMORY_REUSE"] = 1
        result = run(sys.executable, LLAMA, *sizes, *options.split(), **variables)
        return int(re.search(r"peak of allocated bytes: (\d+)", result.stdout)[1])

    predicted, computed = peak(**{_env.SHAPES_ONLY: 1}), peak()
    print(f"predicted {predicted}, computed {computed}")
    # torch_npu's kernels hold more than the CPU's, such as a causal mask of 4 MiB for each layer.
    most = computed + 15 * 2**20 if isinstance(LANE, _sim.Vendor) else 1.01 * computed
    assert 0.99 * computed <= predicted <= most


# Nothing listens at that port, and no other host's launcher runs.
LAUNCHERS = {
    "torch": "torchrun --nnodes 2 --nproc-per-node 8 --master-addr 127.0.0.1 --master-port 9",
    "accelerate": "accelerate launch --use_fsdp --num_machines 2 --num_processes 16"
    " --machine_rank 0 --main_process_ip 127.0.0.1 --main_process_port 9",
    "deepspeed": "deepspeed --hostfile {hosts}",
    "fabric": "",
    "spawn": "",
}


@pytest.mark.parametrize(
    "framework",
    [
        pytest.param(name, marks=[pytest.mark.full, pytest.mark.one_lane])
        if name == "torch"
        else pytest.param(name, marks=pytest.mark.release)
        for name in LAUNCHERS
    ],
)
def test_rank_0_stands_for_the_rest(tmp_path, framework):
    (hosts := tmp_path / "hosts").write_text("127.0.0.1 slots=8\n127.0.0.2 slots=8\n")
    launcher = LAUNCHERS[framework].format(hosts=hosts).split()
    result, report = preflight(tmp_path, "--shapes-only", *launcher, SHARDED, framework)
    assert result.returncode == 0, f"{result.stdout}\n{result.stderr}"
    assert report["steps"] == 3
    others = 1 if framework == "spawn" else 15
    assert any(f"the {others} other" in each for each in report["verdict"]["leaves_out"])
    (device,) = report["devices"]
    assert device["peak_bytes"] > (16 if framework == "spawn" else 2) * GIB


@pytest.mark.release
def test_a_model_loads_from_its_config(tmp_path):
    job = ["-m", "tests.preflight.jobs.without_weights", tmp_path]
    hub = {"HF_HOME": tmp_path / "hub", "HF_HUB_OFFLINE": 1}
    result, report = preflight(tmp_path, "--shapes-only", *job, **hub)
    assert (report["status"], report["steps"]) == (0, 3), result.stderr


@pytest.mark.full
@pytest.mark.one_lane
def test_no_habit_of_a_library_hides_the_peak(tmp_path):
    job = ["-m", "tests.preflight.jobs.shapes_libraries", tmp_path]
    result, report = preflight(tmp_path, "--shapes-only", *job)
    assert (report["status"], report["steps"]) == (0, 3), result.stderr
    assert "generated 3" in result.stdout
    assert "backbone: LlamaForCausalLM" in result.stdout
    assert report["verdict"]["result"] is None
    assert "each of its optimizers" in report["verdict"]["reason"]


@pytest.mark.release
def test_no_operator_gives_a_wrong_value_as_known():
    command = sys.executable, "-m", "tests.preflight.jobs.shapes_sweep"
    outcomes = last_json(run(*command, cwd=ROOT, timeout=3000, **{_env.SHAPES_ONLY: 1}))
    assert len(outcomes["known"]["right"]) > 400
    assert "wrong" not in outcomes["known"] | outcomes["hollow"]
    # What these keep for backward has another form under torch_npu.
    assert all(
        re.search("batch_norm|max_pool", op) for op in outcomes["known"].get("other shape", ())
    )
