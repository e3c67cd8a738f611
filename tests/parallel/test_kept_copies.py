"""Copies of weights last between calls, are never stale, and are freed."""

import copy
import ctypes
import gc
import pickle
import random
import threading
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from npu_strategy import DataParallel, _runtime, comm
from npu_strategy._sim.libraries import load_simulator
from npu_strategy.parallel import aliases, comparison, saved_copies
from tests.fusion.graphs import kernel_of
from tests.parallel.support import DEVICES, FIRST, Lambda, fused_sgd, on_cpu
from tests.support import ranks, simulator
from tests.support.peers import Peer, kept

X = torch.randn(10, 6, generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    """A frozen layer, a trained one, a buffer, and a weight that is used through a view."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.frozen, self.trained = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 6)
        self.viewed = nn.Parameter(torch.randn(6, 6))
        self.register_buffer("scale", torch.rand(6))

    def layers(self, x):
        return self.frozen(self.trained(x).tanh()).tanh() @ self.viewed.t() * self.scale

    def forward(self, x, reentrant=None):
        if reentrant is None:
            return self.layers(x)
        return checkpoint(self.layers, x.detach().requires_grad_(), use_reentrant=reentrant)


@pytest.fixture
def sent(monkeypatch):
    """A list that gets the shape of each tensor that is broadcast."""

    def counting(tensors, devices):
        shapes.extend(tuple(tensor.shape) for tensor in tensors)
        return stock(tensors, devices)

    shapes, stock = [], comm.broadcast_coalesced
    monkeypatch.setattr(comm, "broadcast_coalesced", counting)
    return shapes


def other(weight):
    return torch.randn(weight.shape).to(weight.device)


def by_address(weight):
    """Write as native code does, to an address that it was given earlier."""

    def write():
        new, size = torch.randn(shape), ctypes.c_size_t(shape.numel() * 4)
        torch.npu.synchronize(FIRST)
        target, source = ctypes.c_void_p(address), ctypes.c_void_p(new.data_ptr())
        with torch.npu.device(FIRST):
            assert load_simulator().aclrtMemcpy(target, size, source, size, 1) == 0

    address, shape = weight.data_ptr(), weight.shape
    return write


def on_another_thread(write):
    thread = threading.Thread(target=write)
    thread.start(), thread.join()


def on_another_stream(weight):
    stream, current = torch.npu.Stream(FIRST), torch.npu.current_stream(FIRST)
    stream.wait_stream(current)
    with torch.npu.stream(stream):
        aliases.data_unlisted(weight).copy_(other(weight))
    current.wait_stream(stream)


def in_inference_mode(weight):
    with torch.inference_mode():
        weight.data.add_(1)


def by_an_optimizer(weight, **options):
    weight.grad = other(weight)
    torch.optim.AdamW([weight], lr=0.5, **options).step()
    weight.grad = None


def by_a_fused_operator(weight):
    fused_sgd(weight, other(weight), 1.0)


def swap(weight):
    twin = other(weight)
    if isinstance(weight, nn.Parameter):
        twin = nn.Parameter(twin, weight.requires_grad)
    torch.utils.swap_tensors(weight, twin)


def later(write):
    return lambda weight: partial(write, weight)


# Each takes a weight before the call that copies it, and returns the write.
IN_THE_SAME_MEMORY = {
    "to its data": later(lambda w: w.data.mul_(-1)),
    "to a view of its data": later(lambda w: w.data.view(-1)[-1:].add_(1)),
    "through an old alias": lambda w: partial(w.data.add_, 1),
    "through an alias that nothing lists": lambda w: partial(aliases.data_unlisted(w).add_, 1),
    "to its storage": later(lambda w: w.untyped_storage().copy_(other(w).untyped_storage())),
    "through its storage": later(lambda w: w.new_empty(0).set_(w.untyped_storage()).add_(1)),
    "to its address": by_address,
    "on another thread": lambda w: partial(on_another_thread, by_address(w)),
    "on another stream": later(on_another_stream),
    "in inference mode": later(in_inference_mode),
    "by a fused operator": later(by_a_fused_operator),
}
WRITES = IN_THE_SAME_MEMORY | {
    "in place": later(lambda w: w.mul_(2)),
    "through an old view": lambda w: partial(w.detach()[1:].add_, 1),
    "by assignment": later(lambda w: setattr(w, "data", other(w))),
    "by set_": later(lambda w: w.set_(other(w))),
    "by a swap": later(swap),
    "by a foreach optimizer": later(partial(by_an_optimizer, foreach=True)),
    "by a fused optimizer": later(partial(by_an_optimizer, fused=True)),
    "by our broadcast": later(lambda w: comm.broadcast(other(w).to("npu:1"), out=[w])),
    "by our kernel": later(lambda w: kernel_of(lambda k, x: k.add(x, x), w).run(other(w), w)),
}
OF_THE_MODEL = {
    "load_state_dict": lambda m: m.load_state_dict(
        {name: other(weight) for name, weight in m.state_dict().items()}
    ),
    "assign": lambda m: m.load_state_dict(
        {name: other(weight) for name, weight in m.state_dict().items()}, assign=True
    ),
    "to another dtype and back": lambda m: m.bfloat16().float(),
    "a new layer": lambda m: setattr(m, "frozen", nn.Linear(6, 6).requires_grad_(False).to(FIRST)),
}
CALLS = {
    "validation": lambda parallel: torch.no_grad(),
    "inference": lambda parallel: torch.inference_mode(),
    "a micro-batch": lambda parallel: parallel.no_sync(),
    "training": lambda parallel: nullcontext(),
}


def outcome(model, context, *options, between=lambda: None):
    with context:
        output = model(X, *options)
        between()
        if output.requires_grad:
            output.sum().backward()
    found = on_cpu([output, [weight.grad for weight in model.parameters()]])
    model.zero_grad()
    return found


def assert_is_current(parallel, call, reference, note):
    """Compare a call with the CPU's, for the weights as they are now."""
    found = outcome(parallel, CALLS[call](parallel))
    reference.load_state_dict(parallel.module.state_dict())
    context = torch.set_grad_enabled(call in ("a micro-batch", "training"))
    expected = outcome(reference, context)
    torch.testing.assert_close(
        found, expected, atol=1e-4, rtol=1e-4, msg=lambda _: f"stale: {note}"
    )


def write_in_every_way(seed, sent):
    choose = random.Random(seed)
    parallel, reference = DataParallel(Model(), DEVICES[: choose.choice([2, 3, 4])]), Model()
    module, names = parallel.module, [*WRITES, *OF_THE_MODEL]
    for name in choose.sample(names, len(names)):
        weight = choose.choice([*module.parameters(), *module.buffers()])
        write = WRITES[name](weight) if name in WRITES else partial(OF_THE_MODEL[name], module)
        # The second of two calls sends nothing, so there is a kept copy that could go stale.
        for call in choose.choices(["validation", "inference", "a micro-batch"], k=2):
            sent.clear()
            outcome(parallel, CALLS[call](parallel))
        assert sent == []
        with torch.no_grad():
            write()
        call = choose.choice(list(CALLS))
        assert_is_current(parallel, call, reference, f"seed {seed}, {name}, then {call}")


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(0, marks=pytest.mark.smoke),
        *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 4)),
    ],
)
def test_no_write_between_calls_leaves_a_stale_copy(seed, sent):
    write_in_every_way(seed, sent)


