"""The arguments that torch would drop on a call's way to a mode or a tensor subclass."""

import ast
import inspect
from functools import partial

import pytest
import torch
from torch.nn.functional import l1_loss

from npu_strategy import DataParallel
from npu_strategy._patches.lost_arguments import LOST
from tests.parallel.support import FIRST, Lambda, on_cpu
from tests.support.versions import torchscript

X = torch.randn(10, 4, generator=torch.Generator().manual_seed(0))
WEIGHT = (torch.arange(30.0) % 4).view(10, 3)


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_l1_loss_keeps_its_weight_under_npu_dp(reduction, shard):
    def forward(self, x, weight):
        return l1_loss(self.layer(x), x[:, :3], reduction=reduction, weight=weight)

    reference, model = Lambda(forward), DataParallel(Lambda(forward), shard=shard)
    expected, found = reference(X, WEIGHT), model(X, WEIGHT)
    expected.sum().backward()
    found.sum().backward()
    assert found.device == FIRST
    torch.testing.assert_close(on_cpu(found), expected)
    torch.testing.assert_close(on_cpu(model.module.layer.weight.grad), reference.layer.weight.grad)


def test_l1_loss_keeps_its_weight_under_a_default_device():
    with torch.device("npu"):
        loss = l1_loss(torch.ones(2), torch.zeros(2), reduction="none", weight=torch.arange(2.0))
    assert loss.device.type == "npu"
    assert loss.tolist() == [0, 1]


def test_l1_loss_keeps_its_weight_when_a_script_has_wrapped_it(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "l1_loss", partial(l1_loss, reduction="none"))
    with torch.device("npu"):
        loss = torch.nn.functional.l1_loss(torch.ones(2), torch.zeros(2), weight=torch.arange(2.0))
    assert loss.device.type == "npu"
    assert loss.tolist() == [0, 1]


@pytest.mark.filterwarnings("ignore:torch.chain_matmul is deprecated")
def test_chain_matmul_writes_to_out_under_a_default_device():
    with torch.device("npu"):
        out = torch.zeros(2, 2)
        torch.chain_matmul(torch.ones(2, 3), torch.ones(3, 2), out=out)
    assert out.device.type == "npu"
    assert out.tolist() == [[3, 3], [3, 3]]


def test_the_patched_functions_can_still_be_scripted_traced_and_compiled():
    def loss(x):
        return l1_loss(torch.nn.functional.relu(x), x * 2)

    x = X.to(FIRST)
    compiled = torch.compile(loss, backend="eager", fullgraph=True)
    for found in (torchscript().script(loss)(x), torch.fx.symbolic_trace(loss)(x), compiled(x)):
        assert found.device == FIRST
        torch.testing.assert_close(found, loss(x))


def test_compiled_code_keeps_the_weight_under_a_default_device():
    def loss(x):
        return l1_loss(x, x * 2, reduction="none", weight=x)

    with torch.device("npu"):
        found = torch.compile(loss, backend="eager", fullgraph=True)(torch.arange(3.0))
    assert found.device.type == "npu"
    assert found.tolist() == [0, 1, 4]


def left_out(function):
    """Yield the named parameters that a function's source does not hand over."""
    parameters = {each.arg for each in (*function.args.args, *function.args.kwonlyargs)}
    for call in ast.walk(function):
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "handle_torch_function":
            handed = (
                node for value in (*call.args[2:], *call.keywords) for node in ast.walk(value)
            )
            yield from parameters - {node.id for node in handed if isinstance(node, ast.Name)}


@pytest.mark.no_device
def test_torch_drops_no_other_argument():
    found = {
        ((module.__name__, function.name), parameter)
        for module in (torch.nn.functional, torch.functional)
        for function in ast.parse(inspect.getsource(module)).body
        if isinstance(function, ast.FunctionDef)
        for parameter in left_out(function)
    }
    assert found <= LOST.items()
    assert list(left_out(ast.parse("def f(a, b): handle_torch_function(f, (b,), a)").body[0])) == [
        "b"
    ]
