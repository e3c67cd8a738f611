"""`npu_strategy.DataParallel`: results, thread state, memory and refusals."""

import copy
import gc
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torchmetrics import MeanSquaredError

from npu_strategy import DataParallel, comm
from tests.parallel.support import Lambda
from tests.support import simulator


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


def replica_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("npu_dp")]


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
    streams, seen = [torch.npu.Stream(index) for index in range(4)], set()
    model.module.register_forward_hook(lambda *_: seen.add(torch.npu.current_stream()))
    torch.npu.synchronize()
    simulator.jitter(1e-3)
    with comm.transport(transport), torch.npu.stream(streams[3]), torch.npu.stream(streams[2]):  # noqa: SIM117
        with torch.npu.stream(streams[1]), torch.npu.stream(streams[0]):
            found = train(model, "npu:0")
    assert seen == set(streams)
    torch.testing.assert_close(found, train(mlp(), "cpu"))


def test_only_devices_with_samples_run():
    seen = []

    def forward(self, x, *, scale, names):
        seen.append((x.device.index, torch.npu.current_device(), len(x), names))
        return self.layer(x) * scale

    output = DataParallel(Lambda(forward))(torch.ones(3, 4), scale=2, names=["a", "b", "c"])
    assert sorted(seen) == [(0, 0, 1, ["a"]), (1, 1, 1, ["b"]), (2, 2, 1, ["c"])]
    assert output.shape == (3, 3)


def test_inputs_get_gradients_and_second_derivatives_work():
    def curvature(model, x):
        x.requires_grad_()
        slopes = torch.autograd.grad(model(x).square().sum(), model.parameters(), create_graph=True)
        sum(slope.square().sum() for slope in slopes).backward()
        return [t.grad.cpu() for t in (x, *model.parameters())]

    x = torch.randn(6, 4)
    found = curvature(DataParallel(mlp()), x.to("npu:0"))
    torch.testing.assert_close(found, curvature(mlp(), x), rtol=1e-4, atol=1e-4)


def test_replicas_inherit_the_callers_modes():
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


@pytest.mark.parametrize(("samples", "sizes"), [(10, [3, 3, 2, 2]), (5, [3, 2]), (3, [3])])
def test_batch_norm_works_by_shard_and_keeps_the_first_statistics(samples, sizes):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    model = DataParallel(copy.deepcopy(reference))
    x = torch.randn(samples, 4)
    model(x).square().mean().backward()

    first, *others = x.split(sizes)
    outputs = [reference(first)]
    buffers = dict(reference.named_buffers())
    for shard in others:
        scratch = {name: buffer.clone() for name, buffer in buffers.items()}
        outputs.append(torch.func.functional_call(reference, scratch, shard))
    torch.cat(outputs).square().mean().backward()

    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(found.grad.cpu(), expected.grad, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close({n: b.cpu() for n, b in model.module.named_buffers()}, buffers)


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
    assert len(replica_threads()) == 4
    del model
    gc.collect()
    assert not replica_threads()
    assert allocated() == before


def test_copies_pickles_and_closing():
    model, x = DataParallel(mlp(), [0, 1]), torch.ones(4, 4)
    expected = model(x).cpu()
    model.close()
    for other in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(other(x).cpu(), expected)
        other.close()


@pytest.mark.parametrize("device_ids", [[], [0, 0], [4], ["cpu"], ["npu"]])
def test_bad_device_ids(device_ids):
    with pytest.raises(ValueError, match="device_ids"):
        DataParallel(mlp(), device_ids)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: net[0].cpu(), "`0.weight` is on cpu"),
        (lambda net: net.append(nn.LazyLinear(2)), "lazy module"),
        (lambda net: net[0].compile(backend="eager"), "compiled or scripted"),
        (lambda net: net.append(torch.compile(nn.Tanh(), backend="eager")), "compiled or scripted"),
        (lambda net: net.append(DataParallel(nn.Tanh())), "one level of data parallelism"),
    ],
)
def test_modules_that_cannot_be_replicated(change, message):
    model = DataParallel(mlp())
    change(model.module)
    with pytest.raises(RuntimeError, match=message):
        model(torch.ones(4, 4))
    model.close()


@pytest.mark.parametrize(
    "change",
    [
        lambda self: self.layer.weight.requires_grad_(False),
        lambda self: self.layer.bias.requires_grad_(True),
        lambda self: setattr(self, "layer", nn.Identity()),
    ],
)
def test_a_replica_cannot_change_the_layers(change):
    model = DataParallel(Lambda(lambda self, x: change(self) is None))
    model.module.layer.bias.requires_grad_(False)
    with pytest.raises(RuntimeError, match="cannot freeze, unfreeze, add or replace"):
        model(torch.ones(4, 4))
    model.close()


def test_no_gradient_passes_from_one_npu_to_another_inside_autograd():
    """Autograd would order it with a wait for the other device's event, which some chips skip."""

    def forward(self, x):
        logits = self.layer(x + self.offset)
        self.kept = logits.square().mean().sqrt()
        return logits, logits.sum(), list(logits), self.error(logits, x[:, :3])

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
    slopes = torch.autograd.grad(loss, [x, *model.parameters()], create_graph=True)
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
