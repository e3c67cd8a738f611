"""Writes that no version counter shows: through `.data` or by an operator, from any thread."""

import gc
import threading
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

from npu_strategy import DataParallel, _runtime
from npu_strategy.parallel import aliases, entry_points, uncounted_writes
from tests.parallel.support import DEVICES, FIRST, Lambda, assert_matches_cpu, fused_sgd, on_cpu
from tests.support import ranks, simulator

X = torch.randn(10, 4, generator=torch.Generator().manual_seed(0))

# Each takes a tensor before the step, and returns the write.
WRITES = {
    "in place": lambda w: lambda: w.data.mul_(2),
    "to a view": lambda w: lambda: w.data[:1].zero_(),
    "through an old alias": lambda w: partial(w.data.mul_, 2),
    "through a view of an old alias": lambda w: partial(w.data.view(-1).mul_, 2),
    "through a detached old alias": lambda w: partial(w.data.detach().mul_, 2),
    "by assignment": lambda w: lambda: setattr(w, "data", w.data * 2),
    "through a flat buffer": lambda w: partial(flattened(w).mul_, 2),
    "by a fused optimizer": lambda w: fused_optimizer(w).step,
    "by a fused operator": lambda w: partial(fused_sgd, w, torch.ones_like(w), 0.5),
    "by unscaling": lambda w: partial(unscale, w, w.new_zeros(1), w.new_full((1,), 0.5)),
    "to a twin": lambda w: partial(twin(w.data).detach().mul_, 2),
    "to the twin that it was tied to": lambda w: partial(tied(w, lambda t: t.data).mul_, 2),
    "to a twin that was detached": lambda w: partial(tied(w, torch.detach).mul_, 2),
    "to a twin by a fused optimizer": lambda w: fused_optimizer(twin(w.data)).step,
    "through the oldest of many aliases": lambda w: partial(oldest_of_many(w).mul_, 2),
}


def twin(data):
    other = torch.nn.Parameter(torch.empty_like(data))
    other.data = data
    return other


def tied(weight, alias):
    other = weight.detach().clone()
    weight.data = alias(other)
    return other


def oldest_of_many(weight):
    oldest = weight.data.detach()
    for _ in range(aliases._COUNTERS_PER_SEARCH + 10):
        _latest = weight.data.detach()
    assert len(aliases.record_of(weight).counters) < 20
    return oldest


def flattened(weight):
    flat = torch.cat([weight.detach().view(-1)] * 2)
    weight.data = flat[weight.numel() :].view_as(weight)
    return flat


def fused_optimizer(weight):
    weight.grad = torch.ones_like(weight)
    return torch.optim.SGD([weight], lr=0.5, fused=True)


def unscale(weight, found, scale):
    with torch.no_grad():
        torch._amp_foreach_non_finite_check_and_unscale_([weight], found, scale)


def on_another_thread(function):
    thread = threading.Thread(target=function)
    thread.start(), thread.join()


def assert_same_outcome(forward, run):
    """Compare the result and gradients of `run(model, module)` on four devices and on the CPU."""
    entry_points.install()
    outcomes = []
    for model in (DataParallel(Lambda(forward)), Lambda(forward)):
        found = run(model, getattr(model, "module", model))
        outcomes.append(on_cpu([found, [weight.grad for weight in model.parameters()]]))
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)


def two_layers(self, x):
    return self.head(self.layer(x)) * self.head.bias


@pytest.mark.parametrize("write", WRITES)
def test_another_threads_write_is_seen_by_the_rest_of_the_step(write):
    def forward(self, x, writes):
        h = self.layer(x)
        before = self.head(h)
        for each in writes:
            on_another_thread(each)
        return before + self.head(h) * self.head.bias

    def run(model, module):
        output = model(X, [WRITES[write](weight) for weight in module.head.parameters()])
        output.square().sum().backward()
        return output

    assert_same_outcome(forward, run)


@pytest.mark.parametrize("moment", ["before backward", "in a hook"])
@pytest.mark.parametrize("write", WRITES)
def test_backward_sees_a_write_to_a_weight_after_the_step(write, moment):
    def run(model, module):
        def write_all(*_):
            for each in writes:
                each()

        writes = [WRITES[write](weight) for weight in module.head.parameters()]
        output = model(X)
        output.register_hook(write_all) if moment == "in a hook" else write_all()
        output.square().sum().backward()

    assert_same_outcome(two_layers, run)


