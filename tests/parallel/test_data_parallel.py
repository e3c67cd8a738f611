"""`npu_strategy.DataParallel`: results, options, memory and what it says."""

import copy
import gc
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torchmetrics import MeanSquaredError

from npu_strategy import DataParallel, _triggers, comm
from npu_strategy.parallel.rules import RULES
from npu_strategy.parallel.rules.call import Rule
from npu_strategy.parallel.split import wrap
from tests.parallel.support import Lambda, assert_matches_cpu, devices_of
from tests.support import simulator
from tests.support.process import ROOT, last_json, run_python


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def train(model, device, sizes=(9, 8, 3, 1)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    generator = torch.Generator().manual_seed(0)
    for size in sizes:
        optimizer.zero_grad()
        output = model(torch.randn(size, 4, generator=generator))
        assert output.device == torch.device(device)
        output.square().mean().backward()
        optimizer.step()
    return [parameter.detach().cpu() for parameter in model.parameters()]


@pytest.mark.smoke
@pytest.mark.parametrize("device_ids", [None, [2, 0], ["npu:1"]])
def test_training_matches_one_cpu(device_ids):
    model = DataParallel(mlp(), device_ids)
    found = train(model, f"npu:{model.device_ids[0]}")
    torch.testing.assert_close(found, train(mlp(), "cpu"))


def test_gradients_travel_by_hccl():
    with simulator.fault("HcclReduce", count=0, delay=1e-6) as hits:
        train(DataParallel(mlp()), "npu:0", sizes=[8])
        assert hits() >= 4


@pytest.mark.parametrize("transport", ["auto", "copy"])
def test_side_streams_and_delays_change_nothing(transport):
    model = DataParallel(mlp())
    streams = [torch.npu.Stream(index) for index in range(4)]
    torch.npu.synchronize()
    simulator.jitter(1e-3)
    with comm.transport(transport), torch.npu.stream(streams[3]), torch.npu.stream(streams[2]):  # noqa: SIM117
        with torch.npu.stream(streams[1]), torch.npu.stream(streams[0]):
            found = train(model, "npu:0")
    torch.testing.assert_close(found, train(mlp(), "cpu"))


@pytest.mark.parametrize("source", ["npu:0", "npu:2"])
def test_inputs_get_gradients_and_second_derivatives_work(source):
    def curvature(model, x):
        x.requires_grad_()
        slopes = torch.autograd.grad(model(x).square().sum(), model.parameters(), create_graph=True)
        sum(slope.square().sum() for slope in slopes).backward()
        return [t.grad.cpu() for t in (x, *model.parameters())]

    x = torch.randn(6, 4)
    found = curvature(DataParallel(mlp()), x.to(source))
    torch.testing.assert_close(found, curvature(mlp(), x), rtol=1e-4, atol=1e-4)


def test_the_callers_modes_hold():
    def forward(self, x):
        output = self.layer(x)
        return f"{output.dtype} {output.requires_grad} {output.is_inference()}"

    model, x = DataParallel(Lambda(forward)), torch.ones(4, 4)
    with torch.inference_mode():
        assert model(x) == "torch.float32 False True"
    with torch.no_grad(), torch.autocast("npu", torch.bfloat16):
        assert model(x) == "torch.bfloat16 False False"
    assert model(x) == "torch.float32 True False"


def test_each_shard_gets_its_own_noise_and_a_seed_repeats_it():
    model = DataParallel(Lambda(lambda self, x: torch.randn_like(x)))
    draws = []
    for _ in range(2):
        torch.manual_seed(3)
        draws.append(model(torch.ones(4, 5)).cpu())
    assert torch.equal(*draws)
    assert len(draws[0].unique(dim=0)) == 4

    torch.manual_seed(3)
    torch.npu.default_generators[0].manual_seed(4)  # As a checkpoint from one device does.
    assert len(model(torch.ones(4, 5)).cpu().unique(dim=0)) == 4


def test_a_loss_that_is_returned_is_the_whole_batchs():
    model = Lambda(lambda self, x, y: (F.cross_entropy(self.layer(x), y), x))
    x, y = torch.randn(7, 4), torch.tensor([-100, -100, 1, 2, -100, 0, 1])
    expected, _ = model(x, y)
    found, _ = DataParallel(model)(x, y)
    torch.testing.assert_close(found.cpu(), expected)


def test_memory_is_flat_and_freed():
    def allocated():
        for index in range(4):
            torch.npu.synchronize(index)
        return [torch.npu.memory_allocated(index) for index in range(4)]

    gc.collect()
    before = allocated()
    model = DataParallel(mlp())
    gc.disable()
    try:
        train(model, "npu:0", sizes=[8] * 2)
        early = allocated()
        train(model, "npu:0", sizes=[8] * 20)
        assert allocated() == early
    finally:
        gc.enable()
    del model
    gc.collect()
    assert allocated() == before


def test_copies_and_pickles():
    model, x = DataParallel(mlp(), [0, 1]), torch.ones(4, 4)
    expected = model(x).cpu()
    for other in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(other(x).cpu(), expected)


@pytest.mark.parametrize("device_ids", [[], [0, 0], [4], ["cpu"], ["npu"]])
def test_bad_device_ids(device_ids):
    with pytest.raises(ValueError, match="device_ids"):
        DataParallel(mlp(), device_ids)


def test_no_gradient_passes_from_one_npu_to_another_inside_autograd():
    """Autograd would order it with a wait for the other device's event, which some chips skip."""

    def forward(self, x):
        logits = self.layer(x + self.offset)
        self.kept = logits.square().mean().sqrt()
        return logits, logits.sum(), list(logits), self.error(logits, x[:, :3].clone())

    def edges(node, seen):
        for child, slot in node.next_functions:
            if child is not None:
                for output in node._input_metadata:
                    yield output.device, child._input_metadata[slot].device
                if child not in seen:
                    seen.add(child)
                    yield from edges(child, seen)

    model = DataParallel(Lambda(forward))
    x = torch.randn(9, 4, device="npu:0", requires_grad=True)
    model.module.offset, model.module.error = x[0] * 2, MeanSquaredError().to("npu:0")
    logits, total, rows, error = model(x)
    loss = logits.mean() + total + torch.stack(rows).mean() + error + model.module.kept
    slopes = torch.autograd.grad(loss, [x, *model.module.layer.parameters()], create_graph=True)
    found = set(edges((loss + sum(slope.sum() for slope in slopes)).grad_fn, set()))
    assert {end.index for _, end in found} == {None, 0, 1, 2, 3}
    assert not [(a, b) for a, b in found if a != b and a.type == b.type]


def test_a_hooked_module_can_be_recomputed_until_its_last_backward_pass():
    class Hooked(nn.Sequential):
        def twice(self, module, args, output):
            return self[1](output) * 2

        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False).square()

    def gradient(wrap):
        module = Hooked(*mlp())
        module[0].register_forward_hook(module.twice)
        model = wrap(module)
        first = model(torch.ones(4, 4)).sum()
        for retain in (True, False):
            model(torch.ones(4, 4)).sum().backward()
            first.backward(retain_graph=retain)
        return module[0].weight.grad.cpu()

    torch.testing.assert_close(gradient(DataParallel), gradient(lambda module: module))


