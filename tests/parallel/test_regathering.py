"""Sharded weights travel in groups, are freed after their layer, and come again for backward."""

import copy
import gc
import itertools
from collections import Counter
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd.graph import disable_saved_tensors_hooks, save_on_cpu, saved_tensors_hooks
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from benchmarks import sharding as benchmark
from benchmarks._bytes import moved_by_comm
from npu_strategy import DataParallel, comm
from npu_strategy._sim import recorder
from npu_strategy.parallel import sharded_layers
from npu_strategy.parallel.regathering import Lockstep
from tests.comm.support import calls_of
from tests.parallel.support import DEVICES, on_cpu
from tests.parallel.test_process_state import interrupted, thread_state
from tests.parallel.test_sharding import assert_in_pieces, assert_same, full
from tests.support.lanes import needs_torch_npu
from tests.support.recorded import failed, under_recorded_kernels

half = partial(torch.autocast, "npu", torch.bfloat16)


class Chain(nn.Module):
    """Square matrices, each of which `layer(x, weight)` uses in turn."""

    def __init__(self, layer=functional.linear, count=3, width=6):
        super().__init__()
        torch.manual_seed(0)
        self.weights = nn.ParameterList(
            torch.randn(width, width) / width**0.5 for _ in range(count)
        )
        self.layer = layer

    def forward(self, x):
        for weight in self.weights:
            x = self.layer(x, weight).tanh()
        return x.float().square().mean()


def both(model, devices=DEVICES):
    """The model sharded, and on one NPU."""
    return DataParallel(copy.deepcopy(model), devices, shard=True), DataParallel(model, [0])


def rows(count=8, width=6):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(1))


def allocated():
    return torch.tensor([torch.npu.memory_allocated(device) for device in DEVICES])


def recomputed(x, weight, is_reentrant):
    return checkpoint(functional.linear, x, weight, use_reentrant=is_reentrant)


def recomputed_in_a_closure(x, weight, is_reentrant):
    return checkpoint(lambda x: functional.linear(x, weight), x, use_reentrant=is_reentrant)


@pytest.mark.parametrize(
    ("layer", "context", "batch", "is_frozen"),
    [
        (functional.linear, nullcontext, 8, False),
        full(functional.linear, half, 8, False),
        (functional.linear, half, 8, True),
        (functional.linear, half, 1, False),
        full(lambda x, weight: x @ weight.T, nullcontext, 8, False),
        full(partial(recomputed, is_reentrant=False), nullcontext, 8, False),
        full(partial(recomputed_in_a_closure, is_reentrant=True), half, 8, False),
    ],
)
def test_no_device_holds_the_model_in_a_step(layer, context, batch, is_frozen):
    model = Chain(layer, count=16, width=256).requires_grad_(not is_frozen)
    size = sum(weight.nbytes for weight in model.parameters())
    parallel, x = DataParallel(model, DEVICES, shard=True), rows(batch, 256).requires_grad_()
    gc.collect()
    before = allocated()
    for device in DEVICES:
        torch.npu.reset_peak_memory_stats(device)
    with moved_by_comm() as sizes:
        with context():
            loss = parallel(x)
        # The last group has an eighth of the bytes, and so have a device's casts of its pieces.
        assert (allocated() - before).max() <= 0.25 * size
        loss.backward()
    peaks = torch.tensor([torch.npu.max_memory_allocated(device) for device in DEVICES])
    assert (peaks - before).max() <= (0.45 if is_frozen else 0.85) * size
    assert sum(sizes) <= 1.05 * 9 * size  # Two all-gathers and a reduce-scatter deliver nine.


def test_small_weights_travel_in_groups_each_time_that_a_step_calls_the_model():
    class Twice(Chain):
        def forward(self, x):
            return super().forward(x) + super().forward(x)

    parallel, alone = both(Twice(count=32), (2, 0, 3, 1))
    with calls_of("HcclAllGather") as calls:
        loss = parallel(rows())
        assert calls() == 2 * 8 * len(DEVICES)
    with calls_of("HcclReduceScatter") as calls:
        loss.backward()
        assert calls() == 2 * 8 * len(DEVICES)
    alone(rows()).backward()
    assert_same(parallel, alone)


