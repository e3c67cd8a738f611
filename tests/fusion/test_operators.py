"""Each operator against torch itself, on both executors."""

import pytest
import torch

from npu_strategy import fusion
from tests.fusion.graphs import SPECIAL, assert_same, kernel_of, run

pytestmark = pytest.mark.no_device
both_executors = pytest.mark.parametrize("executor", ["vm", "torch"])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def every_kind_of_float():
    any_bits = torch.randint(-(2**31), 2**31, (100_000,)).int().view(torch.float32)
    edges = torch.tensor([*SPECIAL, 1.0, -1.0, 88.72, 88.73, -103.9, -104.0, 1e-45, 0.5, 2.5])
    return torch.cat(
        [any_bits, edges, torch.linspace(-5, 5, 50_001), torch.linspace(-110, 90, 9999)]
    )


def every_bit_pattern(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


@pytest.mark.parametrize(
    "name", ["sqrt", "rsqrt", "reciprocal", "exp", "log", "tanh", "sigmoid", "erf"]
)
def test_functions_are_within_three_units_in_the_last_place(name):
    x = every_kind_of_float()
    result = run(lambda k, x: getattr(k, name)(x), x)
    # Sigmoid flushes what would be subnormal, as torch's does.
    smallest = 2.0**-126 if name == "sigmoid" else 2.0**-149
    assert_same(result, getattr(torch, name)(x.double()).float(), rtol=3 * 2**-23, atol=smallest)


@pytest.mark.parametrize("name", ["abs", "neg", "round", "floor", "ceil", "trunc", "isfinite"])
def test_exact_functions(name):
    x = every_kind_of_float()
    assert_same(run(lambda k, x: getattr(k, name)(x), x), getattr(torch, name)(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_conversions_are_exact(dtype):
    narrow = every_bit_pattern(dtype)
    assert_same(run(lambda k, x: k.cast(x, fusion.float32), narrow), narrow.float())
    ties = (narrow[:-1].double() + narrow[1:].double()).div(2).float()
    wide = torch.cat([every_kind_of_float(), ties, torch.tensor([65519.99, 65520.0])])
    assert_same(run(lambda k, x: k.cast(x, dtype), wide), wide.to(dtype))


@both_executors
@pytest.mark.parametrize(
    "name",
    [
        *("add", "sub", "mul", "div", "pow", "maximum", "minimum", "logical_and", "logical_or"),
        *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    ],
)
def test_binary_operators_on_all_pairs(name, executor):
    x = torch.tensor([*SPECIAL, 1.0, -1.0, 2.0, -3.0, 0.5, -2.5] * 7)
    expected = getattr(torch, "eq" if name == "equal" else name)(x[:, None], x)
    result = run(lambda k, a, b: getattr(k, name)(a, b), x[:, None], x, executor=executor)
    assert_same(result, expected, rtol=2e-7, atol=0)


# Each is exact in float32, since a kernel rounds its exponent to that and torch need not.
@pytest.mark.parametrize("exponent", [2, 3, 0.5, -0.5, -1, 0, 1.75])
def test_constant_powers(exponent):
    x = torch.randn(100)
    assert_same(run(lambda k, x: k.pow(x, exponent), x), x**exponent, rtol=3e-7, atol=0)


def test_integers_keep_all_their_bits_and_wrap():
    big = torch.tensor([2**62 + 1, -(2**63), 2**53 + 1])
    assert_same(run(lambda k, x: k.add(k.mul(x, 3), 2**60 + 1), big), big * 3 + (2**60 + 1))
    small = torch.tensor([2**31 - 1, -(2**31), 5], dtype=torch.int32)
    assert_same(run(lambda k, x: k.less(k.add(x, 1), 0), small), small + 1 < 0)


@both_executors
@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((300, 1030), [1]),
        ((300, 1030), [0]),
        ((3, 70_001), [-1]),
        ((70_001, 3), [0]),
        ((5, 40, 6, 70), [0, 2]),
        ((5, 40, 6, 70), [1, 3]),
        ((400, 700), []),
    ],
)
def test_reductions(name, shape, dims, executor):
    x = torch.randn(shape) + 1
    expected = getattr(torch, {"max": "amax", "min": "amin"}.get(name, name))(x.double(), dims)
    result = run(lambda k, x: getattr(k, name)(x, dims), x, executor=executor)
    assert_same(result, expected.float(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "dims"), [((2**22,), [0]), ((2**21, 2), [0]), ((64, 2**16), [0])]
)
def test_long_sums_are_accurate_and_do_not_depend_on_the_threads(shape, dims):
    x = torch.rand(shape)
    total = kernel_of(lambda k, x: k.sum(x, dims), x)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(total(x))
    finally:
        torch.set_num_threads(threads)
    assert_same(*results)
    assert_same(results[0], x.double().sum(dims).float(), rtol=2e-7, atol=0)


@both_executors
@pytest.mark.parametrize(("trans_a", "trans_b"), [(False, False), (True, False), (False, True)])
def test_matmul_with_a_bias_and_work_on_both_sides(trans_a, trans_b, executor):
    a, b, bias = torch.randn(2, 6, 5), torch.randn(5, 7), torch.randn(7)

    def layer(k, a, b, bias):
        return k.tanh(k.matmul(k.mul(a, 2), b, trans_a, trans_b, bias=bias))

    result = run(layer, a.mT if trans_a else a, b.mT if trans_b else b, bias, executor=executor)
    torch.testing.assert_close(result, torch.tanh(a * 2 @ b + bias))


@both_executors
def test_autocast_does_not_change_a_kernels_dtypes(executor):
    a = torch.randn(4, 4)
    with torch.autocast("cpu"):
        result = run(lambda k, a: k.exp(k.matmul(a, a, False, False)), a, executor=executor)
    torch.testing.assert_close(result, torch.exp(a @ a))


@both_executors
def test_shape_operators(executor):
    x = torch.randn(4, 10)

    def rearrange(k, x):
        return (
            k.reshape(x, [-1, 5]),
            k.permute(x, [1, 0]),
            k.slice(x, [1, -4], [2, -1]),
            k.slice_dim(x, 1, 2, -3),
            k.concat(k.split(x, 1, 4, 3)[::-1], -1),
            k.broadcast(x, [2, -1, -1]),
        )

    results = run(rearrange, x, executor=executor)
    backwards = torch.cat(x.split(4, 1)[::-1], -1)
    assert_same(
        results, (x.view(-1, 5), x.T, x[1:3, -4:], x[:, 2:-3], backwards, x.expand(2, 4, 10))
    )
    assert all(y.untyped_storage().data_ptr() != x.data_ptr() for y in results)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("columns", [2048, 2051])
def test_outputs_large_enough_to_bypass_the_cache(columns, offset):
    x, weight = torch.randn(1024, columns), torch.randn(columns)
    out = torch.zeros(x.numel() + offset)[offset:].view_as(x)
    kernel_of(lambda k, x, w: k.mul(x, w), x, weight).run(x, weight, out)
    assert torch.equal(out, x * weight)


def test_a_graph_with_more_live_values_than_a_chain_has_room_for():
    def wide(k, x):
        terms = [k.mul(x, i) for i in range(150)]
        total = x
        for term in terms:
            total = k.sub(term, total)
        return total

    x = torch.randn(3, 300)
    assert_same(run(wide, x), run(wide, x, executor="torch"))
