"""What people meet on Ascend: each kind of finding, beside controls that must stay clean."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from npu_strategy._config import Config
from npu_strategy._sim.preflight import failures
from npu_strategy._sim.preflight.records import Entry
from npu_strategy.cli.preflight import endings
from npu_strategy.cli.preflight.keeper import Outcome
from tests.preflight.support import record, run_job

JOBS = Path(__file__).with_name("jobs")
KINDS = "cuda|cpu_fallback|no_gradient|unfused|ai_cpu|race|not_checked"
COMPILED = ("warned_not_checked_compile", "clean_under_dynamo")


def cases(job, prefix):
    names = re.findall(rf"^def ({prefix}\w+)", (JOBS / f"{job}.py").read_text(), re.MULTILINE)
    return [name for name in names if name not in COMPILED]


def alarms(findings):
    return [finding for finding in findings if finding["severity"] != "note"]


@pytest.fixture(scope="module")
def habits(tmp_path_factory):
    return run_job(tmp_path_factory.mktemp("habits"), "habits")[1]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    # A simulated operator waits this long for its stream, which is less than the slow rank takes.
    return run_job(tmp_path_factory.mktemp("ranks"), "ranks", NPU_SIM_KERNEL_TIMEOUT_MS=5000)


@pytest.mark.parametrize("case", cases("habits", "warned"))
def test_a_fault_is_one_alarm_at_its_line_with_a_remedy(habits, case):
    (finding,) = alarms(habits[case])
    assert finding["kind"] == re.search(KINDS, case)[0]
    assert finding["source"].endswith("# blamed")
    assert finding["remedy"]
    is_certain_race = finding["kind"] == "race" and case != "warned_race_numpy"
    assert finding["severity"] == ("error" if is_certain_race else "warning")


@pytest.mark.parametrize("case", cases("habits", "noted"))
def test_what_may_be_harmless_is_a_note(habits, case):
    (note,) = (each for each in habits[case] if each["kind"] == re.search(KINDS, case)[0])
    assert note["source"].endswith("# blamed")
    assert alarms(habits[case]) == []


@pytest.mark.parametrize("case", [*cases("habits", "clean"), "ones", "train", None])
def test_code_that_is_fine_stays_clean(habits, case):
    assert alarms(habits[case]) == []
    unwanted = {"unfused", "ai_cpu", *re.findall(KINDS, case or "")}
    assert not unwanted & {finding["kind"] for finding in habits[case]}


def test_findings_name_the_weights_the_model_and_the_size(habits):
    assert "gradient: body.weight, body.bias." in alarms(habits["warned_no_gradient"])[0]["message"]
    assert alarms(habits["warned_cpu_fallback_of_a_model"])[0]["operator"] == "Sequential"
    assert alarms(habits["warned_unfused_by_hand"])[0]["bytes"] == 2 * 128 * 128 * 4


def test_a_model_on_the_cpu_is_counted_from_its_second_step(habits):
    assert alarms(habits["warned_cpu_fallback_of_a_model"])[0]["count"] == 3


@pytest.mark.full
@pytest.mark.one_lane
def test_inductor_is_a_warning_and_the_checks_break_no_graph(tmp_path):
    _, found = run_job(tmp_path, "habits", "--compile")
    (finding,) = alarms(found["warned_not_checked_compile"])
    assert (finding["operator"], finding["source"][-8:]) == ("torch.compile", "# blamed")
    assert alarms(found["clean_under_dynamo"]) == []


@pytest.mark.full
@pytest.mark.parametrize(
    ("case", "lines", "words"),
    [
        ("disagree", 2, "the ranks disagree"),
        ("one_leaves", 1, "a rank that has gone"),
        ("wait_in_two_groups", 1, "every rank waits for another"),
        ("wait_in_hccl_and_gloo", 2, "every rank waits for another"),
        ("pile_up", 1, "communicators pile up"),
        ("killed", 1, "was killed or crashed"),
        ("exits", 1, "called sys.exit"),
        ("raises_under_a_handler", 1, "raised an exception"),
    ],
)
def test_whatever_stops_a_rank_is_a_finding_at_its_line(ranks, case, lines, words):
    found = alarms(ranks[1][case])
    assert len({finding["line"] for finding in found}) == lines, found
    for finding in found:
        assert words in finding["message"]
        assert finding["source"].endswith("# blamed")
        assert finding["remedy"]


@pytest.mark.full
@pytest.mark.parametrize("case", cases("ranks", "clean"))
def test_ranks_that_are_slow_or_tidy_end_well(ranks, case):
    printed, found = ranks
    assert set(re.findall(rf"<{case} (\S+)>", printed)) == {"0"}
    assert alarms(found[case]) == []


def load_from_cuda():
    torch.serialization.default_restore_location(torch.UntypedStorage(1), "cuda:0")


def wrapped():
    try:
        import flash_attn.ops  # noqa: F401
    except ImportError as error:
        raise RuntimeError("the model could not be built") from error


@pytest.mark.filterwarnings("ignore:Attempted to get default timeout")
@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="this torch has CUDA")
@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: torch.ones(1).cuda(), "has no CUDA"),
        (lambda: torch.ones(1, device="cuda"), "has no CUDA"),
        (lambda: torch.cuda.set_device(0), "has no CUDA"),
        (torch.cuda.synchronize, "has no CUDA"),
        (torch.cuda.Event, "has no CUDA"),
        (lambda: torch.Generator("cuda"), "has no CUDA"),
        (load_from_cuda, "map_location"),
        (
            lambda: dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1),
            "hccl",
        ),
        (wrapped, "flash_attn is made for CUDA"),
        (lambda: torch.ones(2).npu() + torch.ones(2), "left behind"),
        (lambda: torch.ones(2).npu().numpy(), ".is_cuda"),
        (lambda: torch.ones(1, 2, 2, 2).npu().to(memory_format=torch.channels_last), "channels"),
        (lambda: int("cuda"), "Mend this error first"),
    ],
)
def test_a_known_cause_gets_its_remedy(call, remedy):
    with pytest.raises(Exception) as raised:  # noqa: PT011
        call()
    entry = failures.uncaught(raised.value)
    assert remedy in entry.remedy, entry
    assert entry.file == __file__


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("devices", "used", "severities"),
    [("all", 1, ["note"]), ([0, 1], 1, ["warning"]), (2, 2, []), ("all", 4, [])],
)
def test_idle_devices_are_a_warning_only_if_the_user_named_them(devices, used, severities):
    config = Config(runtime="sim", devices=devices, sim={"devices": 4})
    outcome = Outcome(0, [record(peaks={device: 1}) for device in range(used)])
    assert [entry.severity for entry in endings.idle_devices(outcome, config)] == severities


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("evidence", "is_hinted"),
    [(None, True), ("OSError: [Errno 18] Invalid cross-device link", True), ("KeyError: 1", False)],
)
def test_the_overlay_is_suspected_unless_another_error_is_known(evidence, is_hinted):
    raised = [Entry("failed", "error", "", "", evidence, "", "train.py", 7)] if evidence else []
    outcome = Outcome(1, [record(raised, exit_status=1)], writes=object())
    assert ("--keep-writes" in next(endings.findings_of(outcome)).remedy) == is_hinted


@pytest.mark.no_device
def test_a_rank_that_is_killed_has_a_line_unless_another_raised_first():
    killed = record(ending=endings.Ending.NONE, last_line="/a:b/train.py:7")
    for others, lines in (([], [("/a:b/train.py", 7)]), ([record(exit_status=1)], [])):
        found = endings.findings_of(Outcome(1, [killed, *others]))
        assert [(entry.file, entry.line) for entry in found if entry.file] == lines