def test_a_weight_that_was_sent_ahead_and_not_used_gets_no_gradient():
    class Skips(Chain):
        def forward(self, x):
            return sum(functional.linear(x, weight).sum() for weight in list(self.weights)[::3])

    parallel, alone = both(Skips(count=16))
    for model in (parallel, alone):
        model(rows()).backward()
    assert parallel.module.weights[1].grad is None
    assert_same(parallel, alone)


def _step_fused(weight):
    torch._fused_sgd_(
        [weight.data], [torch.ones_like(weight)], [], weight_decay=0, momentum=0, lr=0.1,
        dampening=0, nesterov=False, maximize=False, is_first_step=False,
    )  # fmt: skip


def _assign(weight):
    weight.data = weight.data * 2


WRITES = {
    "in place": torch.no_grad()(lambda weight: weight.mul_(2)),
    "through data": lambda weight: weight.data.mul_(2),
    "to some rows": lambda weight: weight.data[4:].zero_(),
    "to one row": lambda weight: weight.data[4].zero_(),
    "an assignment": _assign,
    "a fused optimizer": _step_fused,
}


@pytest.mark.one_lane
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_weight_that_was_sent_ahead_is_seen(write):
    class Writes(Chain):
        def forward(self, x):
            x = functional.linear(x, self.weights[0])
            WRITES[write](self.weights[1])
            return functional.linear(x, self.weights[1]).square().mean()

    parallel, alone = both(Writes(count=16))
    for model in (parallel, alone):
        model(rows()).backward()
    assert_same(parallel, alone)


def outcome_of(loss):
    try:
        loss.backward()
    except RuntimeError as error:
        return str(error).partition(":")[0]


@pytest.mark.one_lane
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    ("layer", "context"),
    # These save the weight, a view of it and a cast. Only the last group is kept.
    [(torch.mm, nullcontext), (functional.linear, nullcontext), (torch.mm, half)],
)
@pytest.mark.parametrize("position", [1, full(2)])
def test_backward_sees_of_a_write_what_one_device_does(write, layer, context, position):
    outcomes, models = [], both(Chain(layer))
    for model in models:
        with context():
            loss = model(rows())
        WRITES[write](model.module.weights[position])
        outcomes.append(outcome_of(loss))
    assert outcomes[0] == outcomes[1]
    assert (outcomes[0] is not None) == (write == "in place" and context is nullcontext)
    if outcomes[0] is None:
        assert_same(*models, 2e-3 if context is half else 1e-5)


@pytest.mark.one_lane
def test_backward_refuses_an_input_that_was_written_to_after_its_layer():
    def layer(x, weight):
        found = functional.linear(x := x * 2, weight)
        x.add_(1)
        return found

    outcomes = [outcome_of(model(rows())) for model in both(Chain(layer))]
    assert outcomes[0] == outcomes[1]
    assert "modified by an inplace operation" in outcomes[0]


FORMS = {
    "plain": functional.linear,
    "transposed": lambda x, weight: x @ weight.T,
    "in blocks": lambda x, weight: functional.linear(x, torch.cat([weight, -weight]))[:, 3:9],
    "some rows": lambda x, weight: functional.linear(x, weight[3:]).repeat(1, 2),
    "cut inside": lambda x, weight: x @ weight.T.contiguous(),
    "pointwise": lambda x, weight: (x[:, None] * weight).sum(-1),
}


@pytest.mark.parametrize("form", [n if n in ("plain", "in blocks") else full(n) for n in FORMS])
@pytest.mark.parametrize("batch", [3, full(1)])
def test_second_derivatives_and_a_second_pass(form, batch):
    models = both(Chain(FORMS[form]), (0, 2, 1, 3))
    for model in models:
        weights, x = list(model.parameters()), rows(batch).to("npu:0").requires_grad_()
        loss = model(x)
        gradients = torch.autograd.grad(loss, [x, *weights], create_graph=True)
        sum(gradient.square().sum() for gradient in gradients).backward(retain_graph=True)
        loss.backward()
    assert_same(*models)
    assert_in_pieces(models[0])


