"""`loss_rows` gives the stock model's values, whatever is done with the logits."""

import copy
import io
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import npu_strategy

BATCH, LENGTH, WIDTH, CLASSES = 3, 8, 12, 70
WHOLE = "needs the logits whole"


def inputs():
    generator = torch.Generator().manual_seed(1)
    ids, labels = torch.randint(CLASSES, (2, BATCH, LENGTH), generator=generator)
    labels[0, :3] = -100
    return ids.npu(), labels.npu()


def build(tied=False, bias=True, dtype=torch.float32, classes=CLASSES):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(classes, WIDTH),
        nn.Linear(WIDTH, WIDTH),
        nn.Linear(WIDTH, classes, bias=bias),
    )
    if tied:
        model[2].weight = model[0].weight
    return model.to("npu", dtype)


def flat_loss(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


def compare(step, make=build, rows=6, **tolerances):
    """Run `step(model, ids, labels)` and its backward pass, without and with `loss_rows`."""
    found = []
    for model in (make(), npu_strategy.optimize(make(), loss_rows=rows)):
        torch.manual_seed(2)
        result = step(model, *inputs())
        assert result.device.type == "npu"
        if result.requires_grad:
            result.backward(torch.linspace(1, 2, result.numel()).view(result.shape).to(result))
        found.append([result, *(weight.grad for weight in model.parameters())])
    torch.testing.assert_close(found[1], found[0], equal_nan=True, **tolerances)


def assert_in_parts(capsys):
    said = capsys.readouterr().err
    assert "parts as large as" in said
    assert WHOLE not in said


def test_every_argument_of_cross_entropy(capsys):
    weights = (None, torch.linspace(0, 2, CLASSES).npu())
    for weight, reduction, smoothing, ignored in itertools.product(
        weights, ("mean", "sum", "none"), (0.0, 0.3), (-100, 5)
    ):
        options = {"weight": weight, "reduction": reduction, "label_smoothing": smoothing}

        def step(model, ids, labels, ignored=ignored, options=options):
            labels = labels.masked_fill(labels < 0, ignored)
            return F.cross_entropy(model(ids).mT, labels, ignore_index=ignored, **options)

        compare(step, rtol=1e-5, atol=2e-5)
        assert_in_parts(capsys)


def test_an_absent_class_may_have_an_infinite_weight(capsys):
    weight = torch.arange(CLASSES, device="npu").reciprocal()

    def step(model, ids, labels):
        loss = flat_loss(model(ids), labels.masked_fill(labels == 0, -100), weight=weight)
        assert (labels < 0).any()
        assert loss.isfinite()
        return loss

    compare(step)
    assert_in_parts(capsys)


SHAPING = {
    "soft cap": lambda x: torch.tanh(x / 0.7) * 0.7,
    "scale and cast": lambda x: (2.5 * x).to("npu").half().float(),
    "a tensor for a temperature": lambda x: x / torch.tensor(0.5),
    "a bias for each class": lambda x: x + torch.arange(CLASSES, device="npu") / 50,
    "a scale for each token": lambda x: x * torch.arange(LENGTH, device="npu")[:, None],
    "two uses": lambda x: x * x.sigmoid(),
    "shift": lambda x: torch.permute(x[:, :-1, :].contiguous()[None], (0, 2, 1, 3)),
    "every other token": lambda x: x[..., ::2, :].unsqueeze(0).squeeze(0),
}


@pytest.mark.parametrize("name", SHAPING)
def test_logits_stay_in_parts_through(name, capsys):
    def step(model, ids, labels):
        logits = SHAPING[name](model(ids))
        return flat_loss(logits, labels.flatten()[: logits.shape[:-1].numel()])

    compare(step, rtol=1e-3, atol=1e-4)
    assert_in_parts(capsys)


def with_a_learnt_bias_and_temperature(logits, labels):
    bias, temperature = (torch.ones(s, device="npu", requires_grad=True) for s in ([CLASSES], []))
    flat_loss((logits + bias) / temperature, labels).backward()
    return torch.cat([bias.grad, temperature.grad[None]])


BESIDE_THE_LOSS = {
    "z-loss": lambda x, y: flat_loss(x, y) + x.logsumexp(-1).square().mean(),
    "two losses": lambda x, y: flat_loss(x, y) + flat_loss(x / 2, y.flip(0)),
    "argmax with ties": lambda x, y: flat_loss(x, y) + x.round().argmax(-1) + x.mT.argmax(1),
    "sums": lambda x, y: flat_loss(x, y) + x.detach().sum(-1) + x.detach().sum((0, 2), True)[0].T,
    "a learnt bias and temperature": with_a_learnt_bias_and_temperature,
}


@pytest.mark.parametrize("name", BESIDE_THE_LOSS)
def test_logits_stay_in_parts_for(name, capsys):
    compare(lambda model, ids, y: BESIDE_THE_LOSS[name](model(ids), y), rtol=1e-5, atol=1e-4)
    assert_in_parts(capsys)


def written_through_a_view(logits, labels):
    flat, earlier = logits.view(-1, CLASSES), logits * 2
    logits[..., :3] = -9.0
    logits /= 2
    return flat_loss(flat, labels) + flat_loss(earlier, labels)


def written_after_the_loss(logits, labels):
    loss = flat_loss(logits, labels)
    logits.detach().zero_()
    return loss


def operand_written_later(logits, labels):
    scale = torch.full((), 3.0, device="npu")
    shifted = logits + scale * torch.arange(CLASSES, device="npu").cos().mul_(scale)
    scale.zero_()
    return flat_loss(shifted, labels)


def hooked(logits, labels):
    logits.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01).flip(0))
    return flat_loss(logits, labels)


