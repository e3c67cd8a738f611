"""The translation to DVM. Its machine code cannot run here, so a stand-in runs the result."""

import sys
from types import SimpleNamespace

import pytest
import torch

from npu_strategy import NPUUnavailableError, fusion
from npu_strategy.fusion import dvm
from npu_strategy.fusion.builder import LEFT_OUT
from tests.fusion.graphs import SHAPES, SPECIAL, RandomKernel, assert_same, kernel_of
from tests.support.lanes import needs_torch_npu

NOT_IN_DVM = {"neg", "tanh", "sigmoid", "erf", "rsqrt", "mean"}


class DvmBuilder:
    """Our builder, less what DVM lacks: six operators, keywords, and scalars in static kernels."""

    def __init__(self, builder, dynamic):
        self._builder, self._missing = builder, NOT_IN_DVM | (set() if dynamic else {"scalar"})

    def __getattr__(self, name):
        assert name not in self._missing
        return lambda *arguments: getattr(self._builder, name)(*arguments)


def stand_in_kernel(ktype, dyn_shape):
    decorate = fusion.kernel(ktype, dyn_shape, executor="torch")
    return lambda builder: decorate(lambda k: builder(DvmBuilder(k, dyn_shape)))


@pytest.fixture
def through_dvm(monkeypatch):
    stand_in = SimpleNamespace(**{**vars(fusion), "kernel": stand_in_kernel})
    monkeypatch.setitem(sys.modules, "torch_npu._inductor.dvm", stand_in)
    monkeypatch.setattr(torch.cpu, "device", torch.device, raising=False)

    def call(kernel, *inputs):
        return tuple(dvm.DvmExecutor(kernel._graph)(kernel._signature.bind(inputs, None)))

    return call


@pytest.mark.no_device
def test_random_graphs_keep_their_meaning(through_dvm):
    shapes = [shape for shape in SHAPES if len(shape) < 5 and torch.Size(shape).numel() < 3000]
    for seed in range(200):
        case = RandomKernel(seed, shapes)
        kernel = case.kernel(executor="torch")
        assert_same(through_dvm(kernel, *case.inputs()), kernel(*case.inputs()), f"seed {seed}")


@pytest.mark.no_device
@pytest.mark.parametrize("name", ["rsqrt", "sigmoid", "tanh", "erf"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float16, 1e-3)])
def test_composed_operators(through_dvm, name, dtype, tolerance):
    x = torch.cat([torch.linspace(-9, 9, 999), torch.tensor(SPECIAL)]).to(dtype)
    result = through_dvm(kernel_of(lambda k, x: getattr(k, name)(x), x), x)
    assert_same(result, getattr(torch, name)(x), rtol=tolerance, atol=tolerance)


@pytest.mark.no_device
def test_what_dvm_would_get_wrong_is_refused_when_the_kernel_is_built():
    with pytest.raises(ValueError, match="at most 8 dimensions"):
        kernel_of(lambda k, x: k.broadcast(x, [2] * 9), torch.ones(2), executor="dvm")
    with pytest.raises(TypeError, match="float16 or bfloat16"):
        kernel_of(lambda k, x: k.matmul(x, x), torch.ones(2, 2), executor="dvm")


@pytest.mark.no_device
def test_a_torch_npu_without_dvm_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu._inductor.dvm", None)
    with pytest.raises(NPUUnavailableError, match="needs a torch-npu that has DVM"):
        dvm.import_dvm()


@needs_torch_npu
def test_our_vocabulary_accounts_for_every_method_of_the_real_builder():
    import torch_npu

    def methods(cls):
        return {name for name in dir(cls) if name[0].islower()}

    theirs = methods(torch_npu._C.dvm.DynKernel) - {"setup", "run"}
    assert theirs == (methods(fusion.Builder) - NOT_IN_DVM) | set(LEFT_OUT)