@pytest.mark.parametrize("late", [1, 2, 3, 4])
def test_reentrant_checkpointing_with_one_rank_late_to_the_sum(late):
    """One device's thread sums gradients while the loss's is still being sent to the others."""

    def forward(self, x):
        return checkpoint(self.layer, x.requires_grad_(), use_reentrant=True).square().mean()

    x, reference, model = torch.randn(8, 4), Lambda(forward), DataParallel(Lambda(forward))
    loss = model(x)
    with simulator.fault("HcclReduce", nth=late, delay=0.05):
        loss.backward()
    reference(x).backward()
    torch.testing.assert_close(model.module.layer.weight.grad.cpu(), reference.layer.weight.grad)


@pytest.mark.parametrize(
    ("samples", "expected"), [(9, [0, 1, 2, 3]), (3, [0, 1, 2]), (1, [0]), (0, [0])]
)
def test_the_step_runs_once_and_only_devices_with_samples_work(samples, expected):
    seen = []

    def forward(self, x, *, scale, names):
        output = self.layer(x) * scale
        seen.append((devices_of(output), threading.current_thread(), names))
        return output

    output = DataParallel(Lambda(forward))(torch.ones(samples, 4), scale=2, names=["a", "b"])
    assert seen == [(expected, threading.current_thread(), ["a", "b"])]
    assert (type(output), output.shape) == (torch.Tensor, (samples, 3))


@pytest.mark.parametrize("samples", [10, 5, 2])
@pytest.mark.parametrize("options", [{}, {"affine": False, "momentum": None}])
def test_batch_norm_has_the_whole_batchs_statistics(samples, options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(4, 3, 1), nn.BatchNorm1d(3, **options), nn.Conv1d(3, 2, 2))
    assert_matches_cpu(model, torch.randn(samples, 4, 5) + 3, tolerance=1e-4)


def test_work_that_has_become_whole_is_split_again():
    def forward(self, x):
        mixed = self.layer(x)[torch.tensor([3, 1, 0, 2, 4, 5])]
        seen.extend(devices_of(t) for t in (mixed, self.head(mixed), x.tanh()))

    seen = []
    DataParallel(Lambda(forward))(torch.ones(6, 4))
    assert seen == [[0], [0, 1, 2, 3], [0, 1, 2, 3]]


def said(caplog):
    return [r.getMessage() for r in caplog.records if r.name.startswith("npu_strategy")]


def test_a_slow_step_names_the_function_and_the_line_once(caplog):
    def forward(self, x):
        return self.layer(x).cummax(0).values.exp().sin()

    model = DataParallel(Lambda(forward))
    for _ in range(5):
        model(torch.ones(10000, 4))
    [line] = said(caplog)
    assert "`cummax`" in line
    assert f"{__file__}:{forward.__code__.co_firstlineno + 1}." in line