def retained(logits, labels):
    logits.retain_grad()
    flat_loss(logits, labels).backward()
    return logits.grad + 0


def penalised(logits, labels):
    loss = flat_loss(logits, labels, label_smoothing=0.1)
    (gradient,) = torch.autograd.grad(loss, logits, create_graph=True)
    return loss + gradient.square().sum()


def saved_and_copied(logits, labels):
    torch.save(logits.detach(), file := io.BytesIO())
    file.seek(0)
    assert "npu" in repr(logits)
    listed = torch.tensor(logits.tolist(), device="npu")
    return torch.load(file) + copy.deepcopy(logits.detach()) + listed


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


class Tagged(torch.Tensor):
    pass


USES = {
    "reductions of other axes": lambda x, y: x.logsumexp(1) + x.argmax(1) + x.argmax(),
    "log_softmax": lambda x, y: F.nll_loss(x.log_softmax(-1).mT, y),
    "probabilities": lambda x, y: F.cross_entropy(x.mT, torch.rand_like(x).mT.softmax(1)),
    "another axis": lambda x, y: F.cross_entropy(x, y[:, :1].abs().expand(-1, CLASSES) % LENGTH),
    "some classes": lambda x, y: flat_loss(x[..., 1:41], y % 40),
    "some tokens": lambda x, y: flat_loss(x[y > 9], y[y > 9]),
    "classes regrouped": lambda x, y: F.cross_entropy(x.view(-1, 35), y.repeat(2, 1).view(-1) % 35),
    "all ignored": lambda x, y: flat_loss(x, torch.full_like(y, -100)),
    "barred classes": lambda x, y: flat_loss(
        x.masked_fill(torch.arange(CLASSES, device="npu") < 40, -torch.inf), y % 30 + 40
    ),
    "dropout": lambda x, y: flat_loss(F.dropout(x), y),
    "a custom function": lambda x, y: flat_loss(Halved.apply(x), y),
    "a subclass": lambda x, y: flat_loss(x.as_subclass(Tagged), y).as_subclass(torch.Tensor),
    "a new shape in place": lambda x, y: F.cross_entropy(x.transpose_(1, 2), y),
    "to the host": lambda x, y: flat_loss(x.cpu(), y.cpu()).npu(),
    **{
        use.__name__: use
        for use in (
            written_through_a_view,
            written_after_the_loss,
            operand_written_later,
            hooked,
            retained,
            penalised,
            saved_and_copied,
        )
    },
}


@pytest.mark.parametrize("name", USES)
def test_any_other_use_of_the_logits_is_right(name):
    compare(lambda model, ids, labels: USES[name](model(ids), labels))


def test_the_table_names_what_needs_the_logits_whole(capsys):
    model = npu_strategy.optimize(build(), loss_rows=6)
    model(inputs()[0]).topk(2)
    assert f"`topk` {WHOLE}" in capsys.readouterr().err