@pytest.mark.full
@pytest.mark.one_lane
def test_without_the_comparison_copies_do_go_stale(monkeypatch, sent):
    monkeypatch.setattr(comparison, "are_equal", lambda first, second: [True] * len(first))
    with pytest.raises(AssertionError, match="stale"):
        write_in_every_way(0, sent)


@pytest.mark.full
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_sees_any_write_since_the_forward_pass(reentrant):
    for name, prepare in IN_THE_SAME_MEMORY.items():
        outcomes = []
        for devices in (DEVICES, [0]):
            parallel = DataParallel(Model(), devices)
            write = torch.no_grad()(prepare(parallel.module.viewed))
            outcomes.append(outcome(parallel, nullcontext(), reentrant, between=write))
        torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4, msg=name)


def test_a_recomputation_sees_what_a_hook_has_written_to_a_shared_weight():
    def forward(self, x):
        h = self.layer(x)
        for _ in range(2):
            h = checkpoint(lambda h: self.head(h).tanh(), h, use_reentrant=True)
        return h.sum()

    def run(devices):
        parallel = DataParallel(Lambda(forward), devices)
        bias = parallel.module.head.bias
        bias.register_post_accumulate_grad_hook(by_a_fused_operator)
        parallel(X[:, :4]).backward()
        return bias.grad

    torch.testing.assert_close(run(DEVICES), run([0]))


def test_a_copy_that_backward_has_rewritten_on_some_devices_is_not_used_again():
    parallel = DataParallel(Model(), DEVICES)
    weight = parallel.module.frozen.weight
    output = parallel(X[:2])  # Only two devices save their copies.
    weight.data.neg_()
    output.sum().backward()
    parallel.zero_grad()
    assert_is_current(parallel, "validation", Model(), "after backward")


