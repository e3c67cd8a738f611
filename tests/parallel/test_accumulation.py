"""Under `no_sync` the gradients are summed once, and whoever looks sooner sees one device's."""

import gc
import threading
from contextlib import nullcontext, suppress

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from npu_strategy import DataParallel, comm
from tests.parallel.support import Lambda, on_cpu

BATCHES = torch.randn(4, 10, 4, generator=torch.Generator().manual_seed(0))


def forward(self, x, head=True, reentrant=False):
    h = self.layer(x).tanh()
    if reentrant:
        h = checkpoint(self.head, h, use_reentrant=True)
    elif head:
        h = self.head(h)
    return h.square().mean() + self.layer.bias.square().sum()  # This use is on the first device.


def accumulate(model, look=None, options=lambda number: {}):
    """Return what `look(model, module)` saw after the second batch, and the final gradients."""
    module, seen = getattr(model, "module", model), None
    for number, batch in enumerate(BATCHES):
        with model.no_sync() if number < 3 and model is not module else nullcontext():
            model(batch, **options(number)).backward()
            if look and number == 1:
                seen = look(model, module)
    assert "grad" not in vars(nn.Parameter)
    return on_cpu([seen, [weight.grad for weight in model.parameters()]])


def assert_as_on_one_device(**arguments):
    found = accumulate(DataParallel(Lambda(forward)), **arguments)
    torch.testing.assert_close(found, accumulate(Lambda(forward), **arguments))


@pytest.fixture
def summed(monkeypatch):
    """A list that gets the number of tensors in each sum over the devices."""

    def counting(rows, destination):
        rows = list(rows)
        counts.append(len(rows[0]))
        return stock(rows, destination)

    counts, stock = [], comm.reduce_add_coalesced
    monkeypatch.setattr(comm, "reduce_add_coalesced", counting)
    return counts


@pytest.mark.smoke
@pytest.mark.parametrize(
    "options",
    [
        lambda n: {},
        lambda n: {"head": n == 1},
        lambda n: {"head": n != 3},
        lambda n: {"reentrant": True},
    ],
    ids=["plain", "a layer is used once", "a layer misses the last batch", "reentrant"],
)
def test_each_gradient_is_summed_once(options, summed):
    assert_as_on_one_device(options=options)
    assert summed == [4]


def recording(register):
    def look(model, module):
        seen = []
        register(module.head.weight, lambda gradient: seen.append(gradient.clone()))
        return seen

    return look


def hook_on_the_node(weight, record):
    weight.node = get_gradient_edge(weight).node
    weight.node.register_prehook(lambda gradients: record(gradients[0]))


def on_another_thread(model, module):
    seen = []
    thread = threading.Thread(target=lambda: seen.append(module.head.bias.grad.clone()))
    thread.start(), thread.join()
    return seen


def in_inference_mode(model, module):
    with torch.inference_mode():
        return module.head.bias.grad.clone()


def after_an_error(model, module):
    def fail(gradient):
        raise KeyError

    loss = model(BATCHES[0])
    loss.register_hook(fail)
    with suppress(KeyError):
        loss.backward()
    return module.head.bias.grad.clone()


def swap(model, module):
    other = nn.Parameter(module.head.bias.detach().clone())
    torch.utils.swap_tensors(module.head.bias, other)
    return other.grad


def assign_data(model, module):
    module.head.bias.data = module.head.bias.data.double()
    seen = module.head.bias.grad.clone()
    module.head.bias.data = module.head.bias.data.float()
    return seen


LOOKS = {
    "grad": lambda model, module: module.head.weight.grad.clone(),
    "an alias of grad": lambda model, module: module.head.weight.grad.detach(),
    "its other name": lambda model, module: module.head.weight._grad.clone(),
    "assignment": lambda model, module: setattr(module.head.weight, "grad", None),
    "deletion": lambda model, module: delattr(module.head.weight, "grad"),
    "zero_grad": lambda model, module: model.zero_grad(),
    "zero_grad in place": lambda model, module: model.zero_grad(set_to_none=False),
    "clipping": lambda model, module: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "a step": lambda model, module: torch.optim.SGD(model.parameters(), lr=0.5).step(),
    "a conversion": lambda model, module: model.bfloat16().float() and None,
    "freezing": lambda model, module: module.head.requires_grad_(False) and None,
    "autograd.grad": lambda m, module: torch.autograd.grad(m(BATCHES[0]), module.head.weight),
    "chosen inputs": lambda m, module: m(BATCHES[0]).backward(inputs=[module.head.weight]),
    "a hook": recording(torch.Tensor.register_hook),
    "a hook after accumulation": recording(
        lambda weight, record: weight.register_post_accumulate_grad_hook(lambda w: record(w.grad))
    ),
    "a hook on the node": recording(hook_on_the_node),
    "another thread": on_another_thread,
    "inference mode": in_inference_mode,
    "an error": after_an_error,
    "swap_tensors": swap,
    "new data": assign_data,
}


