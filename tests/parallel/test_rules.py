"""Every rule against the CPU, on PyTorch's own samples and on ours for the calls that they lack."""

import inspect
import operator
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map_only

from npu_strategy.fusion import Kernel
from npu_strategy.parallel.rules import RULES, experts
from npu_strategy.parallel.rules.call import Kind
from tests.device import opinfo
from tests.parallel import sweep
from tests.parallel.support import FIRST
from tests.support.versions import is_older

# TensorBase comes first, since nothing can patch it.
NAMESPACES = {
    "TensorBase": torch._C.TensorBase,
    "Tensor": Tensor,
    "torch": torch,
    "_VariableFunctions": torch._C._VariableFunctions,
    "functional": F,
    **{name: getattr(torch, name) for name in ("special", "fft", "linalg", "autograd")},
    "Kernel": Kernel,
    "experts": experts,
}
# Ascend has no float64 and refuses channels-last, with or without a split.
UNSUPPORTED = (torch.float64, torch.channels_last, torch.channels_last_3d)


def listed():
    """What must have a rule. A gather is right too, so no comparison would miss a lost one."""
    lines = Path(__file__).with_name("rules.txt").read_text().splitlines()
    rows = [line.split() for line in lines if line and not line.startswith("#")]
    return {f"{namespace}.{name}" for namespace, *names in rows for name in names}


def in_the_table():
    """Each function of `RULES`, under the first of its names. tests/operators has Ascend's own."""
    names = {}
    for label, namespace in NAMESPACES.items():
        for name in dir(namespace):
            found = inspect.getattr_static(namespace, name, None)
            if inspect.isdatadescriptor(found):
                names.setdefault(found.__get__, f"{label}.{name}")
                names.setdefault(found.__set__, f"{label}.{name}=")
            elif inspect.isroutine(found):
                names.setdefault(getattr(namespace, name), f"{label}.{name}")
    return {names.get(f, f.__name__) for f in RULES if not f.__name__.startswith("npu_")}


NAMES = {name.partition(".")[2] for name in listed()}


def r(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


def ints(*shape, high=3):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(high))


def assign(x, index, value):
    x[index] = value
    return x


class Exponent:
    def __rpow__(self, base):
        return base * base


def queries(x):
    names = "is_contiguous stride storage_offset numel element_size is_complex is_conj is_neg"
    names += " is_signed is_inference _is_zerotensor is_floating_point dim size __len__"
    x = x.transpose(0, 1)[:, 1:]
    assert x.get_device() == x.device.index or x.is_cpu
    return [torch.result_type(x, 1.0) == x.dtype, *(getattr(x, name)() for name in names.split())]


def two_experts(tokens, routing, weights):
    return torch.where(routing[0] > 0, tokens @ weights[0], tokens @ weights[1])


def grouped_product(rows, matrices, ends):
    return torch._grouped_mm(rows, matrices, offs=ends)


def filled_from(x):
    wider = x.new_zeros(6, 8)
    wider[:, 4:] = x
    return wider, x.new_ones((6, 4, 2), dtype=torch.int32), x.new_empty(6, 4).copy_(x)


def attend_to_each_image(patches, is_causal=False):
    """The images' patches follow one another along axis 2, as in Qwen's vision towers."""
    images = patches.split([2, 4, 2], 2)
    attended = [F.scaled_dot_product_attention(x, x, x, is_causal=is_causal) for x in images]
    return torch.cat(attended, 2)


