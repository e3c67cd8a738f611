import copy
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from npu_strategy import fusion
from npu_strategy.fusion import tiled, vm
from tests.fusion.graphs import assert_same, kernel_of
from tests.support.versions import torchscript

pytestmark = pytest.mark.no_device
both_executors = pytest.mark.parametrize("executor", ["vm", "torch"])


def softmax(k, x, dim=-1):
    e = k.exp(k.sub(x, k.max(x, [dim], True)))
    return k.div(e, k.sum(e, [dim], True))


@fusion.kernel(dyn_shape=True)
def axpy(k):
    x, y = k.load([-1, 3], fusion.float32), k.view_load([-1, -1], [-1, 1], fusion.float32)
    k.store(k.add(k.mul(x, k.scalar(fusion.int32)), y))


X = torch.ones(2, 3)


@both_executors
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, X), TypeError, "axpy takes 3 inputs, but got 2"),
        ((X, 1, X), TypeError, "axpy: input 1 must be a tensor, not int"),
        ((X, X, X), TypeError, "input 2 must be an int or a float, not Tensor"),
        ((X, X, 0.5), ValueError, "input 2: int32 cannot hold 0.5"),
        ((X.half(), X, 1), TypeError, "input 0 is torch.float16, but the kernel declares"),
        ((X[0], X, 1), ValueError, "input 0 has shape [3], but the kernel declares [-1, 3]"),
        ((X.T, X, 1), ValueError, "input 0 has shape [3, 2]"),
        ((X, torch.ones(5, 3), 1), ValueError, "add: shapes [2, 3] and [5, 3] do not broadcast"),
        ((X, torch.ones(3, 2).T, 1), ValueError, "strides [1, 2], but view_load declares"),
        ((X, X.to("meta"), 1), ValueError, "the tensors are on cpu and meta"),
        ((X.to_sparse(), X, 1), TypeError, "pass a dense tensor"),
        ((X.clone().requires_grad_(), X, 1), ValueError, "fusion.differentiable"),
    ],
)
def test_bad_inputs_are_named_and_spoil_nothing(arguments, error, message, executor):
    kernel = axpy.using(executor)
    with pytest.raises(error, match=re.escape(message)):
        kernel(*arguments)
    assert_same(kernel(X, X, 2), X * 3)


@pytest.mark.parametrize(
    ("outputs", "error", "message"),
    [
        ([], TypeError, "takes 3 inputs and 1 outputs, but got 3"),
        ([torch.empty(3, 3)], ValueError, "output 0 has shape [3, 3], but the result has [2, 3]"),
        ([torch.empty(2, 3).int()], TypeError, "output 0 is torch.int32"),
        ([torch.empty(3).expand(2, 3)], ValueError, "output 0 overlaps itself"),
        ([X.to("meta")], ValueError, "move them to one device"),
    ],
)
def test_bad_outputs(outputs, error, message):
    with pytest.raises(error, match=re.escape(message)):
        axpy.run(X, X, 1, *outputs)


def test_a_tensor_whose_storage_was_released_is_refused():
    x = torch.ones(3, 3)[1:]
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no memory of its own"):
        axpy(x, X, 1)


def test_autograds_zero_tensors_are_zero():
    assert_same(axpy(torch._efficientzerotensor(X.shape), X, 3), X)


def test_lazily_negated_views_are_resolved():
    x = torch.complex(X, X).conj().imag
    assert_same(axpy(x, X, 3), X * -2)


@both_executors
@pytest.mark.parametrize("columns", [5, 3000])
def test_outputs_may_overlap_inputs(executor, columns):
    a, b = torch.randn(2, 9, columns)
    expected = (b.clone(), a.clone())
    kernel_of(lambda k, a, b: (b, a), a, b, executor=executor).run(a, b, a, b)
    assert_same((a, b), expected)

    expected = (a + b, a * b)
    kernel_of(lambda k, a, b: (k.add(a, b), k.mul(a, b)), a, b, executor=executor).run(a, b, a, b)
    assert_same((a, b), expected)

    expected = a[:-1] + a[0]
    kernel_of(lambda k, x, y: k.add(x, y), a, a[0], executor=executor).run(a[:-1], a[0], a[1:])
    assert_same(a[1:], expected)

    for dim in (0, 1):
        expected = b.softmax(dim)
        kernel_of(lambda k, x, dim=dim: softmax(k, x, dim), b, executor=executor).run(b, b)
        torch.testing.assert_close(b, expected)


def test_autograd_notices_that_run_wrote_a_saved_tensor():
    weight, x = torch.ones(2, 3, requires_grad=True), torch.ones(2, 3)
    loss = (weight * x).sum()
    axpy.run(x, x, 1, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("error:Dynamo")
def test_torch_compile_does_not_trace_into_a_kernel():
    compiled = torch.compile(lambda x: axpy(x + 1, x, 2) + 1, backend="eager")
    assert_same(compiled(X), X * 6)


class Wrapped(torch.nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, x):
        return self.kernel(x, x, 2)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda module: torchscript().trace(module, X, check_trace=False),
        lambda module: make_fx(module)(X),
        lambda module: torch.export.export(module, (X,), strict=False).module(),
    ],
    ids=["jit", "make_fx", "export"],
)
def test_a_trace_never_misses_a_kernel(trace):
    with pytest.raises(RuntimeError, match=re.escape("fn.using('torch')")):
        trace(Wrapped(axpy))
    assert_same(trace(Wrapped(axpy.using("torch")))(X * 5), X * 15)