@pytest.mark.parametrize("name", LOOKS)
def test_a_look_between_two_batches_sees_one_devices_gradient(name):
    assert_as_on_one_device(look=LOOKS[name])


def test_a_look_from_inside_the_step_does_too():
    def looking(self, x):
        return forward(self, x) * (1 if self.head.bias.grad is None else self.head.bias.grad.norm())

    torch.testing.assert_close(
        accumulate(DataParallel(Lambda(looking))), accumulate(Lambda(looking))
    )


def test_a_batch_that_arrives_while_another_thread_makes_the_sum_is_not_lost(monkeypatch):
    def interrupted(rows, destination):
        sums = stock(rows, destination)
        monkeypatch.undo()
        thread.start(), thread.join(0.2)
        return sums

    parallel, plain, stock = (
        DataParallel(Lambda(forward)),
        Lambda(forward),
        comm.reduce_add_coalesced,
    )
    with parallel.no_sync():
        parallel(BATCHES[0]).backward()
        thread = threading.Thread(target=parallel(BATCHES[1]).backward)
        monkeypatch.setattr(comm, "reduce_add_coalesced", interrupted)
        assert parallel.module.head.weight.grad is not None
        thread.join()
    (plain(BATCHES[0]) + plain(BATCHES[1])).backward()
    torch.testing.assert_close(parallel.module.head.weight.grad.cpu(), plain.head.weight.grad)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs `Tensor.grad_dtype`")
@pytest.mark.parametrize("shard", [False, True])
def test_a_gradient_may_have_another_dtype_than_its_weight(shard):
    def gradients(wrap):
        module = Lambda(forward).bfloat16()
        module.layer.weight.grad_dtype = torch.float32
        model = wrap(module)
        module.head.weight.grad_dtype = torch.float32
        for batch in BATCHES.bfloat16():
            with getattr(model, "no_sync", nullcontext)():
                model(batch).backward()
        return [(weight.grad, weight.grad_dtype.itemsize) for weight in module.cpu().parameters()]

    found = gradients(lambda module: DataParallel(module, shard=shard))
    torch.testing.assert_close(found, gradients(lambda module: module), atol=0.03, rtol=0.03)


def test_a_weight_that_was_made_in_inference_mode_does_not_stop_the_others():
    module, plain = Lambda(forward), Lambda(forward)
    parallel = DataParallel(module)
    with torch.inference_mode():
        module.head.bias.data = module.head.bias.clone()
    with parallel.no_sync():
        parallel(BATCHES[0]).backward()
    plain(BATCHES[0]).backward()
    torch.testing.assert_close(module.layer.weight.grad.cpu(), plain.layer.weight.grad)


def test_a_gradient_keeps_its_weights_order_in_memory():
    parallel = DataParallel(nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last))
    with parallel.no_sync():
        parallel(torch.ones(4, 2, 3, 3)).sum().backward()
    assert parallel.module.weight.grad.stride() == parallel.module.weight.stride()


def test_a_sum_that_fails_can_be_made_again(monkeypatch):
    def look(model, module):
        if model is not module:
            with monkeypatch.context() as patch:
                patch.setattr(comm, "reduce_add_coalesced", lambda *_: 1 / 0)
                with pytest.raises(ZeroDivisionError):
                    model.zero_grad()
        return module.head.weight.grad.clone()

    assert_as_on_one_device(look=look)


def test_what_is_held_back_outlives_the_wrapper_and_not_the_weights():
    def held_back():
        parallel = DataParallel(Lambda(forward))
        with parallel.no_sync():
            parallel(BATCHES[0]).backward()
        return parallel.module

    plain = Lambda(forward)
    plain(BATCHES[0]).backward()
    torch.testing.assert_close(held_back().head.bias.grad.cpu(), plain.head.bias.grad)
    gc.collect()
    before = torch.npu.memory_allocated(1)
    held_back()
    assert torch.npu.memory_allocated(1) == before
    assert nn.Parameter(torch.ones(1)).grad is None
    assert "grad" not in vars(nn.Parameter)
