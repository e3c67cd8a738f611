import re
from pathlib import Path

import pytest
import torch

from npu_strategy import fusion
from npu_strategy.fusion.builder import LEFT_OUT
from tests.fusion.graphs import assert_same

pytestmark = pytest.mark.no_device
F32 = fusion.float32


def test_a_builder_in_the_style_that_inductor_writes_for_dvm():
    @fusion.kernel(ktype="spec", dyn_shape=True)
    def generated(k):
        column = k.load([-1, 1], fusion.bfloat16)
        sizes = [k.scalar(fusion.int64) for _ in range(3)]
        x = k.view_load([-1, -1, -1], [-1, -1, 1], fusion.bfloat16)
        total = k.sum(k.mul(k.broadcast(column, sizes), x), [0, 2], True)
        k.spec_next()
        k.store(k.div(1, total), fusion.float32)
        k.store(k.full(k.scalar(fusion.float32), sizes[:1], fusion.float16))
        k.set_kernel_info("short", "long")

    column, x = torch.rand(3, 1).bfloat16(), torch.rand(2, 3, 9).bfloat16()[..., :4]
    inverse, filled = generated(column, 2, 3, 4, x, 1.5)
    torch.testing.assert_close(inverse, 1 / (column.float() * x).sum([0, 2], keepdim=True))
    assert_same(filled, torch.full([2], 1.5).half())
    assert generated.__name__ == "generated"


@pytest.mark.parametrize("ktype", ["vector", "vector:opt_fractal", "mix", "spec", "split"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_every_kind_can_be_called_and_run(ktype, dynamic):
    @fusion.kernel(ktype, dynamic)
    def scale(k):
        k.store(k.mul(k.load([3], F32), k.scalar(F32)))

    x, out = torch.arange(3.0), torch.empty(3)
    scale.run(x, 2, out)
    assert out.tolist() == scale(x, 2.0).tolist() == [0, 2, 4]


@pytest.mark.parametrize(
    ("op", "a", "b", "expected"),
    [
        ("add", torch.float16, 1.5, torch.float16),
        ("add", torch.bfloat16, torch.bfloat16, torch.float32),
        ("add", torch.float16, torch.float32, torch.float32),
        ("add", torch.int32, 1, torch.int32),
        ("add", torch.int32, 0.5, torch.float32),
        ("add", torch.int32, torch.int64, torch.int64),
        ("mul", torch.bool, torch.float16, torch.float16),
        ("div", torch.int64, 2, torch.float32),
        ("less", torch.bfloat16, 0, torch.bool),
    ],
)
def test_result_dtypes(op, a, b, expected):
    @fusion.kernel()
    def kernel(k):
        operands = [k.load([2], x) if isinstance(x, torch.dtype) else x for x in (a, b)]
        assert k.store(getattr(k, op)(*operands)).dtype() is expected

    inputs = [torch.ones(2, dtype=x) for x in (a, b) if isinstance(x, torch.dtype)]
    assert kernel(*inputs).dtype is expected


def test_values_know_what_is_known_of_their_shape():
    @fusion.kernel(dyn_shape=True)
    def kernel(k):
        x = k.add(k.load([-1, 1, -1], F32), k.load([4, 5], F32))
        assert x.shape() == (-1, 4, 5)
        assert k.store(k.sum(x, dims=[1], keepdims=True)).shape() == (-1, 1, 5)
        assert "%3: float32[-1, 1, 5] = sum(%2, dims=[1])" in k.dump()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda k, x: k.add(x, k.load([4], F32)), ValueError, "add: shapes [2, 3] and [4] do not"),
        (lambda k, x: k.add(x, torch.ones(3)), TypeError, "Tensors enter a kernel through k.load"),
        (lambda k, x: k.exp(1.0), TypeError, "exp: expected a value"),
        (lambda k, x: k.load([-1], F32), ValueError, "needs dyn_shape=True"),
        (lambda k, x: k.load([1] * 33, F32), ValueError, "the limit is 32"),
        (lambda k, x: k.load([2.5], F32), TypeError, "a list of integers"),
        (lambda k, x: k.load([2], torch.float64), TypeError, "is not one of bool, float16"),
        (lambda k, x: k.view_load([2], [1, 1], F32), ValueError, "2 strides for 1 dimensions"),
        (lambda k, x: k.sum(x, [2]), ValueError, "out of range"),
        (lambda k, x: k.sum(x, [1, -1]), ValueError, "names a dimension twice"),
        (lambda k, x: k.max(k.load([0], F32), [0]), ValueError, "hold no elements"),
        (lambda k, x: k.reshape(x, [4, -1]), ValueError, "cannot be reshaped"),
        (lambda k, x: k.reshape(x, [k.scalar()]), ValueError, "needs dyn_shape=True"),
        (lambda k, x: k.broadcast(x, [2, 4]), ValueError, "does not broadcast"),
        (lambda k, x: k.permute(x, [0]), ValueError, "all of 2 dimensions"),
        (lambda k, x: k.slice(x, [0, 2], [2, 2]), ValueError, "lies outside dimension 1"),
        (lambda k, x: k.concat([x, k.load([3, 2], F32)], 0), ValueError, "differ in dimension 1"),
        (lambda k, x: k.matmul(x, x, False, False), ValueError, "inner sizes 3 and 2"),
        (lambda k, x: k.add(k.cast(x, fusion.float16), 1e6), ValueError, "too large for float16"),
        (lambda k, x: k.add(k.cast(x, fusion.int32), 2**40), ValueError, "int32 cannot hold"),
        (lambda k, x: k.neg(k.less(x, 0)), TypeError, "not defined for bool"),
        (lambda k, x: k.select(x == 0, 1, x), TypeError, "use k.equal"),
        (lambda k, x: k.mul(x, x != k.neg(x)), TypeError, "or k.not_equal"),
        (lambda k, x: k.mul(x, k.scalar() == 1), TypeError, "use k.equal"),
        (lambda k, x: k.neg(x) if k.less(x, 0) else x, TypeError, "branch with k.select"),
        (lambda k, x: k.neg(x) if k.scalar() else x, TypeError, "branch with k.select"),
        (lambda k, x: k.slice(x, 0, 2), TypeError, "slice: expected a list of sizes"),
        (lambda k, x: k.concat(x, 0), ValueError, "concat: expected a list"),
        (lambda k, x: k.gelu(x), AttributeError, "no method 'gelu'"),
        (lambda k, x: None, ValueError, "has no output"),
    ],
)
def test_mistakes_are_named_when_the_kernel_is_built(mistake, error, message):
    with pytest.raises(error, match=re.escape(message)):
        fusion.kernel()(lambda k: mistake(k, k.load([2, 3], F32)))


