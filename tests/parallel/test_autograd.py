"""The ways in which a step can get past torch functions, or make a copy stale."""

import copy
import inspect
import io
import itertools
import pickle
import threading
from contextlib import nullcontext
from fractions import Fraction
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import Function, forward_ad
from torch.autograd.graph import save_on_cpu
from torch.nn import functional as F
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from npu_strategy import DataParallel
from tests.parallel.support import Lambda, assert_matches_cpu, devices_of
from tests.support.ranks import launch
from tests.support.versions import needs_torchs_pickling, torchscript

X = torch.randn(10, 4, generator=torch.Generator().manual_seed(0))
CASES = []
case = CASES.append


class Cube(Function):
    @staticmethod
    def forward(ctx, x, scale):
        assert type(x) is torch.Tensor  # Native code could take it.
        ctx.save_for_backward(x, scale)
        return x**3 * scale

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        return 3 * x**2 * scale * gradient, (x**3 * gradient).sum(0)


class Doubled(Function):
    @staticmethod
    def forward(ctx, x, function):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3, None


class Recomputed(Function):
    """Checkpointing as diffusion models write it."""

    @staticmethod
    def forward(ctx, function, x, *weights):
        ctx.function, ctx.x, ctx.weights = function, x, weights
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            output = ctx.function(x.view_as(x))
        return None, *torch.autograd.grad(output, (x, *ctx.weights), gradient, allow_unused=True)


class SavesItsOutput(Function):
    @staticmethod
    def forward(function, x):
        return function(x), x, x.argmax(1)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[0])
        ctx.mark_non_differentiable(output[2])

    @staticmethod
    def backward(ctx, gradient, passed, _):
        return None, gradient * ctx.saved_tensors[0] + passed


class Swish(Function):
    """It names nothing but torch, so it may be given split tensors."""

    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x, slope)
        return x * torch.sigmoid(x * slope)

    @staticmethod
    def backward(ctx, gradient):
        x, slope = ctx.saved_tensors
        gate = torch.sigmoid(x * slope)
        inner = gradient * x * gate * (1 - gate)
        return gradient * gate + inner * slope, (inner * x).sum(0)


