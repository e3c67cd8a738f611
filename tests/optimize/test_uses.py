"""An optimized model beside the stock one, in the ways that people use models."""

import copy
import functools
import io
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import npu_strategy
from npu_strategy import _triggers
from npu_strategy._optimize import subclasses, swaps
from tests.optimize.support import (
    FUSED,
    fused_calls,
    gradients,
    loss_of,
    qwen3,
    reasons,
    swapped,
    tokens,
    worst_error,
)
from tests.support.versions import torchscript

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")


def same(model):
    return model


def compare(*, before=same, after=same, loss=loss_of, tolerance=1e-4, operators=FUSED):
    expected = gradients(after(before(qwen3().to("npu"))), loss)
    model = after(npu_strategy.optimize(before(qwen3().to("npu"))))
    with fused_calls() as calls:
        found = gradients(model, loss)
    assert worst_error(found, expected) < tolerance
    assert set(calls) == operators


def checkpointed(**options):
    def enable(model):
        model.gradient_checkpointing_enable(options)
        return model

    return enable


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    options = {"target_modules": "all-linear", "init_lora_weights": False, "lora_dropout": 0.1}
    return get_peft_model(model, LoraConfig(**options))


@pytest.mark.smoke
def test_a_model_and_its_table(capsys):
    model, other = qwen3(), qwen3().to("npu")
    keys = list(model.state_dict())
    assert npu_strategy.optimize(model) is model
    assert list(model.state_dict()) == keys
    assert repr(model) == repr(other)
    with fused_calls() as calls:
        expected = gradients(other, loss_of)
        assert not calls
        assert worst_error(gradients(model.to("npu"), loss_of), expected) < 1e-4
    assert calls == {"npu_rms_norm": 9, "npu_rotary_mul": 4, "npu_swiglu": 2}
    table = [line.split() for line in capsys.readouterr().err.splitlines()]
    assert ["RMS", "norm", "Qwen3RMSNorm", "9", "npu_rms_norm"] in table
    assert ["rotary", "embedding", "Qwen3Attention", "2", "npu_rotary_mul"] in table
    assert ["gated", "activation", "Qwen3MLP", "2", "npu_swiglu"] in table

    classes = list(map(type, model.modules()))
    loss_of(npu_strategy.optimize(model))
    assert list(map(type, model.modules())) == classes
    assert not capsys.readouterr().err


def test_the_table_does_not_wait_for_ever_for_an_unused_module(capsys):
    model = npu_strategy.optimize(nn.ModuleList([nn.RMSNorm(4), nn.RMSNorm(4)]).to("npu"))
    for _ in range(4):
        model[0](torch.ones(2, 4, device="npu"))
    assert capsys.readouterr().err.count("npu_rms_norm") == 1


def test_bad_arguments():
    with pytest.raises(TypeError, match="not str"):
        npu_strategy.optimize("model")
    with pytest.raises(ValueError, match="number of tokens"):
        npu_strategy.optimize(nn.Identity(), loss_rows=True)


@pytest.mark.full
@pytest.mark.parametrize("when", ["before", "after"])
def test_lora(when):
    compare(**{when: with_lora})


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": SELECTIVE},
    ],
)
def test_checkpointing_with_the_trials_inside_it(options):
    subclasses._subclass.cache_clear()
    swaps._as_unit.cache_clear()
    swaps._rotating_methods.cache_clear()
    swaps._with_own_globals.cache_clear()
    compare(after=checkpointed(**options))


def test_autocast_and_padding():
    mask = torch.arange(10, device="npu") < torch.tensor([[10], [7], [3], [1]], device="npu")

    def loss(model):
        with torch.autocast("npu", torch.bfloat16):
            return model(tokens(), mask, labels=tokens().masked_fill(~mask, -100)).loss

    compare(loss=loss, tolerance=5e-2)


def test_hooks_that_are_added_after_a_step():
    def hook(model):
        loss_of(model)
        first, second = model.model.layers
        for module in (first.input_layernorm, first.mlp.act_fn, second.mlp.up_proj):
            module.register_forward_hook(lambda _, __, y: 1.5 * y)
        hooked.append(model)
        return model

    hooked = []
    compare(after=hook)
    assert "has a hook" in reasons(hooked[1])


def test_accelerates_hooks():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    def dispatch(model):
        for module in (model.model.norm, model.model.layers[0].self_attn):
            add_hook_to_module(module, AlignDevicesHook("npu"))
        return model

    with fused_calls() as calls:
        loss_of(npu_strategy.optimize(dispatch(qwen3().to("npu"))))
    assert (calls["npu_rms_norm"], calls["npu_rotary_mul"]) == (9, 4)