def sliding_windows(x):
    """Windows of four rows that begin at every second, as Longformer makes them."""
    x = x.view(len(x), 2, 4, 2)
    return x.as_strided((len(x), 3, 4, 2), (x.stride(0), x.stride(1) // 2, *x.stride()[2:]))


def time_major(x):
    return x.transpose(0, 1).contiguous().transpose(0, 1)


MASK, ROWS = ints(6, 4, high=2).bool(), torch.tensor([5, 0, -1, 2, 2])
BITS = (operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift)
ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.mod)
ARITHMETIC += (operator.floordiv, operator.pow)
S = slice(None)
INDICES = [
    *(slice(*bounds) for bounds in [(1, 5), (0, 6, 2), (3, None), (1, None, 4), (2, 3), (4, 2)]),
    *[(S, 1), (..., None, 0), (None, slice(2, 5), ..., slice(1, 3)), (1, 2), (S, slice(0, 2))],
    *[MASK, MASK[:, 0], (S, MASK[0]), MASK & False, ROWS, (S, [3, 0]), True],
    *[(ROWS, ROWS % 4), (ROWS[:, None], ROWS % 4, 1), (S, ROWS % 4, ROWS % 3), (ROWS, S, [1])],
    *[(1, S, ROWS % 3), (S, None, [1, 2], None, [0, 0]), (ROWS, ROWS % 4, None)],
]
# torch 2.7 refuses an integer after a mask of several axes.
INDICES += [] if is_older("torch", "2.8") else [(MASK, 1)]
SCALAR, WHOLE_SCALAR = torch.tensor(0.3), torch.tensor(2)
COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
# The sweep moves a sample's tensors to the device, so those that stay on the CPU are in closures.
WITH_CPU_SCALARS = [
    *((lambda x, f=f: (f(SCALAR, x), f(x, SCALAR)), r(6, 4).exp().detach()) for f in ARITHMETIC),
    *((lambda x, f=f: (f(SCALAR, x), f(x, SCALAR)), r(6, 4)) for f in COMPARISONS),
    *((lambda x, f=f: (f(WHOLE_SCALAR, x), f(x, WHOLE_SCALAR)), ints(6, 4)) for f in BITS),
    (lambda x: (torch.where(x > 0, SCALAR, x), torch.where(x > 0, x, SCALAR)), r(6, 4)),
    (lambda x: (torch.max(SCALAR, x), torch.min(x, SCALAR), torch.mul(SCALAR, other=x)), r(6, 4)),
    (lambda x: x.masked_fill(x > 0, SCALAR), r(6, 4)),
]
FEW = torch.tensor([0, 0, 0, 1, 1, 0]).bool()
PACKED = [
    (attend_to_each_image, r(1, 2, 8, 4)),
    (partial(attend_to_each_image, is_causal=True), r(1, 2, 8, 4)),
    (F.scaled_dot_product_attention, r(1, 1, 6, 4), *[r(1, 1, 4, 4)] * 2, MASK.float()),
    (lambda x: torch.cat([x[:2], x[2:4].detach(), x[4:]]), r(6, 2)),
    (lambda x: (torch.cat([x[:2] * 2, x[2:]]), torch.cat([x[3:], x[:3]])), r(6, 2)),
    *((operator.getitem, r(6, 2), torch.tensor(i)) for i in ([1, 0, 0, 3, 2, 4, 5], [0, 2, 4, -1])),
    (torch.masked_scatter, r(6, 4), MASK, r(5, 5)),
    (lambda x, mask: x[:, :0].masked_scatter(mask[:, :0], x), r(6, 4), MASK),
    (lambda x, rows: x.masked_scatter(torch.ones_like(x, dtype=torch.bool), rows), *[r(6, 2)] * 2),
    (Tensor.masked_scatter_, r(6, 4).detach(), FEW[:, None], r(2, 4)),
    *((assign, r(6, 4), FEW, value) for value in (r(4), r(2, 4), r(1, 4))),
]
OURS = [
    *WITH_CPU_SCALARS,
    *((f, ints(6, 4), ints(4, high=2)) for f in BITS),
    *((getattr(operator, f"i{f.__name__.strip('_')}"), ints(6, 4), 2) for f in BITS),
    *((lambda x, f=f: (f(2, x), f(x, x.flip(1))), ints(6, 4) + 1) for f in BITS + ARITHMETIC),
    *((getattr(operator, f"i{f.__name__}"), ints(6, 4) + 1.0, 2) for f in ARITHMETIC),
    (
        lambda x: (x == 1, x != 1, ~x, -x, abs(x), x.bitwise_not(), x.clone().bitwise_not_()),
        MASK + 1,
    ),
    *(
        (getattr(Tensor, f"bitwise_{name}{end}"), ints(6, 4), ints(6, 1))
        for name in ("and", "or", "xor", "left_shift", "right_shift")
        for end in ("", "_")
    ),
    *((operator.getitem, r(6, 4, 3), index) for index in INDICES),
    *((assign, r(6, 4, 3), index, value) for index in INDICES for value in (2.0, r())),
    (assign, r(6, 4, 3), (S, 1), r(1, 6, 3)),
    (assign, r(6, 4, 3), slice(2, 6), r(4, 1, 3)),
    (torch.sgn, r(6, 4)),  # Its gradient is zero by a flag, whatever its memory holds.
    (Tensor.copy_, r(6, 4), r(4)),
    (Tensor.ldexp_, r(6, 4).detach(), r(6, 4).detach()),  # On torch 2.7 it has no derivative.
    (Tensor.fill_, r(6, 4), 3),
    (queries, r(6, 4, 3)),
    (lambda x: (x.detach(), x.data, x.cpu() * 2, x.to(x), x.to(x.device, copy=True)), r(6, 4)),
    (lambda x, y: (x.type_as(y), y.type_as(x), x.type(torch.int32)), r(6, 4), ints(6)),
    (lambda x: (x.new_tensor([1]), x.new([2])), r(6, 4)),
    (lambda x: (x.repeat(2, 1, 2), x.tile(2), x.roll(1, 1), x.flip(1, 2)), r(6, 4, 3)),
    (lambda x: x.repeat_interleave(2, 0).view(6, -1), r(6, 4)),
    (lambda x, y: torch.cat([x, y, x]).chunk(2), r(4, 2), r(8, 2)),
    (lambda x: torch.view_as_real(torch.view_as_complex(x) * 1j), r(6, 4, 2)),
    (lambda x: (x.max(), x.min(), x.amax((0, 1)), x.any(), x.all(0)), r(6, 4, 2).detach()),
    (lambda x: (x.sum(), x.mean(0), x.mean(dtype=torch.float32)), ints(6, 4).half()),
    (lambda x: (x.norm(), x.norm(1, 0), x.std(0), x.var(unbiased=False)), r(6, 4)),
    (lambda x: (x.std(0), torch.std(x), x.std((0, 2), keepdim=True)), r(6, 4, 2).detach()),
    (F.logsigmoid, r(6, 4)),
    (lambda x: x ** Exponent(), r(6, 4)),
    (F.one_hot, ints(6, 4), 5),
    (F.fold, r(4, 8, 4), 3, 2),
    (lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2), r(4, 4, 2, 2)),
    (F.instance_norm, r(4, 3, 5)),
    (partial(F.threshold, threshold=0.1, value=2), r(6, 4)),
    *((getattr(F, f"{name}_"), r(6, 4)) for name in ("elu", "leaky_relu", "hardtanh", "relu")),
    *((getattr(F, f"{name}_"), r(6, 4)) for name in ("celu", "selu")),
    (F.threshold_, r(6, 4), 0.1, 2),
    *((getattr(F, f"max_pool{n}d"), r(4, 2, *[4] * n), 2) for n in (1, 2, 3)),
    *((getattr(F, f"adaptive_max_pool{n}d"), r(4, 2, *[4] * n), 2) for n in (1, 2, 3)),
    (lambda x, y: F.cross_entropy(x, y, ignore_index=0, label_smoothing=0.1), r(6, 3), ints(6)),
    (lambda x, y: F.cross_entropy(x, y * 0, ignore_index=0), r(6, 3), ints(6)),
    (lambda x, y: F.kl_div(x, y.softmax(1), reduction="batchmean"), r(6, 3), r(6, 3)),
    (lambda x, y: F.ctc_loss(x, y, [5] * 4, [2, 1, 2, 1]), r(5, 4, 4), ints(6) + 1),
    *(
        (f, r(5, 4, 3), r(1, 4, 2), [r(2, 3), r(2, 2)], False, 1, 0.0, True, False, False)
        for f in (torch.rnn_tanh, torch.rnn_relu)
    ),
    (torch.gru, r(5, 4, 3), r(1, 4, 2), [r(6, 3), r(6, 2)], False, 1, 0.0, True, False, False),
    *((f, r(4, 3), r(4, 2), r(2, 3), r(2, 2)) for f in (torch.rnn_tanh_cell, torch.rnn_relu_cell)),
    (
        torch.lstm,
        r(5, 4, 3),
        [r(1, 4, 2)] * 2,
        [r(8, 3), r(8, 2)],
        False,
        1,
        0.0,
        True,
        False,
        False,
    ),
    (partial(torch.threshold, threshold=0.1, value=2), r(6, 4)),
    (torch.gru_cell, r(4, 3), r(4, 2), r(6, 3), r(6, 2)),
    (torch.lstm_cell, r(4, 3), [r(4, 2), r(4, 2) * 2], r(8, 3), r(8, 2)),
    *((f, ints(6, 4), ints(6, 1) + 2) for f in (Tensor.gcd, Tensor.gcd_, Tensor.lcm, Tensor.lcm_)),
    (lambda x: (F.pad(x, (0, 0, 1, 2, 0, 0)), F.pad(x, (0, 0, 0, 0, 0, 1))), r(6, 4, 2)),
    (F.pad, r(6, 4, 2), (1, 1, 0, 0), "reflect"),
    (filled_from, r(6, 4)),
    (lambda x: (*x.tensor_split(3), *torch.tensor_split(x, [2, 1], dim=1)), r(6, 4)),
    (lambda x: x.tensor_split([4, 2]) + x.tensor_split([-4]), r(6, 4)),
    (torch.searchsorted, torch.arange(4.0), r(6, 2).detach()),
    (torch.searchsorted, r(4, 5).detach().sort().values, r(4, 2).detach()),
    (partial(torch.linalg.solve_triangular, upper=True), r(4, 2, 2).detach().exp(), r(1, 2, 3)),
    (experts.for_each_token, r(6, 4), [ints(6, 1)], [r(4, 2), r(4, 2) * 2], two_experts),
    (Tensor.acosh_, ints(6, 4) + 1.5),
    *((f, ints(6, 4) / 4) for f in (Tensor.asinh_, Tensor.atanh_, Tensor.zero_)),
    *(
        (getattr(F, f"{kind}_pool{n}d_with_indices"), r(4, 2, *[4] * n), 2)
        for kind in ("max", "adaptive_max")
        for n in (1, 2, 3)
    ),
    (partial(torch.einsum, "...ij,...jk"), r(4, 2, 3), r(4, 3, 5)),
    (partial(torch.einsum, "bhd,bd,h->hb"), r(6, 2, 3), r(1, 3), r(2)),
    (lambda x: (torch.einsum("ij...->...ji", x), torch.einsum("ijk->ki", x)), r(4, 3, 2)),
    (Tensor.scatter_, MASK, -1, ints(6, 2), True),
    *PACKED,
    (sliding_windows, r(4, 8, 2)),
    (lambda x: sliding_windows(time_major(x)), r(4, 8, 2)),
    (lambda x: sliding_windows(x)[:, 0].mul_(2), r(4, 8, 2)),
    (lambda x: x[:, 1:].as_strided((2, 4, 2), (1, 6, 3)), r(4, 6)),
    (lambda x: x.as_strided((4, 3), (6, 3))[:3] * 1, r(5, 6)),
    (lambda x: x[:4].as_strided((4, 3), (6, 3)), r(5, 6)),  # Each row reaches into the next.
    (lambda x: x.unfold(1, 3, 2), r(4, 7)),
]
# torch 2.9 is the first to have a grouped product for every device. The second group is empty.
if not is_older("torch", "2.9"):
    ENDS = torch.tensor([3, 3, 8], dtype=torch.int32)
    OURS += [(grouped_product, r(8, 4), r(3, 4, 4), ENDS)]