class Reversed(Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return -ctx.factor * gradient, None


class CallsAHelper(Reversed):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return squash(x)


cube = Cube.apply  # Bound before the engine has patched anything.


def slope(y, x, **options):
    return torch.autograd.grad(y.sum(), x, create_graph=True, **options)[0]


case(lambda self, x: cube(self.layer(x), self.head.bias))
case(lambda self, x: slope(cube(h := self.layer(x), self.head.bias), h))
case(lambda self, x: Swish.apply(self.layer(x), self.head.bias))
case(lambda self, x: slope(Swish.apply(h := self.layer(x), self.head.bias), h))
case(lambda self, x: (h := self.layer(x), self.head(Reversed.apply(h, 2))))
case(lambda self, x: Reversed.apply(self.head.weight, 2) * self.layer(x)[:3])
case(lambda self, x: (h := self.layer(x), h[:, :2], Doubled.apply(h, 0)))
case(lambda self, x: (h := self.layer(x), h[:, :2], Doubled.apply(h, object())))
case(lambda self, x: (h := self.layer(x), h[:, :2], Doubled.apply(h, print)))
case(lambda self, x: (Doubled.apply(h := self.layer(x), 0).mul_(3), h))
case(lambda self, x: (Doubled.apply(h := self.layer(x), print).mul_(3), h))
case(lambda self, x: (Reversed.apply(h := self.layer(x), 2) * 2, h.mul_(2)))
case(lambda self, x: (y := Reversed.apply(h := self.layer(x), 2), self.head(y), y[0], h[1]))
case(lambda self, x: Recomputed.apply(self.head, self.layer(x), *self.parameters()))
case(lambda self, x: SavesItsOutput.apply(torch.exp, self.layer(x)))
case(lambda self, x: slope(SavesItsOutput.apply(torch.exp, h := self.layer(x))[0], h))
case(lambda self, x: SavesItsOutput.apply(lambda h: h.exp().cumsum_(0), self.layer(x)))
case(lambda self, x: slope(self.head(h := self.layer(x)).tanh(), h))
case(lambda self, x: slope(self.head(v := self.layer(x).t().t()).tanh() + v[0], v))
case(lambda self, x: slope(self.head(h := self.layer(x)).tanh() + h[0] + h, h))
case(lambda self, x: slope(self.layer(x), self.layer(x), allow_unused=True))
case(lambda self, x: torch.vmap(lambda row: self.head(row) * row)(self.layer(x)))
case(lambda self, x: torch.vmap(partial(torch.matmul, self.layer(x)))(self.head.weight))
case(lambda self, x: torch.func.grad(lambda h: self.head(h).sin().sum())(self.layer(x)))
case(lambda self, x: torch.func.jvp(self.head, (h := self.layer(x),), (h * 2,)))
case(lambda self, x: torch.autograd.functional.jacobian(self.head, self.layer(x), True))
case(lambda self, x: torchscript().script(squash)(self.layer(x)))
case(lambda self, x: torchscript().script(nn.Tanh())(self.layer(x)))
case(lambda self, x: self.head(torch.autograd.Variable(self.layer(x))))
case(lambda self, x: torch.tensor(self.layer(x).tolist()) + torch.as_tensor(self.layer(x)).cpu())
case(lambda self, x: torch.ops.aten.mul(self.layer(x), 2))
case(lambda self, x: torch.add(self.layer(x).detach(), 1, out=self.layer(x).detach()))
case(lambda self, x: self.layer(x).unsqueeze_(0).transpose_(0, 2).sin())
case(lambda self, x: torch.distributions.Normal(self.layer(x), 2).log_prob(x[:, :3]))
case(lambda self, x: self.head(self.layer(x).as_subclass(Tagged)).as_subclass(torch.Tensor))
case(lambda self, x: (x[:, :3].as_subclass(Tagged) * self.layer(x)).as_subclass(torch.Tensor))


def squash(x):
    return x * torch.sigmoid(x)


class Tagged(torch.Tensor):
    pass


@case
def forward_mode(self, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(self.layer(forward_ad.make_dual(x, x.cos()))).tangent


@case
def hooks_change_the_gradient(self, x):
    h = self.layer(x).relu_()
    h.register_hook(lambda gradient: gradient / gradient.norm())
    h.register_hook(lambda gradient: gradient.flip(0))
    view = self.head(h).view(-1)
    view.register_hook(lambda gradient: gradient.cumsum(0))
    return view * 2, h.sum()


@case
def hooks_and_retained_gradients_see_all_uses(self, x):
    seen = []
    h = self.layer(x)
    view = h[:, 1:]
    loss = self.head(h).square().sum() + view.sin().sum()
    for tensor in (h, view):
        tensor.register_hook(seen.append)
        tensor.retain_grad()
    with h.register_hook(lambda _: 1 / 0):
        pass
    loss = loss + view.cos().sum() + h[0].sum()
    for _ in range(2):
        loss.backward(retain_graph=True)
    return sorted(seen, key=torch.numel), h.grad, view.grad, h.is_leaf, h.retains_grad


@case
def an_inner_loop_optimizes_an_activation(self, x):
    z = self.layer(x).detach().requires_grad_()
    for foreach in (False, True):
        optimizer = torch.optim.Adam([z], lr=0.1, foreach=foreach)
        for to_none in (True, False, True):
            optimizer.zero_grad(to_none)
            self.head(z).square().sum().backward(inputs=[z])
            optimizer.step()
    return z.grad, z.is_leaf, z.grad_fn, z.requires_grad_(False), z.requires_grad


@case
def backward_takes_a_gradient(self, x):
    h = self.layer(x)
    h.backward(h.detach().sin(), retain_graph=True)
    h.backward(x[:, :3], retain_graph=True)
    (x[:, :3] * self.head.bias).backward(h.detach())


@case
def module_hooks(self, x):
    seen = []
    self.head.register_full_backward_pre_hook(lambda _, out: (out[0].roll(1, 0),))
    self.head.register_full_backward_hook(lambda _, given, out: seen.extend(given + out))
    self.head(self.layer(x)).square().sum().backward()
    return seen


@case
def hooks_on_unused_weights_are_not_called(self, x):
    self.head.weight.register_hook(lambda gradient: gradient * 2)
    return self.layer(x)


@case
def an_optimizer_in_a_hook_leaves_unused_weights_alone(self, x):
    def decay(weight):
        weight.data.mul_(0.5)

    for weight in self.parameters():
        weight.register_post_accumulate_grad_hook(decay)
    return self.layer(x)


@case
def weights_are_initialised_from_the_data(self, x):
    self.head.weight.data = self.layer(x)[:3].detach().clone()
    self.head.weight.data = self.head.weight.data + self.layer.weight @ self.layer.weight.T
    return self.head(self.layer(x))


@case
def a_kept_gradient_goes_on_accumulating(self, x):
    delta = (x * 0.1).requires_grad_()
    self.layer(delta).sum().backward()
    gradient = delta.grad.zero_()
    self.layer(delta).square().sum().backward()
    return gradient * 1


@case
def constructors_take_activations(self, x):
    h, rows = self.layer(x), torch.arange(10, device=x.device)[None]
    sparse = torch.sparse_coo_tensor(rows, h.detach().sum(1))
    copied = x.new_tensor(h.detach())
    return torch.as_tensor(h, device="cpu"), torch.asarray(h.detach()), copied, sparse._values()


@case
def users_set_their_own_attributes(self, x):
    h = self.layer(x)
    for name in ("meta", "base", "memory", "gradient"):
        assert not hasattr(h, name)
        setattr(h, name, {})
    return h.view(-1).mul_(2)


@case
def a_module_is_traced(self, x):
    return torchscript().trace(self.layer, x, check_trace=False)(x[:7])


case(lambda self, x: torch.where(condition=(h := self.layer(x)) > 0, input=h, other=h * h))
case(lambda self, x: F.linear(x, self.layer.weight, self.layer(x)))


def writes_between_uses(write):
    def forward(self, x):
        h = self.layer(x)
        before = self.head(h) + h * self.head.bias
        write(self.head.weight), write(self.head.bias)
        return before, self.head(h) + h * self.head.bias

    return forward


case(writes_between_uses(lambda w: w.data.mul_(2)))
case(writes_between_uses(lambda w: w.data[:1].zero_()))
case(writes_between_uses(lambda w: torch._foreach_add_([w.data], 1)))
case(writes_between_uses(lambda w: torch.ops.aten.add_(w.data, 1)))
case(writes_between_uses(lambda w: torch.neg(w.data, out=w.data)))
case(writes_between_uses(lambda w: F.relu(w.data, inplace=True)))
case(writes_between_uses(lambda w: setattr(w, "data", w.data * 2)))
case(writes_between_uses(lambda w: w.requires_grad_(False)))


@case
def weights_that_are_views_of_one_buffer(self, x):
    flat = nn.utils.parameters_to_vector(self.parameters()).detach()
    nn.utils.vector_to_parameters(flat, self.parameters())
    with torch.no_grad():
        before = self.layer(x)
    flat += 1
    return before, self.layer(x)


@case
def a_fused_optimizer_steps_in_between(self, x):
    optimizer = torch.optim.Adam(self.parameters(), lr=0.1, fused=True)
    self.layer(x).square().sum().backward()
    with torch.no_grad():
        self.layer(x)
    optimizer.step()
    return self.layer(x)


@case
def an_input_is_changed_between_uses(self, x):
    with torch.no_grad():
        before = self.layer(x)
        x[3:].data.mul_(2)
    return before, self.layer(x), x


@case
def statistics_change_between_uses(self, x):
    norm = nn.BatchNorm1d(3).to(x.device)
    with torch.no_grad():
        h = self.layer(x)
        return (
            norm.eval()(h),
            norm.train()(h),
            norm.eval()(h),
            norm.train()(x[:, :3]),
            norm.eval()(h),
        )


@pytest.mark.filterwarnings("ignore:.*torch.jit.(script|trace)")
@pytest.mark.parametrize(
    "function", CASES, ids=lambda f: f"{f.__name__}:{f.__code__.co_firstlineno}"
)
def test_it_matches_the_cpu(function):
    assert_matches_cpu(Lambda(function), X.clone())


def test_inference_mode_has_views_and_writes():
    def forward(self, x):
        h = self.layer(x)
        first = self.head(h)
        self.head.weight.data.mul_(2)
        h[0].zero_()
        h.view(-1)[4] = 7
        return first, h, self.head(h)

    with torch.inference_mode():
        assert_matches_cpu(Lambda(forward), X)


def test_a_hook_keeps_its_tensor_split():
    def forward(self, x):
        h = self.layer(x)
        h.register_hook(lambda gradient: seen.append(devices_of(gradient)))
        seen.append(devices_of(h))
        return self.head(h)

    seen = []
    DataParallel(Lambda(forward))(X).sum().backward()
    assert seen == [[0, 1, 2, 3]] * 2


def test_flop_counters_count_the_same():
    totals = []
    for model in (Lambda(lambda self, x: self.head(self.layer(x))),) * 2:
        with FlopCounterMode(display=False) as counter:
            (DataParallel(model) if totals else model)(X).sum().backward()
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] > 0


def test_a_batched_backward_pass_is_refused_by_name():
    model = DataParallel(Lambda(lambda self, x: self.layer(x)))
    with pytest.raises(RuntimeError, match="vectorize=True"):
        torch.autograd.functional.jacobian(model, X.to("npu:0"), vectorize=True)


def test_a_weight_can_take_the_data_of_a_split_tensor_after_its_step():
    def forward(self, x):
        self.kept = self.layer(x).detach()

    reference, model = Lambda(forward), DataParallel(Lambda(forward))
    reference(X), model(X)
    assert devices_of(model.module.kept) == [0, 1, 2, 3]
    for module in (reference, model.module):
        module.head.weight.data = module.kept
        module.kept.mul_(2)
    assert model.module.head.weight.device == torch.device("npu:0")
    torch.testing.assert_close(model.module.head.weight.cpu(), reference.head.weight)


def test_native_code_cannot_lose_a_gradient():
    def forward(self, x, prepare):
        h = prepare(self.layer(x))
        with torch._C.DisableTorchFunction():
            return h * 2

    with pytest.raises(RuntimeError, match=r"aten\.mul.*as_subclass"):
        DataParallel(Lambda(forward))(X, lambda h: h)
    assert_matches_cpu(Lambda(forward), X, lambda h: h.as_subclass(torch.Tensor))
    assert_matches_cpu(Lambda(forward), X, torch.Tensor.detach)


@pytest.mark.parametrize("reentrant", [True, False])
def test_changing_a_checkpoints_input_is_an_error_as_on_one_device(reentrant):
    def forward(self, x):
        h = self.layer(x)
        h += checkpoint(self.head, h, use_reentrant=reentrant)
        return h

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        DataParallel(Lambda(forward))(X).sum().backward()


def selectively(function, *args):
    save = [torch.ops.aten.addmm.default]
    contexts = partial(checkpointing.create_selective_checkpoint_contexts, save)
    # torch 2.16 must be told whether hooks around the region see what the policy saves.
    told = {"respect_saved_tensors_hooks"} & inspect.signature(checkpoint).parameters.keys()
    options = dict.fromkeys(told, False)
    return checkpoint(function, *args, use_reentrant=False, context_fn=contexts, **options)


def test_selective_checkpointing_needs_no_option_without_a_users_hooks():
    save = partial(
        checkpointing.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )

    def forward(self, x):
        return checkpoint(self.layer, x, use_reentrant=False, context_fn=save)

    assert_matches_cpu(Lambda(forward), X.clone())


KINDS = ["reentrant", "non-reentrant"]
WRAPPERS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "selective": selectively,
}