def test_mistakes_in_the_decorator():
    with pytest.raises(ValueError, match="ktype must be one of vector"):
        fusion.kernel("cube")
    with pytest.raises(TypeError, match="with parentheses"):
        fusion.kernel(lambda k: None)
    with pytest.raises(ValueError, match="executor must be one of auto"):
        fusion.kernel(executor="gpu")(lambda k: k.store(k.load([], F32)))
    with pytest.raises(ValueError, match="needs ktype 'mix' or 'split'"):
        fusion.kernel("vector")(lambda k: k.matmul(*[k.load([2, 2], F32)] * 2))


def test_a_builder_and_its_values_do_not_outlive_their_kernel():
    leaked = []
    fusion.kernel()(lambda k: leaked.extend([k, k.store(k.load([], F32))]))
    builder, value = leaked
    with pytest.raises(RuntimeError, match="already built"):
        builder.exp(value)
    with pytest.raises(ValueError, match="belongs to another kernel"):
        fusion.kernel()(lambda k: k.store(value))


@pytest.mark.parametrize("name", LEFT_OUT)
def test_methods_left_out_are_refused_by_name(name):
    with pytest.raises(NotImplementedError, match=f"DVM's {name} is not supported"):
        fusion.kernel()(lambda k: getattr(k, name)())


def test_the_manual_names_every_method():
    manual = (Path(__file__).parents[2] / "docs" / "fusion.md").read_text()
    methods = [name for name in dir(fusion.Builder) if not name.startswith("_")]
    assert [name for name in [*methods, *LEFT_OUT] if not re.search(f"`{name}[`(]", manual)] == []