@both_executors
def test_float16_is_scaled_by_numbers_that_it_cannot_hold(executor):
    def scaled(k, x):
        return k.mul(x, 1e-8), k.div(x, 65536), k.mul(k.scalar(), x)

    x = torch.tensor([6e4, 0.25]).half()
    assert_same(kernel_of(scaled, x, executor=executor)(x, 1e5), (x * 1e-8, x / 65536, x * 1e5))


@both_executors
def test_a_scalar_that_does_not_fit_leaves_the_outputs_alone(executor):
    def two_stages(k, x):
        largest = k.max(x)
        return largest, k.add(k.sub(x, largest), k.scalar())

    x = torch.ones(2).half()
    outputs = torch.zeros(()).half(), torch.zeros(2).half()
    with pytest.raises(ValueError, match="too large for float16"):
        kernel_of(two_stages, x, executor=executor).run(x, 1e9, *outputs)
    assert not any(output.any() for output in outputs)


def test_a_kernel_says_which_executor_it_uses():
    assert [axpy.executor(device) for device in ("cpu", "meta")] == ["vm", "torch"]
    assert axpy.using("torch").executor("cpu") == "torch"
    assert axpy(X.to("meta"), X.to("meta"), 1).is_meta
    with pytest.raises(ValueError, match="runs on the CPU and on simulated devices"):
        axpy.using("vm")(X.to("meta"), X.to("meta"), 1)


def test_stages_end_at_matmuls_and_at_reductions_that_leave_the_tile():
    x = torch.ones(4, 8)
    rows = kernel_of(softmax, x)
    assert rows.explain(x) == "fused [4, 8]: max sub exp sum div"
    assert rows.explain(torch.ones(2, 20_000)).splitlines() == [
        "fused [2, 20000]: max",
        "fused [2, 20000]: sub exp sum",
        "fused [2, 20000]: sub exp div",
    ]
    attention = kernel_of(lambda k, x: softmax(k, k.matmul(k.neg(x), x, False, True)), x)
    assert attention.explain(x).splitlines() == [
        "fused [4, 8]: neg",
        "torch [4, 4]: matmul",
        "fused [4, 4]: max sub exp sum div",
    ]


def test_a_new_shape_needs_no_new_bytecode(monkeypatch):
    kernel = kernel_of(softmax, X)
    kernel(X)
    monkeypatch.delattr(tiled, "assemble")
    for shape in [(7, 7), (300, 2), (2, 5000)]:
        x = torch.randn(shape)
        torch.testing.assert_close(kernel(x), x.softmax(-1))


def test_one_dynamic_kernel_through_every_pattern_of_broadcasting():
    def mixed(k, a, b):
        total = k.sum(a, [1], True)
        return total, k.sub(b, total), k.max(k.mul(a, b), [0]), k.neg(b)

    kernel = kernel_of(mixed, X, X)
    shapes = [(4, 4), (1, 4), (4, 1), (1, 1)]
    for a in (torch.randint(9, shape).float() for shape in shapes):
        for b in (torch.randint(9, shape).float() for shape in shapes):
            total = a.sum(1, keepdim=True)
            assert_same(kernel(a, b), (total, b - total, (a * b).amax(0), -b))


@pytest.mark.parametrize("threads", [8, 40])
def test_threads_share_a_dynamic_kernel_and_a_bounded_pool(threads):
    kernel = kernel_of(softmax, X)
    start = threading.Barrier(threads)

    def work(index):
        start.wait()
        for step in range(160 // threads):
            x = torch.randn(1 + step % 5, 17 + 2500 * (index % 8) + step)
            torch.testing.assert_close(kernel(x), x.softmax(-1))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
    assert 1 <= vm.machine().executors_made() <= 16


def test_python_runs_while_a_kernel_does():
    x = torch.ones(2**22)
    kernel = kernel_of(lambda k, x: k.pow(x, 1.7), x)

    def saw_it_half_done():
        out = torch.zeros_like(x)
        ends = out.numpy()[:: len(x) - 1]
        thread = threading.Thread(target=kernel.run, args=(x, out))
        thread.start()
        seen = set()
        while thread.is_alive():
            seen.add(tuple(ends.tolist()))  # one read, which holds the GIL
        return (1, 0) in seen

    assert any(saw_it_half_done() for _ in range(50))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_kernels_can_be_copied_and_sent_to_other_processes(clone):
    assert_same(clone(axpy)(X, X, 2), X * 3)


def test_nothing_is_compiled_until_the_vm_is_used(monkeypatch):
    monkeypatch.delattr(vm, "machine")
    kernel = kernel_of(softmax, X)
    assert kernel.executor("cpu") == "vm"
    torch.testing.assert_close(kernel.using("torch")(X), X / 3)
