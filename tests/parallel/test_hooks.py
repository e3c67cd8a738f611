"""Hooks and gradients at tensors that are in use already, or that a step has returned."""

import gc
import threading
import weakref

import pytest
import torch
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from npu_strategy import DataParallel
from tests.parallel.support import FIRST, Lambda, assert_matches_cpu, devices_of, on_cpu

X = torch.randn(10, 4, generator=torch.Generator().manual_seed(0))


def by_name(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.__name__)


def mix_rows(gradient):
    return gradient.cumsum(0) / gradient.norm()


def clip_through_data(gradient):
    gradient.data.clamp_(-0.5, 0.5)


def gathered(h):
    h[0]
    return h


# Each makes the tensor that is hooked, and may make others that a loss uses.
KINDS = {
    "activation": lambda h: h,
    "gathered": gathered,
    "view": lambda h: h.view(5, 2, 3).flatten(0, 1),
    "slice": lambda h: torch.cat([h, h.sin()], 1)[:, 2:5],
    "leaf": lambda h: h.detach().requires_grad_(),
    "hooked before": lambda h: (h.register_hook(torch.sin), h)[1],
}


@pytest.mark.parametrize("hook", [mix_rows, clip_through_data])
@pytest.mark.parametrize("kind", KINDS)
def test_a_late_hook_changes_the_gradient_of_earlier_and_later_uses(kind, hook):
    def forward(self, x):
        h = KINDS[kind](self.layer(x))
        before = self.head(h).tanh() + h.t().t().cos()
        h.register_hook(hook)
        h.register_hook(torch.exp)
        h.retain_grad()
        (before.square().sum() + (h * x[:, :3]).sum()).backward()
        return h.grad

    assert_matches_cpu(Lambda(forward), X)


LATE = []


@LATE.append
def hooks_run_in_the_order_of_the_graph(self, x):
    norms = [1.0]
    h = self.layer(x)
    h.register_hook(lambda gradient: gradient * norms[-1])
    loss = (output := self.head(h)).square().sum()
    output.register_hook(lambda gradient: norms.append(gradient.norm().item()))
    return loss


@LATE.append
def early_hooks_run_in_the_order_given(self, x):
    h = self.layer(x)
    h.register_hook(torch.sin), h.register_hook(torch.exp)
    return self.head(h)


@LATE.append
def an_equilibrium_layer_solves_for_its_gradient(self, x):
    def solve(gradient):
        handle.remove()
        return gradient + torch.autograd.grad(after, start, gradient, retain_graph=True)[0]

    start = self.layer(x).detach().requires_grad_()
    after = self.head(start).tanh()
    output = after * 2
    handle = after.register_hook(solve)
    return output


@LATE.append
def a_function_returned_its_gathered_argument(self, x):
    before = (h := self.layer(x)).sin()
    torch.atleast_2d(h).float().register_hook(mix_rows)
    return before, h.cos()


@LATE.append
def only_some_rows_were_used(self, x):
    h = self.layer(x)
    output = h[:3].sin()
    h.register_hook(lambda gradient: gradient * 2)
    return output


@LATE.append
def the_gradient_is_differentiated_again(self, x):
    h = self.layer(x)
    loss = self.head(h).tanh().sum() + h.sin().sum()
    h.register_hook(mix_rows)
    [slope] = torch.autograd.grad(loss, self.layer.weight, create_graph=True)
    return slope.square().sum() + loss


@LATE.append
def another_thread_made_the_use(self, x):
    h, outputs = self.layer(x), []
    thread = threading.Thread(target=lambda: outputs.append(h.sin().cos()))
    thread.start(), thread.join()
    outputs.append(h.exp())
    h.register_hook(mix_rows)
    return outputs


@LATE.append
def the_tensor_is_written_to_afterwards(self, x):
    h = self.layer(x) * 2
    before = h + 1
    h.register_hook(mix_rows)
    return before, h.mul_(3)


@LATE.append
def the_hook_is_inside_a_checkpoint(self, x):
    def block(h):
        output = (inner := self.head(h)).tanh()
        if inner.requires_grad:
            inner.register_hook(mix_rows)
        return output

    h = self.layer(x)
    return [checkpoint(block, h, use_reentrant=reentrant) for reentrant in (True, False)]