@pytest.mark.parametrize("pack", [None, torch.Tensor.detach])
def test_backward_sees_a_write_to_a_weight_whose_kept_copy_it_saved(pack):
    def run(model, module):
        model(X)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t) if pack else nullcontext():
            output = model(X)
        module.frozen.weight.data.mul_(2)
        output.sum().backward()
        return module.trained.weight.grad.cpu()

    parallel, plain = DataParallel(Model()), Model()
    torch.testing.assert_close(run(parallel, parallel.module), run(plain, plain))


def test_a_write_in_the_step_after_the_comparison_is_seen():
    def forward(self, x, write):
        h = self.layer(x)
        write()
        return self.head(h)

    parallel = DataParallel(Lambda(forward))
    head = parallel.module.head
    with torch.no_grad():
        for write in (
            partial(by_a_fused_operator, head.bias),
            partial(on_another_thread, lambda: head.bias.data.add_(1)),
        ):
            parallel(X[:, :4], lambda: None)
            found = parallel(X[:, :4], write)
            torch.testing.assert_close(found, parallel.module(X[:, :4].to(FIRST), lambda: None))


def _fill(name, tensor=None):
    kept.setdefault(name, tensor).add_(1)
    torch.npu.synchronize(FIRST)


def test_a_layer_that_the_step_offloads_is_not_sent_until_it_is_back(sent):
    def forward(self, x):
        h = x @ self.table
        self.head.cpu()
        h = self.layer(h)
        assert (3, 3) not in sent
        self.head.weight.data.mul_(2)
        return self.head.to(x.device)(h)

    def model():
        module = Lambda(forward)
        module.register_buffer("table", torch.randn(6, 4))
        return module

    with torch.no_grad():
        torch.testing.assert_close(model()(X), DataParallel(model(), DEVICES)(X).cpu())


@pytest.mark.full
def test_another_process_may_write_to_a_weight():
    parallel = DataParallel(Model())
    with Peer() as peer:
        for arguments in (["weight", parallel.module.frozen.weight.detach()], ["weight"]):
            peer(_fill, *arguments)
            assert_is_current(parallel, "validation", Model(), "shared memory")


def write_with_other_libraries():
    dist.init_process_group("hccl")
    parallel = DataParallel(Model())
    weight = parallel.module.frozen.weight
    writes = [lambda: dist.all_gather_into_tensor(weight, other(weight))]
    if torch_npu := _runtime.torch_npu():
        optimizer = torch_npu.optim.NpuFusedSGD(parallel.module.trained.parameters(), lr=0.5)
        writes += [lambda: (parallel(X).sum().backward(), optimizer.step())] * 2
        state = weight, torch.zeros_like(weight), torch.zeros_like(weight)
        numbers = 0.9, 0.999, 0.5, 0.0, 0.9, 0.999, 1e-8
        adam = partial(torch_npu.npu_apply_adam_w, *numbers, other(weight), None, False, False)
        writes += [partial(adam, out=state), partial(torch.from_dlpack(weight).add_, 1)]
    for write in writes:
        with torch.no_grad():
            before = parallel(X)
        write()
        with torch.no_grad():
            after = parallel(X)
            torch.testing.assert_close(after, parallel.module(X.to(FIRST)))
        assert not torch.allclose(after, before)
    dist.destroy_process_group()


@pytest.mark.full
def test_collectives_and_torch_npus_optimizers_may_write_to_a_weight():
    ranks.launch(write_with_other_libraries, size=1)


def test_only_what_has_changed_is_sent(sent):
    parallel = DataParallel(Model())
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.1)
    for reentrant in (None, None, False, True):
        sent.clear()
        parallel(X, reentrant).sum().backward()
        optimizer.step()
    assert sorted(sent) == [(6,), (6, 6), (6, 6)]  # Each trained weight, once.
    with torch.no_grad():
        parallel(X)
        sent.clear()
        parallel.module.scale.data.add_(1)
        parallel(X)
    assert sent == [(6,)]


def test_calls_before_one_backward_pass_share_their_copies(sent):
    def gradients(model):
        model.zero_grad(), sent.clear()
        sum(model(X[:, :4] * scale).square().mean() for scale in range(4)).backward()
        found = on_cpu([weight.grad for weight in model.parameters()])
        torch.optim.SGD(model.parameters(), 0.01).step()
        return found

    plain = Lambda(lambda self, x: self.head(self.layer(x)))
    parallel = DataParallel(copy.deepcopy(plain), DEVICES)
    for transfers in (2, 1, 1):
        torch.testing.assert_close(gradients(plain), gradients(parallel))
        assert sent.count((3, 3)) == transfers