@pytest.mark.one_lane
def test_the_users_hooks_on_saved_tensors_get_the_weights_too():
    rounding = partial(saved_tensors_hooks, lambda t: t.detach().bfloat16(), lambda t: t.float())
    for hooks in (rounding, save_on_cpu):
        models = both(Chain())
        for model in models:
            with hooks():
                loss = model(rows())
            loss.backward()
        assert_same(*models)


class Product(nn.Module):
    def __init__(self, function, shapes):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.weights = function, nn.ParameterList(map(torch.randn, shapes))

    def forward(self, x):
        return self.function(x, *self.weights)


def products():
    """Each function in `PRODUCTS`, a call of it, and the shapes of its input and weights."""
    for space in (torch, torch.Tensor):
        yield space.mm, space.mm, (5, 6), [(6, 3)]
        yield space.matmul, space.matmul, (5, 2, 6), [(6, 3)]
        yield space.bmm, space.bmm, (5, 2, 6), [(5, 6, 3)]
        for add, shape in ((space.addmm, ()), (space.baddbmm, (5,))):
            weights = [(*shape, 5, 3), (*shape, 6, 3)]
            yield (
                add,
                lambda x, bias, weight, add=add: add(bias, x, weight),
                (*shape, 5, 6),
                weights,
            )
    yield torch.Tensor.__matmul__, torch.Tensor.__matmul__, (5, 6), [(6, 3)]
    yield torch.einsum, partial(torch.einsum, "bi,oi->bo"), (5, 6), [(3, 6)]
    yield functional.linear, functional.linear, (5, 6), [(3, 6)]
    for n in (1, 2, 3):
        for name in (f"conv{n}d", f"conv_transpose{n}d"):
            function = getattr(functional, name)
            yield function, function, (5, 4, *[3] * n), [(4, 4, *[2] * n)]
    attend = functional.multi_head_attention_forward

    def attention(x, inward, outward):
        return attend(x, x, x, 4, 2, inward / 4, None, None, None, False, 0, outward, None)[0]

    yield attend, attention, (3, 5, 4), [(12, 4), (4, 4)]


@pytest.mark.full
def test_the_weights_that_are_cast_before_they_travel_are_those_that_autocast_casts(subtests):
    assert {function for function, *_ in products()} == sharded_layers.PRODUCTS
    for function, call, shape, weights in products():
        with subtests.test(function.__name__), half():
            model, x = Product(call, weights), torch.randn(shape)
            # Casts would be the same in any case, if autocast casts these weights.
            rounded = copy.deepcopy(model).bfloat16().float()
            found, expected = (each(x) for each in both(model))
            assert found.dtype == torch.bfloat16
            assert torch.equal(DataParallel(rounded, [0])(x), expected)
            torch.testing.assert_close(*on_cpu([found, expected]), atol=0.05, rtol=0.02)


def test_a_graph_holds_one_cast_of_a_weight_that_it_uses_many_times():
    class Unrolled(nn.Sequential):
        def forward(self, x, times):
            for _ in range(times):
                x = super().forward(x)
            return x.sum()

    def held(times):
        before = torch.npu.memory_allocated(1)
        with torch.autocast("npu", torch.bfloat16):
            loss = parallel(torch.ones(4, 256), times)
        assert loss.requires_grad
        return torch.npu.memory_allocated(1) - before

    layers = [nn.Linear(256, 256, bias=False) for _ in range(4)]
    parallel = DataParallel(Unrolled(*layers), DEVICES, shard=True)
    assert held(4) < 1.2 * held(1)