def test_listeners_hear_of_each_gather(monkeypatch):
    heard = []
    monkeypatch.setattr(_triggers, "on_gather", [lambda *gather: heard.append(gather)])
    DataParallel(Lambda(lambda self, x: self.layer(x).cummax(0).values.sum()))(torch.ones(8, 4))
    assert heard == [("cummax", 8 * 3 * 4)]


def test_a_step_that_shares_its_work_says_nothing(caplog):
    DataParallel(mlp())(torch.ones(10000, 4))
    assert said(caplog) == []


@pytest.mark.parametrize(
    ("what", "spoil"),
    [("result", lambda y: y * 1.02), ("gradient", lambda y: y * 2 - y.detach())],
)
def test_verify_names_a_function_that_is_wrong_on_another_device(what, spoil, monkeypatch):
    def faulty(call):
        x = call.input
        return wrap([spoil(p.tanh()) if p.device.index == 2 else p.tanh() for p in x.pieces], x.cut)

    monkeypatch.setitem(RULES, torch.tanh, Rule(faulty))
    with pytest.raises(RuntimeError, match=rf"the {what} of `tanh`.*\[\[9, 8\]\]"):
        DataParallel(mlp(), verify=True)(torch.randn(9, 4))


@pytest.mark.parametrize("part", ["", "module", "module.2"])
def test_compiled_modules_run_uncompiled_and_say_so(part, caplog):
    model = DataParallel(mlp())
    if part == "module":
        model.module = torch.compile(model.module, backend="eager")
    else:
        model.get_submodule(part).compile(backend="eager")
    found = model(torch.ones(4, 4))
    torch.testing.assert_close(found.cpu(), mlp()(torch.ones(4, 4)))
    assert ["uncompiled" in line for line in said(caplog)] == [True]


def test_an_old_backward_hook_gets_one_devices_gradients(caplog):
    model = mlp()
    model[1].register_backward_hook(lambda _, given, out: (given[0].flip(0),))
    assert_matches_cpu(model, torch.randn(9, 4))
    assert ["register_full_backward_hook" in line for line in said(caplog)] == [True]


def test_lazy_and_nested_modules():
    model = DataParallel(nn.Sequential(nn.LazyLinear(4), DataParallel(mlp()), nn.LazyBatchNorm1d()))
    model(torch.randn(6, 5)).square().sum().backward()
    assert {p.grad.device for p in model.parameters()} == {torch.device("npu:0")}
    inner = DataParallel(mlp(), [1, 2])
    with pytest.raises(RuntimeError, match="one level of data parallelism"):
        DataParallel(Lambda(lambda self, x: inner(x)))(torch.randn(6, 4))


def test_an_error_is_one_devices_and_leaves_no_mode_behind():
    model = DataParallel(mlp())
    model.module[2].cpu()
    with pytest.raises(RuntimeError, match="same device"):
        model(torch.ones(4, 4))
    assert torch._C._len_torch_function_stack() == 0


@pytest.mark.full
@pytest.mark.parametrize("transport", ["auto", "copy"])
def test_sixteen_devices(transport):
    script = """
        import torch
        from tests.parallel.support import Lambda, assert_matches_cpu, devices_of

        def forward(self, x):
            used.append(devices_of(h := self.layer(x)))
            return h.square().mean(), h @ h.T

        used = []
        assert_matches_cpu(Lambda(forward), torch.randn(35, 4), devices=range(16), tolerance=1e-4)
        print(used[0])
    """
    config = f"{{runtime: sim, sim: {{devices: 16}}, comm: {{transport: {transport}}}}}"
    assert last_json(run_python(script, config=config, cwd=ROOT)) == list(range(16))


@pytest.mark.parametrize(
    "use",
    [
        lambda self, h, pending: h @ pending(h).T,
        lambda self, h, pending: h - pending(h.mean(0)),
        lambda self, h, pending: h / pending(h.abs().sum()),
        lambda self, h, pending: h * self.head(pending(h)),
        lambda self, h, pending: torch.cat([h, pending(h)], 1),
        lambda self, h, pending: (h * 2).copy_(pending(h)) + h,
    ],
)
def test_a_tensor_without_memory_of_its_own_is_used_on_the_first_device(use):
    def pending(tensor):
        """A functional collective returns such a tensor."""
        return AsyncCollectiveTensor(tensor.detach().as_subclass(torch.Tensor).clone())

    def forward(self, x):
        return use(self, self.layer(x), pending).clone()

    assert_matches_cpu(Lambda(forward), torch.randn(8, 4))


def test_our_collectives_refuse_a_tensor_without_memory_of_its_own():
    pending = AsyncCollectiveTensor(torch.ones(4, device="npu:0"))
    for call in (comm.broadcast, comm.scatter, lambda t, to: comm.broadcast_coalesced([t], to)):
        with pytest.raises(TypeError, match="AsyncCollectiveTensor has no bytes of its own"):
            call(pending, [0, 1])