def test_the_gradients_of_many_calls_do_not_pile_up():
    def peak(calls):
        parallel.zero_grad()
        loss = sum(parallel(torch.ones(4, 128)).sum() for _ in range(calls))
        torch.npu.reset_peak_memory_stats(1)
        before = torch.npu.memory_allocated(1)
        loss.backward()
        return torch.npu.max_memory_allocated(1) - before

    parallel = DataParallel(nn.Linear(128, 128), DEVICES)
    assert peak(12) < 3 * parallel.module.weight.nbytes


def test_copies_from_other_streams_are_not_used(sent):
    parallel = DataParallel(Model().requires_grad_(False))
    parallel(X)
    first = len(sent)
    with torch.npu.stream(torch.npu.Stream("npu:2")):
        parallel(X)
    assert len(sent) == 2 * first


@pytest.fixture
def comparisons(monkeypatch):
    calls, stock = [], comparison.are_equal
    monkeypatch.setattr(comparison, "are_equal", lambda *pair: calls.append(1) or stock(*pair))
    return calls


def test_a_plain_training_step_keeps_and_compares_nothing(comparisons):
    parallel = DataParallel(Model().requires_grad_())
    before = allocated()
    for _ in range(2):
        parallel(X).sum().backward()
    assert (comparisons, allocated()[1:]) == ([], before[1:])


def test_weights_that_keep_changing_unseen_are_rarely_compared(comparisons):
    parallel = DataParallel(nn.Linear(6, 6).requires_grad_(False))
    for _ in range(20):
        parallel(X)
        for weight in parallel.parameters():
            weight.data.add_(1)
    assert len(comparisons) == 3


def allocated():
    for device in DEVICES:
        torch.npu.synchronize(device)
    return [torch.npu.memory_allocated(device) for device in DEVICES]


@contextmanager
def nothing_is_left_on(devices):
    gc.collect()
    gc.disable()
    try:
        before = allocated()
        yield
        assert allocated()[devices] == before[devices]
    finally:
        gc.enable()


@pytest.mark.full
def test_copies_are_freed_with_the_weights_memory_and_with_the_wrapper():
    parallel = DataParallel(Model())
    parallel(X), parallel.cpu()
    with nothing_is_left_on(slice(None)):
        parallel.to(FIRST)(X).sum().backward()
        parallel.module.frozen.weight.data.sum()
        parallel.cpu()
    with nothing_is_left_on(slice(1, None)):
        loss = parallel.to(FIRST)(X, True).sum()
        loss.backward()
        del parallel


@pytest.mark.full
def test_copies_for_recomputation_are_freed_with_the_pass_or_with_the_graph():
    parallel = DataParallel(Model().requires_grad_())
    for reentrant in (False, True):
        with nothing_is_left_on(slice(1, None)):
            parallel(X, reentrant)
        with nothing_is_left_on(slice(1, None)):
            loss = parallel(X, reentrant).sum()
            loss.backward()


@pytest.mark.full
def test_many_calls_leave_nothing_that_grows():
    parallel = DataParallel(Model())
    gc.collect()
    before = len(saved_copies._broadcasts), len(list(saved_copies._tracked))
    for _ in range(3):
        parallel(X).sum().backward()
    assert (len(saved_copies._broadcasts), len(list(saved_copies._tracked))) == before


def test_a_copied_or_pickled_wrapper_has_no_copies(sent):
    parallel = DataParallel(Model().requires_grad_(False))
    parallel(X)
    first = len(sent)
    for twin in (copy.deepcopy(parallel), pickle.loads(pickle.dumps(parallel))):
        sent.clear()
        twin(X)
        assert len(sent) == first


def test_a_comparison_takes_a_small_share_of_the_weights_memory():
    pair = [[torch.ones(512, 1024, device=f"npu:{index}")] * 2 for index in (0, 1)]
    before = allocated()[0]
    torch.npu.reset_peak_memory_stats(FIRST)
    assert comparison.are_equal(*pair) == [True, True]
    assert torch.npu.max_memory_allocated(FIRST) - before < 0.25 * 2 * pair[0][0].nbytes


@pytest.mark.full
def test_nothing_is_kept_of_a_sharded_model():
    parallel = DataParallel(nn.Linear(64, 64), shard=True)
    with nothing_is_left_on(slice(None)), torch.no_grad():
        parallel(torch.ones(8, 64))