COLLECTIVES = {
    "into a tensor": lambda w: dist.all_gather_into_tensor(w, w * 2),
    "into a view": lambda w: dist.reduce_scatter_tensor(w[1:], w[1:] * 2),
    "asynchronously": lambda w: dist.all_to_all_single(w, w * 2, async_op=True).wait(),
}


def gradients_after_collectives():
    """Return, for each collective and moment, the gradients on four devices and on one."""
    dist.init_process_group("hccl")

    def gradients(devices, collective, moment):
        def write_if(now):
            if now == moment:
                on_another_thread(torch.no_grad()(partial(collective, module.head.weight)))

        def forward(self, x):
            h = self.layer(x)
            before = self.head(h)
            write_if("in the step")
            if moment == "to an activation":
                with torch.no_grad():
                    collective(h.detach())
            return before + self.head(h)

        module = Lambda(forward)
        output = DataParallel(module, devices)(X)
        write_if("before backward")
        output.square().sum().backward()
        return on_cpu([weight.grad for weight in module.parameters()])

    found = {
        (name, moment): [gradients(devices, collective, moment) for devices in (DEVICES, [0])]
        for name, collective in COLLECTIVES.items()
        for moment in ("never", "in the step", "before backward", "to an activation")
    }
    dist.destroy_process_group()
    return found


@pytest.mark.full
def test_a_collectives_write_is_seen_as_on_one_device():
    [found] = ranks.launch(gradients_after_collectives, size=1)
    for (name, moment), (shared, alone) in found.items():
        torch.testing.assert_close(shared, alone, atol=1e-4, rtol=1e-4, msg=f"{name}, {moment}")
        is_unchanged = all(map(torch.equal, alone, found[name, "never"][1]))
        assert is_unchanged == (moment == "never")


def results_of_collectives_on_lists():
    """Return what collectives make of a list with a split tensor, on four devices and on one."""
    dist.init_process_group("hccl")

    def results(devices, shard):
        module = Lambda(two_layers)
        model = DataParallel(module, devices, shard=shard)
        read, written = model(X), model(X).detach()
        summed = torch.empty(read.shape, device=FIRST)
        dist.reduce_scatter(summed, [read])
        dist.all_gather([written], summed * 2)
        read.square().sum().backward()
        kept = []
        module.function = lambda self, x: kept.extend(self.layer(x) for _ in range(5))
        model(X)
        dist.all_gather_into_tensor(kept[0], summed)
        dist.gather(kept[1], [summed], 0)
        with torch.inference_mode():
            made = summed * 3
            dist.all_gather([kept[2]], made)
            dist.reduce_scatter(made, [kept[3]])
        if _runtime.torch_npu():  # Only its batches let a rank send to itself.
            batch = [dist.P2POp(dist.isend, summed * 4, 0), dist.P2POp(dist.irecv, kept[4], 0)]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
        module.function = two_layers
        weight = module.head.weight
        for value in (1, 2):  # The second call finds a weight that has been gathered.
            with torch.no_grad():
                dist.all_gather([weight], torch.full(weight.shape, value / 4, device=FIRST))
        assert summed.device == written.device == weight.device == FIRST
        return on_cpu([summed, written, made, kept, module.layer.weight.grad, model(X)])

    found = [results(DEVICES, shard=False), results(DEVICES, shard=True), results([0], shard=False)]
    dist.destroy_process_group()
    return found