@LATE.append
def a_view_of_a_hooked_view_is_used_later(self, x):
    view = self.layer(x).view(5, 6)
    inner = view.t()
    view.register_hook(mix_rows)
    return inner.sin()


@LATE.append
def a_node_has_a_hook_before_any_use(self, x):
    h = self.layer(x)
    assert h.grad_fn is h.grad_fn
    h.grad_fn.register_prehook(lambda gradients: (gradients[0] * 2,))
    return self.head(h)


@by_name(LATE)
def test_hooks_match_the_cpu(case):
    assert_matches_cpu(Lambda(case), X, tolerance=1e-4)


def test_a_late_hook_keeps_its_tensor_split_and_is_freed_with_its_graph():
    def forward(self, x):
        def hook(gradient):
            devices.append(torch.npu.current_device())

        output = self.head(h := self.layer(x))
        h.register_hook(hook)
        assert devices_of(h) == [0, 1, 2, 3]
        hooks.append(weakref.ref(hook))
        return output

    hooks, devices = [], []
    gc.disable()
    try:
        DataParallel(Lambda(forward))(X).sum().backward()
        assert (devices, hooks[0]()) == ([0], None)
    finally:
        gc.enable()


REFUSED = {
    "rows that had none": lambda h, output: h.register_hook(torch.ones_like),
    "hook on the `grad_fn`": lambda h, output: h.grad_fn.register_prehook(print),
    "GradientEdge": lambda h, output: torch.autograd.grad(output.sum(), [get_gradient_edge(h)]),
    "set during the backward pass": lambda h, output: output.register_hook(
        lambda _: h.register_hook(print) and None
    ),
    "shape, dtype and device": lambda h, output: h.register_hook(torch.sum),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_exact_is_refused(message):
    def forward(self, x):
        output = (h := self.layer(x))[:3].sin()
        REFUSED[message](h, output)
        return output

    with pytest.raises(RuntimeError, match=message):
        DataParallel(Lambda(forward))(X).sum().backward()


def test_a_hook_on_a_transfer_may_look_but_not_change():
    seen, model = [], DataParallel(Lambda(lambda self, x: self.layer(x)))
    output = model(X)
    output.grad_fn.register_hook(lambda _, received: seen.append(received[0].shape))
    output.sum().backward(retain_graph=True)
    assert seen == [output.shape]
    output.grad_fn.register_hook(lambda sent, _: tuple(2 * gradient for gradient in sent))
    with pytest.raises(RuntimeError, match="transfer between devices"):
        output.sum().backward()


USES = []


@USES.append
def retained(features, logits):
    features.retain_grad()
    logits.sum().backward(retain_graph=True)
    (logits.square().sum() + features.sin().sum()).backward()
    return features.grad


@USES.append
def asked_for(features, logits):
    loss = logits.square().sum()
    found = torch.autograd.grad(loss + features.sum(), features, retain_graph=True)
    [slope] = torch.autograd.grad(loss, [get_gradient_edge(features)], create_graph=True)
    slope.square().sum().backward()
    return found, slope


@USES.append
def named_as_an_input(features, logits):
    logits.square().sum().backward(inputs=[features])
    return features.grad


@USES.append
def hooked(features, logits):
    features.register_hook(mix_rows)
    features.register_hook(torch.exp)
    torch.autograd.backward([features, logits], [features.detach(), logits.detach()])


@USES.append
def hooked_and_dropped(features, logits):
    features.register_hook(torch.neg)
    del features
    logits.square().sum().backward()


@USES.append
def hooked_with_others(features, logits):
    seen = []
    handle = register_multi_grad_hook((features, logits), seen.append)
    logits.square().sum().backward()
    handle.remove()
    return seen


@pytest.mark.parametrize("kind", KINDS)
@by_name(USES)
def test_a_returned_tensor_has_the_gradient_of_the_modules_uses(case, kind):
    def forward(self, x):
        features = KINDS[kind](self.layer(x).tanh())
        return [features, self.head(features)]

    def outcome(model):
        outputs = model(X)
        found = case(outputs.pop(0), outputs.pop(0))
        return on_cpu([found, [weight.grad for weight in model.parameters()]])

    found = outcome(DataParallel(Lambda(forward)))
    torch.testing.assert_close(found, outcome(Lambda(forward)), atol=1e-4, rtol=1e-4)


def test_a_returned_tensor_that_nobody_watches_leaves_backward_on_the_devices_threads():
    def forward(self, x):
        return (h := self.layer(x)), self.head(h)

    threads, (_, logits) = [], DataParallel(Lambda(forward))(X)
    logits.register_hook(lambda _: threads.append(threading.current_thread()))
    logits.sum().backward()
    assert threads != [threading.current_thread()]


@pytest.mark.parametrize("keep", [None, "base", "view", "detached"])
def test_a_returned_slice_is_a_copy_only_if_nothing_else_holds_its_memory(keep):
    def forward(self, x):
        view = (h := self.layer(x))[:, :1]
        self.kept = {None: x, "base": h, "view": view, "detached": h.detach()}[keep]
        return view, view

    model = DataParallel(Lambda(forward))
    first, second = model(X)
    assert (first is second, type(first), first.device) == (True, torch.Tensor, FIRST)
    first.detach().zero_()
    if keep is None:
        assert first.untyped_storage().nbytes() < 10 * 3 * 4
    else:
        assert not model.module.kept[:, 0].any()


def test_hooks_put_on_idle_weights_after_the_step_are_not_called():
    def outcome(model):
        calls, loss = [], model(X).sum()
        for name, weight in model.named_parameters():
            name = name.removeprefix("module.")
            weight.register_hook(lambda _, name=name: calls.append(name))
            weight.register_post_accumulate_grad_hook(lambda _, name=name: calls.append(name))
        register_multi_grad_hook(list(model.parameters()), lambda _: calls.append("all"))
        loss.backward()
        assert all(len(weight._backward_hooks) == 2 for weight in model.parameters())
        return sorted(calls)

    def forward(self, x):
        return self.layer(x) + self.head.bias.sum()  # That sum runs on the first device alone.

    assert outcome(DataParallel(Lambda(forward))) == outcome(Lambda(forward))


def test_idle_weights_of_a_functional_call_stay_out_of_its_graph():
    def forward(self, x):
        weights = {name: weight.tanh() for name, weight in self.tasks.named_parameters()}
        functional_call(self.tasks, weights, (x, "layer")).sum().backward()
        assert self.tasks.head.weight.grad is None
        functional_call(self.tasks, weights, (x[:, :3], "head")).sum().backward()

    model = Lambda(forward)
    model.tasks = Lambda(lambda self, x, name: getattr(self, name)(x))
    assert_matches_cpu(model, X)


@pytest.mark.parametrize("context", [torch.no_grad, torch.enable_grad])
def test_after_a_write_a_hook_on_a_view_misses_the_views_of_that_view(context):
    def forward(self, x):
        hidden = self.layer(x)
        view = hidden.squeeze()
        view_of_view = view.squeeze()
        with context():
            view.add_(1)
        gathered(hidden)
        assert view.grad_fn is not None  # This renews the node, as the hook needs.
        view.register_hook(mix_rows)
        return view.sin() + view_of_view.cos()

    assert_matches_cpu(Lambda(forward), X)


def test_a_write_through_a_detached_alias_renews_a_gathered_views_node():
    def forward(self, x):
        hidden = self.layer(x)
        alias, view = hidden.detach(), hidden.squeeze()
        gathered(hidden)
        view.register_hook(mix_rows)
        alias.add_(1)
        return view.sin()

    assert_matches_cpu(Lambda(forward), X)


def test_backward_refuses_a_gathered_tensor_that_was_written_to_through_a_detached_alias():
    def forward(self, x):
        hidden = self.layer(x)
        alias = hidden.detach()
        result = gathered(hidden).cummax(0).values * hidden.sin()
        alias.add_(1)
        return result

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        DataParallel(Lambda(forward))(X).sum().backward()