def test_a_view_of_a_trained_weight_uses_its_copies_and_has_its_own_gradient(sent):
    def forward(self, x):
        view = self.layer.weight.t()[:, 1:]
        view.register_hook(lambda gradient: gradient * 2)
        return self.layer(x).sum() + (x @ view).square().sum()

    parallel, plain = DataParallel(Lambda(forward)), Lambda(forward)
    for model in (parallel, plain):
        model(X[:, :4]).backward()
    assert sent == [(3, 4), (3,), (3, 3), (3,)]
    torch.testing.assert_close(parallel.module.layer.weight.grad.cpu(), plain.layer.weight.grad)


LAYERS = {
    "linear": lambda w, x: F.linear(x, w),
    "matmul": lambda w, x: x @ w,
    "addmm": lambda w, x: torch.addmm(x, x, w),
    "conv1d": lambda w, x: F.conv1d(x[..., None], w).squeeze(-1),
    "conv_transpose2d": lambda w, x: F.conv_transpose2d(x[..., None, None], w).flatten(1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_autocast_converts_a_weight_once_on_each_device(name):
    class Loop(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            ones = (1,) * {"conv1d": 1, "conv_transpose2d": 2}.get(name, 0)
            self.weight = nn.Parameter(torch.randn(6, 6, *ones) / 3)

        def forward(self, x):
            for _ in range(3):
                x = LAYERS[name](self.weight, x)
            return x

    def run(devices):
        parallel = DataParallel(Loop(), devices)
        with torch.autocast("npu", torch.bfloat16):
            output = parallel(X)
        nodes, pending = set(), [output.grad_fn]
        while pending:
            if (node := pending.pop()) is not None and node not in nodes:
                nodes.add(node)
                pending += [child for child, _ in node.next_functions]
        output.sum().backward()
        casts = sum(node.name() == "ToCopyBackward0" for node in nodes)
        return casts, output, parallel.module.weight.grad

    (alone, *expected), (shared, *found) = run([0]), run(DEVICES)
    assert shared == len(DEVICES) * alone
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0.05)


SIZES = [0, 1, 1023, 1024, 1025, 33 * 1024, 3 * 2**15 + 7]


def test_a_comparison_finds_one_changed_bit_anywhere():
    choose = random.Random(0)
    values = [torch.tensor(list(choose.randbytes(size)), dtype=torch.uint8) for size in SIZES]
    first = [each.to(FIRST) for each in values]
    for place in (lambda size: 0, lambda size: size - 1, *[choose.randrange] * 4):
        second, expected = [each.clone() for each in values], []
        for each in second:
            expected.append(not len(each) or choose.random() < 0.4)
            if not expected[-1]:
                each[place(len(each))] ^= 1 << choose.randrange(8)
        with torch.autocast("npu", torch.float16):
            assert comparison.are_equal(first, [t.to("npu:1") for t in second]) == expected


def test_a_comparison_is_of_bytes_in_the_order_of_the_values():
    matrix = torch.arange(6.0).view(2, 3)
    pairs = [
        (matrix.t(), matrix.t().contiguous(), True),
        (matrix, matrix.flip(0), False),
        (matrix, -matrix, False),
        (torch.tensor(torch.nan), torch.tensor(torch.nan), True),
        (torch.tensor(0.0), torch.tensor(-0.0), False),
        (matrix > 2, matrix > 2, True),
        (matrix.bfloat16(), matrix.bfloat16(), True),
    ]
    first, second, expected = zip(*pairs, strict=True)
    found = comparison.are_equal([t.to(FIRST) for t in first], [t.to("npu:1") for t in second])
    assert found == list(expected)


def test_nothing_is_equal_on_a_device_that_rounds_the_sums(monkeypatch):
    def rounding(first, second, out):
        product = stock(first, second)
        out.copy_(product if product.is_cpu else product.bfloat16())

    stock = torch.mm
    monkeypatch.setattr(torch, "mm", rounding)
    assert comparison.are_equal([X.to(FIRST)], [X.to("npu:1")]) == [False]


def test_a_comparison_comes_after_a_write_that_is_still_queued():
    parallel = DataParallel(Model().requires_grad_(False))
    x, new = X.to(FIRST), torch.randn(6).pin_memory()
    parallel(x)
    with simulator.slow_copies():
        aliases.data_unlisted(parallel.module.scale).copy_(new, non_blocking=True)
        found = parallel(x)
    torch.testing.assert_close(found, parallel.module(x))