@pytest.mark.one_lane
@pytest.mark.parametrize("passes", [0, 1])
def test_a_dropped_graph_leaves_nothing_for_the_garbage_collector(passes):
    parallel = DataParallel(Chain(count=16), DEVICES, shard=True)
    parallel(rows()).backward()
    gc.collect()
    before = allocated()
    gc.disable()
    try:
        with half():
            loss = parallel(rows())
        assert Lockstep.is_needed()
        for _ in range(passes):
            loss.backward(retain_graph=True)
        del loss
        assert not Lockstep.is_needed()
        assert torch.equal(allocated(), before)
    finally:
        gc.enable()


@pytest.mark.one_lane
@pytest.mark.parametrize("every", [37, full(2)])
def test_ctrl_c_leaves_no_hooks_behind(every):
    def train():
        parallel(rows()).backward()

    def state():
        with disable_saved_tensors_hooks("A hook was left behind."):
            return thread_state()

    parallel, alone = both(Chain(count=2), (1, 0))
    train()
    before = state()
    for moment in itertools.count(0, every):
        if (error := interrupted(train, moment)) is None:
            break
        assert state() == before, moment
        del error
    assert moment > 100
    for model in (parallel, alone):
        model.zero_grad()
        with save_on_cpu():
            model(rows()).backward()
    assert_same(parallel, alone)


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node")  # A transfer's node has no stream.
def test_backward_gathers_on_the_streams_of_the_forward_pass():
    parallel, alone = both(Chain())
    alone(rows()).backward()
    torch.npu.synchronize(1)
    streams = []
    stock = comm.transports.launch

    def launch(batch, **options):
        streams.append(torch.npu.current_stream(1))
        stock(batch, **options)

    with mock.patch.object(comm.transports, "launch", launch):
        with torch.npu.stream(side := torch.npu.Stream(1)):
            loss = parallel(rows())
        loss.backward()
    side.synchronize()
    assert all(stream == side for stream in streams)
    assert_same(parallel, alone)


class ListCalls(TorchDispatchMode):
    """Counts the calls of functions of lists, by device."""

    def __init__(self):
        super().__init__()
        self.by_device = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "_foreach_" in func.__name__ or "_fused_" in func.__name__:
            self.by_device[args[0][0].device.index] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("options", [{}, full({"fused": True})])
def test_clipping_and_an_optimizer_take_as_many_calls_for_any_number_of_weights(options):
    counts = []
    for count in (2, 6):
        parallel = DataParallel(Chain(count=count), DEVICES, shard=True)
        optimizer = torch.optim.AdamW(parallel.parameters(), **options)
        parallel(rows()).backward()
        with ListCalls() as calls, moved_by_comm() as sizes:
            nn.utils.clip_grad_norm_(parallel.parameters(), 0.01)
            optimizer.step()
        counts.append((calls.by_device, len(sizes)))
    assert counts[0] == counts[1]
    assert counts[0][0][3] >= 3


@pytest.mark.one_lane
@pytest.mark.parametrize("order", [2, *map(full, (1, 0.5, torch.inf))])
def test_the_norm_of_the_gradients(order):
    models, norms = both(Chain(width=3)), []
    for model in models:
        model(rows(width=3)).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01, order))
    torch.testing.assert_close(*on_cpu(norms))
    assert_same(*models)


@pytest.mark.full
@pytest.mark.one_lane
@pytest.mark.parametrize("name", ["checkpointing", "a large tied table"])
def test_a_step_moves_little_more_than_fsdp_and_peaks_below_twice_the_weights(name):
    for figure in benchmark.compare(name, benchmark.CASES[name]):
        assert figure.theirs / figure.ours >= figure.target, figure


def steps_with_torch_npus_kernels():
    found = []
    for case in (benchmark.Case(), benchmark.Case(is_mixed=True)):
        model = benchmark.LanguageModel(case)
        size = sum(weight.nbytes for weight in model.parameters())
        with recorder.counting() as launches:
            peak = benchmark.of_ours(model, case).peak
        found.append((failed(launches), peak / size))
    return found


@pytest.mark.full
@needs_torch_npu
def test_torch_npus_kernels_keep_no_copy_and_get_their_own_devices_memory():
    for failures, peak in under_recorded_kernels(steps_with_torch_npus_kernels):
        assert failures == []
        assert peak <= 1.6