@pytest.mark.parametrize(
    ("outer", "inner"),
    [("selective", None), *itertools.product(KINDS, [None, *KINDS])],
)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("around", [nullcontext, save_on_cpu])
def test_checkpointing_repeats_its_dropout_and_stays_split(around, outer, inner):
    places = []

    def forward(self, x, outer, inner):
        def block(h):
            h = F.dropout(self.head(h), 0.5)
            places.append(devices_of(h))
            return h.tanh()

        def region(h):
            whole = (F.dropout(h) + gate).cumsum(0)
            return inner(block, F.dropout(self.head(whole)))

        h, gate = self.layer(x), self.layer(x).detach()
        with around():
            output = outer(region, h)
        return output + h[0] + gate[0]  # These make the region's inputs whole afterwards.

    def gradients(*wrappers):
        model = DataParallel(Lambda(forward))
        torch.manual_seed(1)
        model(X, *wrappers).square().sum().backward()
        return [p.grad.cpu() for p in model.parameters()]

    def plainly(function, h):
        return function(h)

    expected = gradients(plainly, plainly)
    torch.testing.assert_close(gradients(WRAPPERS[outer], WRAPPERS.get(inner, plainly)), expected)
    assert places == [[0, 1, 2, 3]] * max(len(places), 3)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_the_whole_module_recomputes_once(reentrant):
    calls = []

    def forward(self, x):
        calls.append(x.shape)
        return F.dropout(self.layer(x)).tanh()

    def gradient(call):
        model, x = DataParallel(Lambda(forward)), X.to("npu:0").requires_grad_()
        torch.manual_seed(1)
        call(model, x).sum().backward()
        return x.grad.cpu()

    expected = gradient(lambda model, x: model(x))
    torch.testing.assert_close(gradient(partial(checkpoint, use_reentrant=reentrant)), expected)
    assert len(calls) == 3


