"""`DataParallel(shard=True)`: one device's results, while everything stays in pieces."""

import copy
import gc
import io
import pickle
import threading
from functools import partial

import pytest
import torch
from torch import nn, optim

import npu_strategy
from npu_strategy import DataParallel
from npu_strategy.parallel import sharding
from npu_strategy.parallel.split import is_sharded
from tests.parallel.support import DEVICES, devices_of, on_cpu
from tests.support.versions import torchscript

full = partial(pytest.param, marks=pytest.mark.full)


class Net(nn.Module):
    """Its rows divide unevenly, one matrix has fewer rows than devices, and two are tied."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(9, 6), nn.Linear(6, 9)
        self.body = nn.Sequential(nn.Linear(6, 3), nn.Tanh(), nn.Linear(3, 6))
        self.head.weight = self.table.weight

    def forward(self, ids):
        return nn.functional.cross_entropy(self.head(self.body(self.table(ids))), ids.flip(0))


IDS = torch.tensor([1, 4, 0, 8, 2, 2, 7])


def matrices(model):
    return [weight for weight in model.parameters() if weight.ndim > 1]


def train(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(IDS).backward()
        model(IDS[:5]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def assert_same(found, expected, tolerance=1e-5):
    states = [
        [(weight, weight.grad) for weight in model.parameters()] for model in (found, expected)
    ]
    torch.testing.assert_close(*on_cpu(states), atol=tolerance, rtol=tolerance)


def assert_in_pieces(model, optimizer=None):
    for weight in matrices(model):
        state = optimizer.state.get(weight, {}).values() if optimizer else ()
        alike = [t for t in (weight, weight.grad, *state) if getattr(t, "shape", 0) == weight.shape]
        assert all(map(is_sharded, alike))
        assert all(p.untyped_storage().nbytes() < t.nbytes for t in alike for p in t.pieces)


def pair(make=Net, devices=DEVICES, **options):
    return DataParallel(make(), devices, shard=True, **options), make()


def saved(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return file


ADAMW = partial(optim.AdamW, lr=0.01, eps=1e-3)
OPTIMIZERS = {
    "AdamW": ADAMW,
    "AdamW, foreach": partial(ADAMW, foreach=True, amsgrad=True),
    "AdamW, fused": partial(ADAMW, fused=True),
    "SGD, foreach": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    **{
        f"{name}, foreach={foreach}": partial(getattr(optim, name), foreach=foreach)
        for name in "Adadelta Adafactor Adagrad Adamax ASGD NAdam RAdam RMSprop Rprop".split()  # noqa: SIM905
        for foreach in (False, True)
    },
}


@pytest.mark.parametrize("name", [n if "AdamW" in n else full(n) for n in OPTIMIZERS])
def test_an_optimizer_gives_one_devices_weights(name):
    parallel, alone = DataParallel(Net(), DEVICES, shard=True), DataParallel(Net(), [0])
    optimizers = [OPTIMIZERS[name](model.parameters()) for model in (parallel, alone)]
    for model, optimizer in zip((parallel, alone), optimizers, strict=True):
        train(model, optimizer)
    assert_same(parallel, alone, 1e-4)
    assert_in_pieces(parallel, optimizers[0])
    assert devices_of(parallel.module.table.weight) == [0, 1, 2, 3]


@pytest.mark.full
@pytest.mark.skipif(not hasattr(optim, "Muon"), reason="This torch has no Muon.")
def test_an_optimizer_that_multiplies_matrices():
    parallel, alone = DataParallel(Net(), DEVICES, shard=True), DataParallel(Net(), [0])
    for model in (parallel, alone):
        train(model, optim.Muon(matrices(model), lr=0.01), steps=1)
    assert_same(parallel, alone, 1e-3)  # It works in bfloat16.
    assert_in_pieces(parallel)


def test_parameters_stay_the_same_objects():
    model, expected = Net(), Net()
    optimizer, weight = ADAMW(model.parameters()), model.table.weight
    weight.note = "mine"
    parallel = DataParallel(model, DEVICES, shard=True, verify=True)
    assert model.head.weight is weight
    assert isinstance(weight, nn.Parameter)
    train(parallel, optimizer)
    train(expected, ADAMW(expected.parameters()))
    assert_same(parallel, expected)
    model.cpu()
    assert (type(weight), weight.note, model.head.weight is weight) == (nn.Parameter, "mine", True)
    assert weight.is_cpu
    assert weight.grad.is_cpu
    assert_same(model, expected)


@pytest.mark.parametrize("devices", [(2, 1, 3), full((0,))])
def test_saved_states_are_plain_and_resume_on_other_devices(devices):
    parallel, expected = pair()
    train(expected, ADAMW(expected.parameters()), steps=2)
    train(parallel, optimizer := ADAMW(parallel.parameters()), steps=1)
    file = saved([parallel.state_dict(), optimizer.state_dict()])
    assert_in_pieces(parallel, optimizer)

    weights, state = torch.load(file, map_location="cpu", weights_only=True)
    assert {type(tensor) for tensor in weights.values()} == {torch.Tensor}
    resumed = DataParallel(Net(), devices, shard=True)
    resumed.load_state_dict(weights)
    (optimizer := ADAMW(resumed.parameters())).load_state_dict(state)
    train(resumed, optimizer, steps=1)
    assert_same(resumed, expected)
    if len(devices) > 1:
        assert_in_pieces(resumed, optimizer)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: torch.load(saved(model), weights_only=False)]
)
def test_a_copy_of_the_model_is_sharded_and_its_own(duplicate):
    parallel, expected = pair()
    twin = duplicate(parallel)
    train(twin, optim.SGD(twin.parameters(), 0.1), steps=1)
    assert_same(parallel, expected)
    train(expected, optim.SGD(expected.parameters(), 0.1), steps=1)
    assert_same(twin, expected)
    assert_in_pieces(twin)
    assert_in_pieces(parallel)


@pytest.mark.one_lane
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda state: torch.load(saved(state))])
def test_tied_weights_stay_tied_in_a_copy_of_the_state(duplicate):
    parallel, expected = pair()
    state = duplicate(parallel.module.state_dict())
    torch.testing.assert_close(on_cpu(state), expected.state_dict())
    state["table.weight"].zero_()
    assert not state["head.weight"].any()
    assert_same(parallel, expected)
    assert_in_pieces(parallel)


@pytest.mark.one_lane
def test_a_pickler_that_outlives_a_write_saves_the_new_values():
    weight = pair()[0].module.table.weight
    pickler = pickle.Pickler(io.BytesIO())
    pickler.dump(weight)
    weight.data.zero_()
    assert not torch.load(saved(weight)).any()


@pytest.mark.one_lane
@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_optimizers_state_follows_its_weights_from_the_cpu(is_loaded):
    model, expected = Net(), Net()
    optimizer, reference = (optim.Adagrad(m.parameters(), eps=1e-3) for m in (model, expected))
    train(parallel := DataParallel(model, DEVICES, shard=True), optimizer, steps=1)
    if is_loaded:
        parallel, optimizer = torch.load(saved((parallel, optimizer)), weights_only=False)
    train(parallel, optimizer, steps=1)
    train(expected, reference, steps=2)
    assert_same(parallel, expected)
    assert_in_pieces(parallel, optimizer)


@pytest.mark.one_lane
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_keeps_its_weights_whole_and_is_refused_sharded_ones():
    model, expected = Net(), Net()
    model.body = torchscript().script(model.body)
    optimizer = ADAMW(model.parameters())
    train(parallel := DataParallel(model, DEVICES, shard=True), optimizer)
    train(expected, ADAMW(expected.parameters()))
    assert_same(parallel, expected)
    x = torch.ones(2, 6, device="npu:0")
    for convert in (torchscript().script, partial(torchscript().trace, example_inputs=x)):
        with pytest.raises(RuntimeError, match="cannot give sharded weights to TorchScript"):
            convert(model.head)
    model.cpu()
    torch.testing.assert_close(torchscript().script(model.head)(x.cpu()), expected.head(x.cpu()))


def _assign(weight):
    weight.data = weight.data.clamp(-0.1, 0.2)


def _write_to_an_assigned_tensor(weight):
    weight.data = new = weight.detach() * 2
    new.add_(1)


def _assign_a_whole(weight):
    weight.data = new = torch.ones(weight.shape, device=weight.device)
    new[0] = 2


def _fill_a_row(weight):
    weight.data[1].zero_()


# For each way to write, whether the weight stays in pieces.
WRITES = {
    _assign: True,
    _write_to_an_assigned_tensor: True,
    nn.init.eye_: True,
    lambda w: w.data.index_fill_(0, torch.tensor([0, 5], device=w.device), 0.5): True,
    lambda w: torch.mul(w.detach(), 3, out=w.detach()): True,
    lambda w: copy.copy(w).data.mul_(2): True,
    lambda w: copy.copy(w.data).mul_(2): True,
    lambda w: delattr(w, "grad"): True,
    _assign_a_whole: False,
    _fill_a_row: False,
}


@pytest.mark.one_lane
@pytest.mark.parametrize("write", list(WRITES))
def test_a_write_between_two_passes_is_seen(write, caplog):
    sharding._say.cache_clear()
    parallel, expected = pair()
    for run, model in ((parallel, parallel.module), (expected, expected)):
        run(IDS).backward()
        write(model.table.weight)
        model.requires_grad_(False)
        run(IDS)
        model.requires_grad_(True)
        run(IDS).backward()
        optim.SGD(model.parameters(), 0.1, foreach=True).step()
        run(IDS).backward()
    assert_same(parallel, expected)
    assert is_sharded(parallel.module.table.weight) == WRITES[write]
    assert (f"at {__file__}" in caplog.text) != WRITES[write]
    assert_same(parallel.cpu(), expected)


@pytest.mark.one_lane
@pytest.mark.parametrize("write", [_assign, lambda weight: weight.data.mul_(2)])
def test_backward_sees_a_write_through_data(write):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv1d(2, 5, 1), nn.Conv1d(5, 6, 1))

    parallel, expected = pair(make)
    x = torch.randn(6, 2, 3)
    for run, model in ((parallel, parallel.module), (expected, expected)):
        loss = run(x).square().mean()
        write(model[1].weight)
        loss.backward()
    assert_same(parallel, expected)


def test_a_cast_of_the_model_keeps_it_in_pieces():
    parallel, expected = pair()
    for model in (parallel, expected):
        model(IDS).backward()
        model.bfloat16().float()
        model(IDS).backward()
    assert_same(parallel, expected, 1e-2)
    assert_in_pieces(parallel)


@pytest.mark.parametrize("kind", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_keeps_a_weight_whole_or_is_refused(kind):
    model, calls = Net(), []
    getattr(model.body[0].weight, kind)(calls.append)
    DataParallel(model, DEVICES, shard=True)(IDS).backward()
    assert len(calls) == 1
    with pytest.raises(RuntimeError, match="Register the hook before the model is sharded"):
        getattr(model.table.weight, kind)(calls.append)


@pytest.mark.one_lane
def test_a_gathered_weight_can_be_cast_with_its_gradient():
    parallel, expected = pair()
    for model in (parallel, expected):
        model(IDS).backward()
        matrices(model)[0].data_ptr()
        model.half().float()
        optim.SGD(model.parameters(), 0.1, foreach=True).step()
    assert_same(parallel, expected, 1e-3)


@pytest.mark.one_lane
def test_detaching_a_weight_in_place_freezes_it():
    parallel, expected = pair()
    for model in (parallel, expected):
        assert not matrices(model)[0].detach_().requires_grad
        model(IDS).backward()
    assert parallel.module.table.weight.grad is None
    assert_same(parallel.module.body, expected.body)
    assert is_sharded(parallel.module.table.weight)


@pytest.mark.one_lane
@pytest.mark.parametrize("foreach", [False, True])
def test_a_step_raises_a_weights_version(foreach):
    parallel = pair()[0]
    before = parallel.module.table.weight._version
    train(parallel, optim.SGD(parallel.parameters(), 0.1, foreach=foreach), steps=1)
    assert parallel.module.table.weight._version > before


def test_a_gradient_that_someone_holds_goes_on_growing():
    parallel, expected = pair()
    held = []
    for run in (parallel, expected):
        run(IDS).backward()
        held.append([weight.grad for weight in run.parameters()])
        run(IDS[:5]).backward()
    torch.testing.assert_close(*on_cpu(held))
    assert_same(parallel, expected)


def test_a_gradient_cannot_be_read_while_it_arrives():
    parallel = DataParallel(model := Net(), DEVICES, shard=True)
    (loss := parallel(IDS)).register_hook(lambda _: model.table.weight.grad)
    with pytest.raises(RuntimeError, match="Read it after `backward` has returned"):
        loss.backward()


def test_another_thread_gets_a_gradient_once_it_has_arrived():
    (parallel, expected), seen = pair(), []
    thread = threading.Thread(target=lambda: seen.append(parallel.module.table.weight.grad))
    (loss := parallel(IDS)).register_hook(lambda _: thread.start() or thread.join(0.1))
    loss.backward(), thread.join()
    expected(IDS).backward()
    torch.testing.assert_close(on_cpu(seen), [expected.table.weight.grad])


def test_a_loaded_model_can_be_trained_after_a_first_call_in_inference_mode():
    parallel, expected = pair()
    parallel = torch.load(saved(parallel), map_location="cpu", weights_only=False)
    with torch.inference_mode():
        parallel(IDS)
    assert not any(weight.is_inference() for weight in parallel.parameters())
    for model in (parallel, expected):
        train(model, optim.SGD(model.parameters(), 0.1), steps=1)
    assert_same(parallel, expected)


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_a_parametrization_leaves_its_weights_in_pieces(name):
    def make():
        getattr(nn.utils.parametrizations, name)((model := Net()).body[2])
        return model

    parallel, expected = pair(make)
    for model in (parallel, expected):
        train(model, optim.SGD(model.parameters(), 0.1), steps=1)
    assert_same(parallel, expected)
    assert_in_pieces(parallel)


@pytest.mark.full
@pytest.mark.one_lane
def test_a_compiled_optimizer_step_does_not_compile_the_rules():
    def backend(graph, inputs):
        devices.update(x.device.index for x in inputs if isinstance(x, torch.Tensor))
        return graph

    (parallel, expected), devices = pair(), set()
    for model in (parallel, expected):
        model(IDS).backward()
    torch.compile(optim.SGD(parallel.parameters(), 0.1).step, backend=backend)()
    optim.SGD(expected.parameters(), 0.1).step()
    assert devices <= {0, None}
    assert_same(parallel, expected)
    assert_in_pieces(parallel)


def test_an_overflow_on_the_last_device_skips_the_step():
    parallel, expected = pair()
    optimizer, scaler = optim.SGD(parallel.parameters(), 0.1), torch.amp.GradScaler("npu", 8.0)
    for overflows in (True, False):
        optimizer.zero_grad()
        scaler.scale(parallel(IDS)).backward()
        if overflows:
            parallel.module.table.weight.grad.pieces[-1].fill_(torch.inf)
        scaler.step(optimizer)
        scaler.update()
    expected(IDS).backward()
    optim.SGD(expected.parameters(), 0.1).step()
    assert scaler.get_scale() == 4
    assert_same(parallel, expected)
    assert_in_pieces(parallel)


@pytest.mark.full
@pytest.mark.one_lane
@pytest.mark.parametrize(
    "options", [{"lora": True}, {"reentrant": True}, {"reentrant": False}, {"optimize": True}]
)
def test_a_language_model(options):
    from tests.parallel.test_models import llama

    model, batch = llama(options.get("reentrant"), "lora" in options, tie_word_embeddings=True)
    expected = copy.deepcopy(model)
    if "optimize" in options:
        npu_strategy.optimize(model)
    parallel = DataParallel(model, DEVICES, shard=True)
    for run in (parallel, expected):
        optimizer = optim.SGD(run.parameters(), 0.1)
        for _ in range(2):
            run(batch).backward()
            optimizer.step()
    assert_same(parallel, expected)
    assert_in_pieces(parallel)


@pytest.mark.release
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("is_mixed", [False, True])
def test_real_architectures_get_what_they_do_unsharded(is_mixed, subtests):
    from tests.parallel.test_models import MODELS

    for name, build in MODELS.items():
        with subtests.test(name):
            torch.manual_seed(0)
            model, batch = build()
            parallel = DataParallel(copy.deepcopy(model), DEVICES, shard=True)
            for run in (parallel, expected := DataParallel(model, DEVICES)):
                with torch.autocast("npu", torch.bfloat16, enabled=is_mixed):
                    loss = run(batch)
                loss.backward()
            assert_same(parallel, expected, 1e-2 if is_mixed else 1e-4)
            assert all(is_sharded(weight) for weight in matrices(parallel) if len(weight) > 1)


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(128, 128) for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.square().mean()


def peaks_in(work):
    """The most bytes that each device held, above what it held before."""
    gc.collect()
    before = [torch.npu.memory_allocated(device) for device in DEVICES]
    for device in DEVICES:
        torch.npu.reset_peak_memory_stats(device)
    work()
    return [torch.npu.max_memory_allocated(d) - held for d, held in enumerate(before)]


def test_no_device_holds_the_model_while_it_is_placed_loaded_or_saved():
    model = Stack(12)
    size = sum(weight.nbytes for weight in model.parameters())

    def work():
        parallel = DataParallel(model, DEVICES, shard=True)
        parallel.load_state_dict(torch.load(saved(parallel.state_dict()), map_location="cpu"))

    assert max(peaks_in(work)) <= 0.5 * size