RANDOM = [
    *(
        (getattr(Tensor, f"{n}_"), r(6, 4).detach())
        for n in ("bernoulli", "exponential", "uniform")
    ),
    (Tensor.normal_, r(6, 4).detach()),
    (torch.rand_like, r(6, 4)),
    (F.dropout1d, r(6, 4, 2)),
    (F.gumbel_softmax, r(6, 4)),
    (torch.dropout_, r(6, 4), 0.5, True),
    (torch.alpha_dropout_, r(6, 4), 0.5, True),
]


def thinned(samples, count):
    samples = list(samples)
    return samples[:: max(1, len(samples) // count)]


def is_supported(*values):
    values = [getattr(value, "dtype", value) for value in values]
    return not any(value is refused for value in values for refused in UNSUPPORTED)


def runs_on(device, function, args, kwargs):
    try:
        sweep.run(function, (args, kwargs), device)
    except (RuntimeError, TypeError, AttributeError, IndexError):
        return False
    return True


def check_with_cpu_scalars(op):
    """A function of two tensors, with a number or a CPU tensor on either side."""
    x = (r(6, 4).detach().abs() + 0.5).requires_grad_(op.supports_autograd)
    for scalar in (SCALAR, 2):
        for function in (partial(op, scalar), lambda x, scalar=scalar: op(x, scalar)):
            if all(runs_on(device, function, (x,), {}) for device in ("cpu", FIRST)):
                sweep.check(function, (x,), {}, start=1, every=9)


def check_operator(op, samples, every):
    differentiable = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
    is_random = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    is_random |= "empty" in op.name or op.name.startswith("resize")
    aliases = op.aliases or ()
    in_place = [each.inplace_variant for each in (op, *aliases) if each.inplace_variant]
    # An operator's method has its tensor first, and WITH_CPU_SCALARS has the operators themselves.
    if hasattr(op, "supports_rhs_python_scalar") and not op.name.startswith("__"):
        check_with_cpu_scalars(op)
    torch.manual_seed(0)
    for sample in thinned(op.sample_inputs("cpu", torch.float32, differentiable), samples):
        args = (sample.input, *sample.args)
        if not is_supported(*args, *sample.kwargs.values()):
            continue
        # Some samples read beyond their copies, and some outputs have no defined gradient.
        if op.name.startswith(("as_strided", "linalg.eig")) and not runs_on(
            "cpu", op, args, sample.kwargs
        ):
            continue
        check = partial(sweep.check, args=args, kwargs=sample.kwargs, is_random=is_random)
        check(op, every=every)
        for variant in (op.method_variant, *aliases, *in_place):
            if runs_on("cpu", variant, args, sample.kwargs):
                check(variant, start=1, every=3 * every + 1)


def check_module(info, samples, every):
    torch.manual_seed(0)
    for training in (True, False):
        found = info.module_inputs_func(info, "cpu", torch.float32, True, training)
        for sample in thinned(found, samples):
            built, given = sample.constructor_input, sample.forward_input
            if given is None or any(isinstance(arg, PackedSequence) for arg in given.args):
                continue
            if "_random_samples" in built.kwargs:
                built.kwargs["_random_samples"] = built.kwargs["_random_samples"].float()
            module = info.module_cls(*built.args, **built.kwargs).train(training)
            state = torch.get_rng_state()
            module(*tree_map_only(Tensor, Tensor.clone, given.args), **given.kwargs)
            is_random = not torch.equal(state, torch.get_rng_state())

            def call(*args, module=module, **kwargs):
                *args, weights = args
                return torch.func.functional_call(module, weights, tuple(args), kwargs)

            weights = {**dict(module.named_parameters()), **dict(module.named_buffers())}
            arguments = (*given.args, weights), given.kwargs
            sweep.check(call, *arguments, every=every, is_random=is_random, tolerance=2e-3)


def failures(check, subjects, *arguments):
    found = {}
    for name, subject in subjects.items():
        try:
            check(subject, *arguments)
        except AssertionError as error:
            found[name] = " ".join(str(error).split())[:500]
    return found


def operators(with_rule):
    def has_rule(op):
        return op.name.split(".")[-1] in NAMES

    # These differ from the CPU on one device, too.
    skipped = ("double", "float_power", "nn.functional.max_unpool2d.grad", "tensor_split")
    return {
        name: op
        for name, op in opinfo.operators().items()
        if has_rule(op) == with_rule and name not in skipped and not op.is_factory_function
    }


def modules():
    from torch.testing._internal.common_modules import module_db

    return {info.name: info for info in module_db if "Lazy" not in info.name}


def check_ours(every):
    for is_random, samples in ((False, OURS), (True, RANDOM)):
        for function, *args in samples:
            sweep.check(function, args, {}, every=every, is_random=is_random)


def unswept():
    """The names whose rules have taken no call."""
    # Python turns most operators into named methods, and test_autograd.py has autograd's functions.
    computing = [f for f, rule in RULES.items() if rule.kind is not Kind.WRAPPER]
    names = {func.__name__ for func in computing if not func.__name__.startswith("__")}
    # The CPU lacks Ascend's own operators, so tests/operators sweeps those.
    names = {name for name in names if not name.startswith("npu_")}
    # Neither of the two casts gives the same on the CPU.
    names -= {"backward", "grad", "double", "npu"}
    # Before 2.13 torch_npu replaces this method, and its rule is then reached under another name.
    if torch.Tensor.type.__name__ != "type":
        names.discard("type")
    return names - {func.__name__ for func in sweep.Witness.seen}


def sweep_a_few_samples():
    """Returns the failures."""
    sweep.Witness.seen.clear()
    check_ours(every=2)
    subjects = operators(with_rule=True)
    found = failures(check_operator, subjects, 2, 5) | failures(check_module, modules(), 1, 7)
    # Those few may all have been scalars, or cuts that the rule declines.
    left = {name.removesuffix("_").removeprefix("special_") for name in unswept()}
    again = {name: op for name, op in subjects.items() if op.name.split(".")[-1] in left}
    return found | failures(check_operator, again, 5, 2)


@pytest.mark.one_lane
def test_our_own_samples():
    check_ours(every=2)


@pytest.mark.no_device
@pytest.mark.skipif(is_older("torch", "2.13"), reason="it tags fewer operators as pointwise")
def test_the_table_has_the_rules_that_are_listed():
    assert in_the_table() == listed(), "A rule that is new, or gone on purpose, changes rules.txt."


@pytest.mark.full
@pytest.mark.no_device
@pytest.mark.filterwarnings("ignore::UserWarning")  # torch's samples provoke its own warnings.
def test_a_few_samples_reach_every_rule():
    assert sweep_a_few_samples() == {}
    assert unswept() == set()
    assert in_the_table() == listed()


@pytest.mark.release
@pytest.mark.timeout(7200)
def test_every_rule_is_swept():
    sweep.Witness.seen.clear()
    check_ours(every=1)
    assert failures(check_operator, operators(with_rule=True), 20, 1) == {}
    assert failures(check_module, modules(), 4, 1) == {}
    assert unswept() == set()


@pytest.mark.release
@pytest.mark.timeout(7200)
def test_operators_without_a_rule_are_right_too():
    assert failures(check_operator, operators(with_rule=False), 3, 5) == {}