def test_a_split_tensor_that_outlives_its_step_is_still_a_tensor():
    def forward(self, x):
        self.kept = self.layer(x)
        self.register_buffer("memory", self.kept.detach() * 2)

    reference, model = Lambda(forward), DataParallel(Lambda(forward))
    reference(X), model(X)
    kept = model.module.kept
    assert devices_of(kept) == [0, 1, 2, 3]
    assert f"{kept[0:2].sum():.3f}" == f"{reference.kept[0:2].sum():.3f}"
    assert repr(kept.detach()).startswith("tensor([[")
    for module in (reference, model.module):
        module.head(module.kept).square().sum().backward()
    torch.testing.assert_close(model.module.layer.bias.grad.cpu(), reference.layer.bias.grad)

    torch.save(model.module.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["memory"]
    memory = model.module.memory
    for plain in (saved, copy.deepcopy(memory), pickle.loads(pickle.dumps(memory))):
        assert (type(plain), plain.device) == (torch.Tensor, torch.device("npu:0"))
        torch.testing.assert_close(plain.cpu(), reference.memory)
    torch.testing.assert_close(model.cpu().module.memory, reference.memory)


@pytest.mark.parametrize("is_gathered", [False, True])
def test_a_parameter_that_is_made_from_an_activation_is_an_ordinary_one(is_gathered):
    def forward(self, x):
        hidden = self.layer(x)
        start = hidden.detach() + 1
        if is_gathered:
            start[0]
        self.scale = nn.Parameter(start)
        return hidden * self.scale

    module = assert_matches_cpu(Lambda(forward), X).module
    assert type(module.scale) is type(copy.deepcopy(module).scale) is nn.Parameter


@needs_torchs_pickling
def test_copies_of_a_kept_tensor_have_its_attributes_gradient_and_shared_memory():
    def forward(self, x):
        self.kept = self.layer(x).detach()
        self.columns, self.kept.tag = self.kept[:, :2], "mine"
        self.leaf = (self.kept * 2).requires_grad_()
        return self.head(self.leaf)

    module = assert_matches_cpu(Lambda(forward), X).module
    assert devices_of(module.kept) == devices_of(module.leaf) == [0, 1, 2, 3]
    other = copy.deepcopy(module)
    assert vars(other.kept) == vars(pickle.loads(pickle.dumps(module.kept))) == {"tag": "mine"}
    torch.testing.assert_close(other.leaf.grad.cpu(), module.leaf.grad.cpu())
    other.kept.zero_()
    assert module.columns.any()
    assert not other.columns.any()
    copy.copy(module.kept).zero_()
    assert not module.columns.any()


def test_a_step_may_read_an_attribute_that_is_written_in_python():
    def forward(self, x):
        hidden = self.layer(x)
        return x.is_npu, hidden.is_npu, self.layer.weight.is_npu

    assert DataParallel(Lambda(forward))(X) == (True, True, True)


def test_gradients_of_chosen_inputs_are_computed_on_one_thread():
    """On several, torch loses one gradient in some hundreds here, or crashes."""

    def forward(self, x):
        h = self.layer(x)
        h[:, 1:].mul_(2)
        return h

    threads, model = set(), DataParallel(Lambda(forward))
    x = X.to("npu:0").requires_grad_()
    output = model(x)
    output.register_hook(lambda _: threads.add(threading.current_thread()))
    (found,) = torch.autograd.grad(output.sum(), x)
    assert threads == {threading.current_thread()}
    x = X.clone().requires_grad_()
    torch.testing.assert_close((found.cpu(),), torch.autograd.grad(Lambda(forward)(x).sum(), x))


def call_through_a_default_argument():
    def forward(self, x, apply=Cube.apply):
        return apply(self.layer(x), self.head.bias)

    if inspect.isbuiltin(Cube.apply):
        with pytest.raises(RuntimeError, match=r"Write `Cube.apply\(...\)` at the call"):
            assert_matches_cpu(Lambda(forward), X.clone())
    else:
        assert_matches_cpu(Lambda(forward), X.clone())


def test_a_function_bound_before_the_first_step_is_right_or_refused():
    launch(call_through_a_default_argument, hosts=0)


@pytest.mark.parametrize(
    ("function", "factor", "devices"),
    [(Reversed, 2, [0, 1, 2, 3]), (Reversed, Fraction(2), [0]), (CallsAHelper, 2, [0])],
    ids=["only torch", "an unknown object", "an unknown function"],
)
def test_a_custom_function_stays_split_if_it_can_reach_only_torch(function, factor, devices):
    def forward(self, x):
        places.extend(devices_of(function.apply(self.layer(x), factor)))

    places = []
    DataParallel(Lambda(forward))(torch.randn(8, 4))
    assert places == devices


@pytest.mark.parametrize("other", [0, print])
def test_a_function_that_writes_in_place_returns_its_very_argument(other):
    def forward(self, x):
        h = self.layer(x)
        return Doubled.apply(h, other) is h

    assert DataParallel(Lambda(forward))(X)


@pytest.mark.parametrize(
    "write",
    [
        lambda h, view: F.relu(view, inplace=True),
        lambda h, view: view[:, 1].zero_(),
        lambda h, view: (view[0], view.add_(1)),
        lambda h, view: h.mul_(2) + view,
    ],
    ids=["the view", "a slice of it", "after a gather", "the argument"],
)
def test_a_write_that_would_bypass_a_custom_backward_is_an_error_as_on_one_device(write):
    model = Lambda(lambda self, x: write(h := self.layer(x), Reversed.apply(h, 2)))
    for each in (model, DataParallel(copy.deepcopy(model))):
        with pytest.raises(RuntimeError, match="view was created inside a custom Function"):
            each(X)


def test_a_function_that_assigns_a_sharded_weights_gradient_is_refused():
    class Assigns(Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.x, ctx.weight = x, weight
            return x @ weight.T

        @staticmethod
        def backward(ctx, gradient):
            ctx.weight.grad = gradient.T @ ctx.x
            return gradient @ ctx.weight, None

    model = Lambda(lambda self, x: Assigns.apply(self.layer(x), self.head.weight))
    with pytest.raises(RuntimeError, match=r"Assigns\.backward assigns a tensor's `grad`"):
        DataParallel(copy.deepcopy(model), shard=True)(X)
    assert_matches_cpu(model, X)
