"""npu_dp under recorded kernels: where torch_npu's own kernels are launched, and how many."""

import warnings

import pytest
import torch
from torch import nn

from npu_strategy import DataParallel
from npu_strategy._sim import recorder
from npu_strategy.cli.selftest import checks
from npu_strategy.parallel import comparison
from tests.parallel import sweep
from tests.parallel.support import DEVICES
from tests.support.lanes import needs_torch_npu
from tests.support.recorded import failed, under_recorded_kernels

pytestmark = needs_torch_npu
# Four devices launch each kernel four times. The rest is for transfers and partial results.
MOST_LAUNCHES = 7
SCALAR = torch.tensor(0.3)


def launches_of_a_step(model, batch, devices, mixed=False):
    parallel = DataParallel(model, devices)
    model.zero_grad()
    with recorder.counting() as launches:
        with torch.autocast("npu", torch.bfloat16, enabled=mixed):
            loss = parallel(batch).sum()
        loss.backward()
    return launches


def compare_with_one_device(model, batch, mixed=False):
    alone, shared = (launches_of_a_step(model, batch, each, mixed) for each in ([0], DEVICES))
    return {
        "failed": failed(shared),
        "devices": sorted({launch.device for launch in shared}),
        "counts": [alone.total(), shared.total()],
    }


def assert_shared_well(found):
    alone, shared = found["counts"]
    assert (found["failed"], found["devices"]) == ([], list(DEVICES))
    assert alone < shared <= MOST_LAUNCHES * alone


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.Conv1d(4, 4, 1))

    def forward(self, x):
        x = self.layers(x)
        x = torch.where(x > 0, SCALAR, torch.minimum(SCALAR, SCALAR * x)) + 2 // x.detach()
        return torch.fft.rfft(x).abs()


class Attention(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)


def attention_with_dropout():
    """On one device and on four: where masks are drawn, where softmaxes run, and the generator."""
    model, batch, found = Attention(16, 16), torch.ones(8, 2, 4, 16), []
    launches_of_a_step(model, batch, DEVICES, mixed=True)  # This one also makes the trial.
    for devices in ([0], DEVICES):
        torch.manual_seed(0)
        launches = launches_of_a_step(model, batch, devices, mixed=True)
        where = {
            name: sorted({launch.device for launch in launches if name in launch.function})
            for name in ("aclnnDropoutGenMaskV2", "aclnnSoftmax")
        }
        offsets = [generator.get_offset() for generator in torch.npu.default_generators[:4]]
        found.append([*where.values(), offsets, failed(launches)])
    return found


def error_of(function):
    try:
        function()
    except RuntimeError as error:
        return str(error)


def a_few_cases():
    first, second = (torch.ones(4).to(index) for index in (0, 1))
    with recorder.counting() as launches:
        second * second
        error = error_of(lambda: first + second)
    results = {"counted": [[*launch, n] for launch, n in launches.items()], "error": error}
    results["mixture"] = compare_with_one_device(Mixture(), torch.ones(8, 2, 4))
    pair = [torch.ones(size, 99, dtype=torch.bfloat16) for size in (1, 999)]
    on_devices = [[tensor.to(index) for tensor in pair] for index in (0, 1)]
    with recorder.counting() as launches:
        verdicts = comparison.are_equal(*on_devices)
    results["comparison"] = verdicts, failed(launches), sorted({each.function for each in launches})
    results["dropout"] = attention_with_dropout()
    with recorder.counting() as launches:
        for check in checks.CHECKS:
            if check.__name__.startswith("data_parallel") and "cpu" not in check.__name__:
                check([torch.device("npu", index) for index in DEVICES])
    results["selftest"] = failed(launches), sorted({launch.function for launch in launches})
    return results


@pytest.fixture(scope="module")
def few():
    return under_recorded_kernels(a_few_cases)


@pytest.mark.smoke
def test_launches_are_counted_and_one_with_another_devices_memory_fails(few):
    assert sorted(few["counted"]) == [["aclnnAdd", 0, True, 1], ["aclnnMul", 1, False, 1]]
    assert "aclnnAdd was launched on npu:0 with memory of npu:1" in few["error"]


@pytest.mark.smoke
def test_cpu_scalars_ffts_and_batch_norm_are_launched_where_their_memory_is(few):
    assert_shared_well(few["mixture"])


@pytest.mark.smoke
def test_attention_with_dropout_draws_as_the_fused_kernel_does_and_is_shared(few):
    alone, shared = few["dropout"]
    offsets = alone[2]
    assert offsets[0] > 0
    assert alone == [[0], [], offsets, []]
    assert shared == [[0], list(DEVICES), offsets, []]


@pytest.mark.smoke
def test_torch_npus_kernels_take_the_self_tests_models(few):
    failures, functions = few["selftest"]
    assert failures == []
    assert {"aclnnBatchNormStats", "aclnnFlashAttentionScore"} <= set(functions)
    assert any(not name.startswith("aclnn") for name in functions)  # The graph engine's.


@pytest.mark.smoke
def test_a_comparison_of_copies_launches_common_kernels_and_trusts_no_zeros(few):
    kernels = ["aclnnCat", "aclnnInplaceCopy", "aclnnInplaceZero", "aclnnMm"]
    assert few["comparison"] == [[False, False], [], kernels]


def all_models():
    from tests.parallel.test_models import MODELS

    warnings.simplefilter("ignore")
    return {
        f"{name}, bfloat16" if mixed else name: compare_with_one_device(*build(), mixed)
        for name, build in MODELS.items()
        for mixed in (False, True)
    }


@pytest.mark.full
def test_no_model_launches_with_another_devices_memory_or_too_often(subtests):
    for name, found in under_recorded_kernels(all_models).items():
        with subtests.test(name):
            assert_shared_well(found)


def all_rules():
    from tests.operators.test_data_parallel import CASES, OTHERS
    from tests.parallel import test_rules

    with recorder.counting() as launches:
        failures = test_rules.sweep_a_few_samples()
        for function, *args in (CASES | OTHERS).values():
            sweep.check(function, args, {}, start=1, every=3)
    return failures, failed(launches), sorted(test_rules.unswept())


@pytest.mark.full
@pytest.mark.timeout(3000)
def test_no_rule_launches_with_another_devices_memory():
    failures, failed_launches, unswept = under_recorded_kernels(all_rules)
    assert (failures, failed_launches) == ({}, [])
    assert unswept == []