def test_a_forward_that_was_replaced_is_kept():
    norm = nn.RMSNorm(4).to("npu")
    norm.forward = torch.neg
    x = torch.ones(2, 4, device="npu")
    assert torch.equal(npu_strategy.optimize(norm)(x), -x)
    assert "was replaced" in reasons(norm)


def test_copies_and_whole_saved_models():
    def travel(model):
        loss_of(model)
        torch.save(model, file := io.BytesIO())
        file.seek(0)
        return copy.deepcopy(torch.load(file, weights_only=False))

    compare(after=travel)


def test_the_names_that_stored_models_hold():
    stored = pickle.dumps(npu_strategy.optimize(qwen3()), protocol=0).decode("latin-1")
    assert "npu_strategy._optimize.subclasses\nrevive" in stored
    for name in ("as_norm", "as_gated", "with_rotary"):
        assert f"npu_strategy._optimize.swaps\n{name}" in stored
    assert swaps.as_rotary


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_compiles_the_models_own_code():
    model = nn.Sequential(nn.RMSNorm(4), nn.Linear(4, 8)).to("npu")
    expected = model(x := torch.randn(3, 4, device="npu"))
    scripted = torchscript().script(npu_strategy.optimize(model, loss_rows=2))
    torch.testing.assert_close(scripted(x), expected)


def test_save_pretrained_and_generate(tmp_path):
    model = npu_strategy.optimize(qwen3().to("npu").eval())
    model.save_pretrained(tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to("npu")
    options = {"max_new_tokens": 3, "do_sample": False}
    with torch.inference_mode():
        found, expected = (each.generate(tokens(2, 5), **options) for each in (model, stock))
    assert torch.equal(found, expected)
    assert swapped(model) == FUSED
    assert not reasons(model)


@pytest.mark.parametrize("prepare", [same, checkpointed(use_reentrant=False)])
def test_npu_dp_gathers_nothing_more(prepare, monkeypatch):
    gathered = []
    monkeypatch.setattr(_triggers, "on_gather", [lambda name, _: gathered.append(name)])
    expected = gradients(npu_strategy.DataParallel(prepare(qwen3().to("npu")), [0, 1]), loss_of)
    by_stock = gathered.copy()
    gathered.clear()
    model = npu_strategy.optimize(prepare(qwen3().to("npu")))
    found = gradients(npu_strategy.DataParallel(model, [0, 1]), loss_of)
    assert worst_error(found, expected) < 1e-4
    assert gathered == by_stock
    assert swapped(model) == FUSED
    assert not reasons(model)


@pytest.mark.full
@pytest.mark.one_lane
def test_under_torch_compile_the_models_own_code_is_compiled():
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    model = npu_strategy.optimize(qwen3(num_hidden_layers=1).to("npu"))
    layer, x = model.model.layers[0], torch.randn(2, 3, 32, device="npu")
    tables = model.model.rotary_emb(x, torch.arange(3, device="npu")[None])
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    torch.testing.assert_close(*(f(x, position_embeddings=tables) for f in (compiled, layer)))
    [code] = graphs
    assert "rsqrt" in code


def penalty(model, x):
    (slope,) = torch.autograd.grad(model(x).pow(3).sum(), x, create_graph=True)
    return slope.square().sum()


@pytest.mark.smoke
@pytest.mark.parametrize("devices", [None, [0, 1]])
def test_a_second_derivative_is_an_error_that_names_the_way_out(devices):
    model = npu_strategy.optimize(nn.Sequential(nn.Linear(4, 4), nn.RMSNorm(4)).to("npu"))
    model = npu_strategy.DataParallel(model, devices) if devices else model
    with pytest.raises(NotImplementedError, match=r"npu_rms_norm.*optimize.*torch\.func\.grad"):
        penalty(model, torch.randn(6, 4, device="npu", requires_grad=True))


def test_the_ways_out_give_the_right_second_derivative():
    def by_func(norm):
        return torch.func.grad(lambda x: norm(x).pow(3).sum())(x).square().sum()

    def only_after_it(norm):
        return penalty(torch.sin, norm(x))

    x = torch.randn(6, 4, device="npu", requires_grad=True)
    for loss in (by_func, only_after_it):
        models = nn.RMSNorm(4).to("npu"), npu_strategy.optimize(nn.RMSNorm(4).to("npu"))
        torch.testing.assert_close(*(gradients(model, loss) for model in models))