def test_logits_are_right_when_first_read_after_the_weights_have_changed():
    def step(model, ids, labels):
        logits = model(ids)
        flat_loss(logits, labels).backward()
        for weight in model.parameters():
            weight.data.sub_(weight.grad)
        return logits.detach() + 0

    compare(step)


def test_second_derivative_of_the_weights():
    def step(model, ids, labels):
        loss = flat_loss(model(ids), labels)
        gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return sum(gradient.square().sum() for gradient in gradients)

    compare(step)


@pytest.mark.parametrize("options", [{"tied": True}, {"bias": False}], ids=str)
def test_accumulation(options, capsys):
    def step(model, ids, labels):
        flat_loss(model(ids.flip(1)), labels).backward()
        return flat_loss(model(ids), labels)

    compare(step, lambda: build(**options))
    assert_in_parts(capsys)


@pytest.mark.parametrize("frozen", [slice(2), slice(2, 3)], ids=["body", "head"])
def test_frozen_weights(frozen, capsys):
    def make():
        model = build()
        model[frozen].requires_grad_(False)
        return model

    compare(lambda model, ids, labels: flat_loss(model(ids), labels), make)
    assert_in_parts(capsys)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(mode, capsys):
    def step(model, ids, labels):
        with mode():
            logits = model(ids)
            loss = flat_loss(logits.double().float()[:, 1:].contiguous(), labels[:, 1:])
        return loss + logits.view(-1)[:5]

    compare(step)
    assert_in_parts(capsys)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant, capsys):
    def step(model, ids, labels):
        def head_and_loss(x):
            return flat_loss(model[2](x).tanh(), labels)

        x = model[:2](ids)
        logits = checkpoint(model[2], x, use_reentrant=use_reentrant)
        return checkpoint(head_and_loss, x, use_reentrant=use_reentrant) + flat_loss(logits, labels)

    compare(step)
    assert_in_parts(capsys)


def test_bfloat16_weights(capsys):
    for cast in (lambda x: x, torch.Tensor.float):
        compare(
            lambda model, ids, labels, cast=cast: flat_loss(cast(model(ids)), labels),
            lambda: build(dtype=torch.bfloat16),
            rtol=2e-2,
            atol=2e-3,
        )
        assert_in_parts(capsys)


