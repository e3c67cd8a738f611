"""The operator checks, against what people have reported from hardware."""

import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from npu_strategy._sim.preflight.dry_run import rules, table
from npu_strategy._sim.preflight.dry_run.trace import Trace
from tests.support.lanes import needs_built_in_device, needs_torch_npu
from tests.support.process import ROOT, last_json, run


def run_cases(*groups, directory, **variables):
    variables = {"NPU_STRATEGY_PREFLIGHT": directory, "TASK_QUEUE_ENABLE": 0, **variables}
    return last_json(
        run(sys.executable, "-m", "tests.preflight.operator_cases", *groups, **variables)
    )


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_cases("observables", "calls", "models", directory=tmp_path_factory.mktemp("checks"))


def alarms(result):
    return [finding for finding in result["found"] if finding["severity"] != "note"]


@pytest.mark.parametrize(
    ("case", "operator", "words"),
    [
        ("repeat_interleave", "aten::repeat_interleave.self_int", "refuses float64"),
        ("expm1", "aten::expm1", "aclnnExpm1 refuses float64"),
        ("index", "aten::index.Tensor", "aclnnIndex refuses complex64"),
        ("cat complex128", "aten::cat", "aclnnCat refuses complex128"),
        ("copy of rank 9", "aten::contiguous", "more than 8 dimensions"),
        ("mask of one row", "npu::npu_fusion_attention", "the mask has one of the shapes"),
    ],
)
def test_what_hardware_refused_is_an_error(results, case, operator, words):
    (finding,) = alarms(results[case])
    assert (finding["kind"], finding["severity"], finding["count"]) == ("refused", "error", 1)
    assert finding["operator"] == operator
    assert words in finding["message"]
    assert finding["evidence"]
    assert finding["remedy"]


@pytest.mark.parametrize(
    ("case", "operator"),
    [
        ("encoder layer", "aten::_transformer_encoder_layer_fwd"),
        ("determinant", "aten::_linalg_det"),
        ("scatter_reduce mean", "aten::scatter_reduce.two"),
        ("scatter_reduce amax", "aten::scatter_reduce.two"),
        ("embedding_bag backward", "aten::_embedding_bag_backward"),
        ("another thread", "aten::lgamma"),
        ("fused Adam", "aten::_fused_adam_"),
    ],
)
def test_what_runs_on_the_cpu_is_a_warning(results, case, operator):
    (finding,) = alarms(results[case])
    assert (finding["kind"], finding["severity"]) == ("cpu_fallback", "warning")
    assert finding["operator"] == operator


@pytest.mark.parametrize(
    "case",
    [
        "repeat_interleave float32",
        "cat complex64",
        "cat float64",
        "copy of rank 8",
        "transfer of rank 9",
        "cast to bfloat16",
        "scatter_reduce sum",
        "isin",
        "fused AdamW",
        # The documents deny these two, and the source accepts them.
        "cumsum of bool",
        "erf of bfloat16",
        # The simulator's backward pass is not Ascend's.
        "attention backward",
        "dropout backward",
        "pooling backward",
    ],
)
def test_what_ascend_runs_is_left_clean(results, case):
    assert alarms(results[case]) == []


@pytest.mark.parametrize("case", ["masked rows", "packed LSTM", "packed GRU", "packed RNN"])
def test_sizes_that_ascend_would_not_see_give_no_refusal(results, case):
    assert [finding for finding in alarms(results[case]) if finding["kind"] == "refused"] == []


@pytest.mark.parametrize("case", ["mask of another shape", "cast from float8", "strided swiglu"])
def test_a_refusal_without_hard_evidence_is_a_warning(results, case):
    (finding,) = alarms(results[case])
    assert (finding["kind"], finding["severity"]) == ("refused", "warning")


def test_a_broken_limit_is_named_with_its_numbers(results):
    (finding,) = alarms(results["too many sequences"])
    assert "at most 2048 sequences" in finding["message"]


def test_transfers_and_collectives_still_move_data(results):
    assert results["gather"] == {"value": {"gathered": [4, 5, 6]}, "found": []}


def test_each_call_counts_towards_one_finding(results):
    assert [finding["count"] for finding in results["five calls"]["found"]] == [5]


def test_a_call_that_the_cpu_refuses_too_only_raises(results):
    assert "cannot be multiplied" in results["wrong on any device"]["value"]
    assert results["wrong on any device"]["found"] == []


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("model", ["llama", "bert", "resnet", "unet"])
def test_a_training_step_is_clean(results, model, dtype):
    assert results[f"{model} {dtype}"]["value"] == "npu"
    assert alarms(results[f"{model} {dtype}"]) == []


@pytest.mark.full
def test_the_checks_change_no_value_draw_or_statistic(results):
    plain = run_cases("observables", directory=None)
    assert plain["start"]["found"] == plain["observables"]["found"] == []
    assert alarms(results["observables"])
    assert results["observables"]["value"] == plain["observables"]["value"]