@pytest.mark.full
def test_a_collective_takes_split_tensors_in_its_list():
    [[shared, sharded, alone]] = ranks.launch(results_of_collectives_on_lists, size=1)
    torch.testing.assert_close(shared, alone, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(sharded, alone, atol=1e-4, rtol=1e-4)


def test_a_write_by_one_of_torch_npus_operators_is_noticed():
    entry_points.install()
    weight, *moments, gradient = (torch.ones(4, device=FIRST) for _ in range(4))
    written, read = aliases.Watch(weight), aliases.Watch(gradient)
    numbers = 0.9, 0.999, 0.5, 0.0, 0.9, 0.999, 1e-8
    torch.ops.npu.npu_apply_adam_w(*numbers, gradient, None, False, False, out=[weight, *moments])
    assert (written.writes(), read.writes()) == (1, 0)
    assert (weight < 1).all()


def test_an_operator_of_another_library_is_followed_and_a_kernel_without_one_is_passed_over():
    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        library.define("test_write(Tensor read, *, Tensor(a!)? written) -> ()")
        for name in ("test_write", "test_undefined"):
            library.impl(name, lambda *_, **__: None, "PrivateUse1")
        uncounted_writes.install()
        read, written = (torch.ones(4, device=FIRST) for _ in range(2))
        watches = aliases.Watch(read), aliases.Watch(written)
        torch.ops.npu.test_write(read, written=written)
        torch.ops.npu.test_write(read, written=None)
    assert [watch.writes() for watch in watches] == [0, 1]


def test_an_alias_that_is_taken_in_inference_mode_is_followed():
    def run(model, module):
        output = model(X)
        with torch.inference_mode():
            module.head.weight.data.detach().mul_(2)
        output.sum().backward()

    assert_same_outcome(two_layers, run)


def test_an_alias_from_before_the_first_step_is_found():
    def run(model, module):
        alias = aliases.data_unlisted(module.head.weight)
        aliases.install()
        output = model(X)
        alias.mul_(2)
        output.sum().backward()

    assert_same_outcome(two_layers, run)


def test_a_tie_from_before_the_first_step_is_found():
    def run(model, module):
        other = torch.nn.Parameter(aliases.data_unlisted(module.head.weight))
        aliases.install()
        output = model(X)
        other.detach().mul_(2)
        output.sum().backward()

    assert_same_outcome(two_layers, run)


@pytest.mark.parametrize("part", [lambda h: h, lambda h: h[:, 1:]], ids=["whole", "slice"])
def test_backward_sees_a_write_to_an_output_or_an_input(part):
    def run(model, module):
        x = X.to(module.layer.weight.device, copy=True)
        output = model(x)
        output.data.clamp_(0.4, 0.6), x.data.neg_()
        output.sum().backward()

    assert_same_outcome(lambda self, x: part(self.layer(x).sigmoid()), run)


@pytest.mark.parametrize("name", ["std", "var", "norm", "logsumexp"])
def test_backward_sees_a_write_to_a_reduction_over_the_batch(name):
    def run(model, module):
        output = model(X.to(module.layer.weight.device))
        output.data.mul_(2)
        output.sum().backward()

    assert_same_outcome(lambda self, x: getattr(self.layer(x), name)(dim=0), run)


# Each saves its argument for backward, in another form.
SAVERS = {
    "the pieces": lambda h: h.sin(),
    "a gathered copy": lambda h: h.logcumsumexp(0),
    "a new cut": lambda h: h.t() @ h,
    "a copy on each device": lambda h: F.linear(h.detach().cos(), h),
}


@pytest.mark.parametrize("is_gathered", [False, True])
@pytest.mark.parametrize("saver", SAVERS)
def test_backward_sees_a_write_to_an_activation(saver, is_gathered):
    def forward(self, x):
        h = self.layer(x)
        output = SAVERS[saver](h)
        if is_gathered:
            h[0]
        h.data.mul_(0.5)
        output.square().sum().backward()

    assert_matches_cpu(Lambda(forward), X, tolerance=1e-4)


def test_a_write_that_cannot_be_passed_on_is_refused():
    def forward(self, x):
        return (h := self.layer(x)), h.logcumsumexp(0)

    h, output = DataParallel(Lambda(forward))(X)
    h.data.zero_()
    with pytest.raises(RuntimeError, match=r"cannot pass a write through `\.data`"):
        output.sum().backward()


def test_reading_data_sends_nothing_and_keeps_nothing():
    def step(read):
        with simulator.fault("HcclBroadcast", count=0, delay=1e-6) as hits:
            output = model(X)
            for tensor in (output, *model.parameters()):
                read(tensor)
            output.sum().backward()
            return hits()

    def allocated():
        torch.npu.synchronize(FIRST)
        return torch.npu.memory_allocated(FIRST)

    model = DataParallel(Lambda(two_layers))
    gc.collect()
    gc.disable()
    try:
        broadcasts, before = step(torch.sum), allocated()
        assert step(lambda tensor: tensor.data.sum()) == broadcasts > 0
        assert allocated() == before
    finally:
        gc.enable()


def test_compiled_code_can_use_data_after_a_step():
    def halve(x):
        x.data = x.data / 2
        return x.data + 1

    DataParallel(Lambda(two_layers))(X)
    x = torch.ones(2)
    assert torch.compile(halve, backend="eager")(x).tolist() == [1.5, 1.5]
    assert torch.compile(lambda x: x.data * 2, backend="eager", fullgraph=True)(x).tolist() == [
        1,
        1,
    ]