@pytest.mark.parametrize("scale", [2.0**10, 2.0**40])
def test_autocast_and_a_gradient_scaler(scale, capsys):
    def step(model, ids, labels):
        scaler, optimizer = torch.amp.GradScaler("npu", scale), torch.optim.SGD(model.parameters())
        with torch.autocast("npu", torch.float16):
            loss = flat_loss(model(ids), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (scaler.get_scale() == scale) == (scale < 2**20)
        if scale > 2**20:
            optimizer.zero_grad()
        return loss.detach()

    compare(step, rtol=5e-3, atol=2e-4)
    assert_in_parts(capsys)


@pytest.mark.parametrize("new", [lambda logits: logits.data / 3, lambda logits: logits.softmax(-1)])
def test_setting_the_logits_data(new):
    def step(model, ids, labels):
        logits = model(ids)
        logits.data = new(logits)
        return flat_loss(logits, labels)

    compare(step)


def test_logits_cannot_be_another_tensors_data():
    logits = npu_strategy.optimize(build(), loss_rows=6)(inputs()[0])
    with pytest.raises(RuntimeError, match="Use `copy_`"):
        torch.zeros(1, device="npu").data = logits.detach()


def test_a_parametrization_that_is_added_later_runs_once_for_each_call():
    def step(model, ids, labels):
        nn.utils.parametrizations.spectral_norm(model[2])
        nn.init.normal_(model[2].parametrizations.weight.original)
        return flat_loss(model(ids), labels)

    compare(step)


def test_wrong_calls_raise_as_they_did():
    model, (ids, labels) = npu_strategy.optimize(build(), loss_rows=6), inputs()
    for wrong in (labels + CLASSES + 100, labels - 1, labels[1:], labels.float()):
        with pytest.raises((RuntimeError, ValueError, IndexError)):
            flat_loss(model(ids), wrong).item()
    with pytest.raises(ValueError, match="not a valid value"):
        flat_loss(model(ids), labels, reduction="most")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model[2](torch.ones(9, WIDTH + 1, device="npu"))
    with pytest.raises(RuntimeError, match="data pointer"), torch._C.DisableTorchFunction():
        model(ids).data_ptr()
    with torch.no_grad(), pytest.raises(RuntimeError, match="leave out `loss_rows`"):
        model(ids).resize_(3)


def test_copies_of_the_model_keep_the_setting_and_the_keys(capsys):
    model, (ids, labels) = npu_strategy.optimize(build(), loss_rows=6), inputs()
    torch.save(copy.deepcopy(model), file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    torch.testing.assert_close(flat_loss(loaded(ids), labels), flat_loss(build()(ids), labels))
    assert loaded.state_dict().keys() == build().state_dict().keys()
    assert_in_parts(capsys)


def test_the_logits_never_exist_whole():
    classes, ids = 2048, torch.zeros(512, dtype=torch.int64, device="npu")
    model = npu_strategy.optimize(build(classes=classes), loss_rows=32)
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    F.cross_entropy(model(ids).tanh(), ids).backward()
    assert torch.npu.max_memory_allocated() - before < len(ids) * classes * 4 / 2


def test_a_declared_output_layer_is_taken_though_another_is_wider(capsys):
    class Declaring(nn.Sequential):
        def get_output_embeddings(self):
            return self[-1]

    def make():
        torch.manual_seed(0)
        return Declaring(*build(), nn.Linear(CLASSES, 40)).npu()

    compare(lambda model, ids, labels: flat_loss(model(ids), labels % 40), make)
    assert_in_parts(capsys)


def test_the_table_says_why_nothing_is_saved(capsys):
    npu_strategy.optimize(nn.Conv1d(2, 3, 1), loss_rows=6)
    assert "no nn.Linear" in capsys.readouterr().err
    npu_strategy.optimize(build(), loss_rows=99)(inputs()[0])
    assert "no more than 99 tokens" in capsys.readouterr().err


def test_npu_dp_is_right_and_says_that_it_keeps_the_logits(capsys):
    def step(model, ids, labels):
        return flat_loss(npu_strategy.DataParallel(model, [0, 1])(ids), labels)

    compare(step)
    assert "npu_dp shares the whole logits" in capsys.readouterr().err


@pytest.mark.release
def test_torch_compile(capsys):
    def whole_model(model, ids, labels):
        return flat_loss(torch.compile(model, backend="eager", fullgraph=True)(ids), labels)

    compare(whole_model)
    assert "torch.compile makes the logits" in capsys.readouterr().err
    compiled_loss = torch.compile(flat_loss, backend="aot_eager")
    compare(lambda model, ids, labels: compiled_loss(model(ids), labels))


@pytest.mark.full
@pytest.mark.one_lane
@pytest.mark.parametrize("lora", [False, True], ids=["plain", "LoRA on the head"])
def test_a_soft_capped_and_tied_model_of_transformers(lora, capsys):
    import transformers

    def make():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 80, "head_dim": 8, "num_hidden_layers": 1}
        config = transformers.Gemma2Config(vocab_size=CLASSES, final_logit_softcapping=0.1, **sizes)
        model = transformers.Gemma2ForCausalLM(config)
        if lora:
            from peft import LoraConfig, get_peft_model

            options = {"lora_dropout": 0.2, "init_lora_weights": False}
            model = get_peft_model(model, LoraConfig(target_modules=["lm_head"], **options))
        return model.npu()

    compare(lambda model, ids, labels: model(input_ids=ids, labels=labels).loss, make)
    assert_in_parts(capsys)


def test_npu_dp_and_deferred_logits_both_answer_for_data():
    """They share one kernel, whichever of them comes first."""
    model = npu_strategy.optimize(nn.Sequential(nn.Linear(4, 64)).to("npu"), loss_rows=2)
    x = torch.randn(8, 4, device="npu")
    logits = model(x).detach()
    split = npu_strategy.DataParallel(nn.Tanh())(x)
    target = torch.zeros(1, device="npu")
    target.data = split
    torch.testing.assert_close(target, x.tanh())
    with pytest.raises(RuntimeError, match="copy_"):
        target.data = logits