@pytest.mark.full
def test_a_first_generation_chip_has_no_bfloat16_and_no_table(tmp_path):
    results = run_cases("cast", directory=tmp_path, NPU_SIM_CHIP="Ascend910A")
    (finding,) = alarms(results["cast to bfloat16"])
    assert (finding["severity"], finding["message"]) == ("error", "Ascend910A has no bfloat16.")
    assert {finding["kind"] for finding in results["repeat_interleave float32"]["found"]} == {
        "not_checked"
    }


@needs_built_in_device
def test_one_note_says_what_torch_npu_would_add(results):
    (note,) = results["start"]["found"]
    assert (note["kind"], note["severity"]) == ("not_checked", "note")
    assert "Install torch-npu" in note["remedy"]
    assert "pip install 'torch-npu==" in note["remedy"]


@needs_torch_npu
@pytest.mark.smoke
def test_the_dry_run_starts_and_finds_what_only_torch_npus_kernels_show(tmp_path):
    results = run_cases("smoke", directory=tmp_path)
    assert results["start"]["found"] == []
    found = [(each["severity"], each["operator"]) for each in results["matmul backward"]["found"]]
    assert found == [("error", "aten::matmul"), ("error", "aten::matmul (backward)")]
    assert alarms(results["split batch norm in bfloat16"]) == []


@needs_torch_npu
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("randint", [("refused", "aten::random_.from", 1)]),
        (
            "matmul backward",
            [("refused", "aten::matmul", 1), ("refused", "aten::matmul (backward)", 1)],
        ),
        ("variances", [("cpu_fallback", "aten::var.correction", 1)]),
        ("another library", [("cpu_fallback", "an operator without an Ascend kernel", 1)]),
        ("graph engine", [("not_checked", "aten::linalg_vector_norm", 1)]),
    ],
)
def test_what_only_the_dry_run_finds(results, case, expected):
    assert [(f["kind"], f["operator"], f["count"]) for f in results[case]["found"]] == expected


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("events", "chip", "kind", "severity"),
    [
        ("call aclnnNobodyKnows 0:0:1", "Ascend910B2", "not_checked", "note"),
        ("call aclnnIndex 0:16:1", "Ascend950PR_9599", "not_checked", "note"),
        ("call aclnnIndex 0:999:1", "Ascend910B2", "not_checked", "note"),
        ("graph_engine", "Ascend910B2", "not_checked", "note"),
        ("guessed\nraised Class values are too large", "Ascend910B2", "not_checked", "note"),
        ("raised Class values are too large", "Ascend910B2", "refused", "error"),
        ("raised CANN takes no such dtype\nerror_code 01002", "Ascend910B2", "refused", "error"),
        ("raised No such function\nerror_code 00008", "Ascend910B2", "not_checked", "note"),
        ("runtime_failed\nraised A call failed", "Ascend910B2", "not_checked", "note"),
        ("call aclnnMul 0:16:1 1:17:1 2:17:1", "Ascend910B2", "ai_cpu", "warning"),
        ("call aclnnCumprod 0:0:1", "Ascend910B2", "ai_cpu", "note"),
        ("call aclnnConvolution 0:11:4", "Ascend910B2", "refused", "warning"),
    ],
)
def test_only_hard_evidence_makes_an_error_and_the_unknown_is_not_fine(
    events, chip, kind, severity
):
    (finding,) = rules.findings_of(Trace.parse(f"operator aten::any\n{events}"), chip)
    assert (finding.kind, finding.severity) == (kind, severity)


@pytest.mark.no_device
def test_messages_that_differ_only_in_sizes_merge():
    first, second = (
        rules.findings_of(Trace.parse(f"operator aten::any\nraised {said}"), "Ascend910B2")
        for said in ("float16 in 3-D, but got [2, 3]", "float16 in 3-D, but got [4, 5, 6]")
    )
    assert first == second
    assert "float16 in 3-D, but got [2, 3]" in first[0].message


@pytest.mark.no_device
def test_recorded_refusals_agree_with_the_table():
    refusals = [row[3:] for row in table.rows_of("verdicts.txt") if len(row) == 6]
    assert refusals
    for function, position, dtype in refusals:
        fast = table.ai_core_dtypes(function, int(position))
        assert dtype not in (
            table.limits_of(function)[int(position)].source if fast is None else fast
        )


@needs_torch_npu
@pytest.mark.release
def test_recorded_verdicts_are_what_the_dry_run_finds_today(tmp_path):
    recorded = Path(table.__file__).with_name("verdicts.txt").read_text()
    if f" torch-npu {version('torch-npu')} " not in recorded.partition("\n")[0]:
        pytest.skip("the verdicts were recorded from another release of torch-npu")
    today = tmp_path / "verdicts.txt"
    command = sys.executable, "-m", "tests.preflight.record_verdicts", today
    run(*command, config=None, cwd=ROOT, timeout=3600)
    assert today.read_text().splitlines() == recorded.splitlines()
