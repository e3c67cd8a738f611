"""`npu_dp` beyond parity: precision, what it says and refuses, failures, the Tuner and Fabric."""

import copy
import gc
import signal
import threading
import time
import traceback
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torchmetrics.functional.classification import multiclass_f1_score

from tests.lightning.support import classifier, loader, make_trainer, ours


def with_step(pl, step):
    model = classifier(pl)
    type(model).training_step = lambda self, batch, batch_idx: step(self, *batch)
    return model


def fit(pl, model, **options):
    trainer = make_trainer(pl, **{"strategy": "npu_dp", "devices": 4, **options})
    trainer.fit(model, loader())
    return trainer


def on_cpu(pl, model, **options):
    make_trainer(pl, accelerator="cpu", **options).fit(model, loader())
    return model.state_dict()


@pytest.mark.smoke
@pytest.mark.parametrize("strategy", ["npu_dp", "npu_dp_forward"])
def test_each_replica_runs_on_its_own_device_and_the_weights_match(pl, strategy):
    seen = set()
    model = classifier(pl)
    model.net.register_forward_hook(
        lambda net, _, output: seen.add(
            (output.device.index, net[0].weight.device.index, torch.npu.current_device())
        )
    )
    trainer = fit(pl, model, strategy=strategy, max_epochs=2)
    assert seen == {(index,) * 3 for index in range(4)}
    expected = on_cpu(pl, classifier(pl), max_epochs=2)
    torch.testing.assert_close(model.state_dict(), expected, atol=1e-5, rtol=0)
    assert (trainer.world_size, trainer.num_devices) == (1, 4)
    assert "forward" not in vars(model)
    assert trainer.validate(model, loader(), verbose=False) == [
        pytest.approx(
            make_trainer(pl, accelerator="cpu").validate(model, loader(), verbose=False)[0]
        )
    ]


@pytest.mark.parametrize("strategy", ["npu_dp", "npu_dp_forward"])
@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [
        ("bf16-mixed", torch.bfloat16, 5e-3),
        ("16-mixed", torch.float16, 1e-3),
        ("bf16-true", torch.bfloat16, 2e-2),
    ],
)
def test_replicas_compute_in_the_precision(pl, strategy, precision, dtype, tolerance):
    seen = set()
    model = classifier(pl)
    model.net.register_forward_hook(lambda _, __, out: seen.add((out.device.index, out.dtype)))
    fit(pl, model, strategy=strategy, precision=precision, gradient_clip_val=1.0)
    assert seen == {(index, dtype) for index in range(4)}
    assert torch.get_default_dtype() == torch.float32
    expected = on_cpu(pl, classifier(pl), gradient_clip_val=1.0)
    torch.testing.assert_close(model.float().state_dict(), expected, atol=tolerance, rtol=0)


def test_an_unknown_loss_gets_one_line_and_runs_once(pl, caplog):
    shared = SimpleNamespace(samples=[])

    def step(self, x, y):
        shared.samples.append(len(x))
        return F.cross_entropy(self(x), y) + self(x).square().mean()

    fit(pl, with_step(pl, step))
    [line] = [r.getMessage() for r in caplog.records if r.name.startswith("npu_strategy")]
    for words in ("mean over samples", "loss_reduction", "npu_dp_forward", "verify=True"):
        assert words in line
    assert sum(shared.samples) == 22


def test_a_known_loss_gets_no_line(pl, caplog):
    fit(pl, classifier(pl))
    assert not [record for record in caplog.records if record.name.startswith("npu_strategy")]


def test_verify_passes_an_exact_step_and_leaves_no_trace(pl, caplog):
    def run(verify):
        def step(self, x, y):
            self.calls += 1
            self.accuracy(self(x), y)
            return F.cross_entropy(self(x), y)

        model = with_step(pl, step)
        model.net[1].p, model.calls = 0.5, 0
        model.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        fit(pl, model, strategy=ours(pl).NPUDataParallelStrategy(verify=verify))
        return model.state_dict(), model.calls, model.accuracy.update_count

    torch.testing.assert_close(run(True), run(False), atol=0, rtol=0)
    assert caplog.text.count("Verified") == 1


def test_verify_catches_a_loss_that_couples_samples(pl):
    model = with_step(pl, lambda self, x, y: (self(x) @ self(x).T).logsumexp(1).mean())
    with pytest.raises(RuntimeError, match=r"differs from one device's.*npu_dp_forward"):
        fit(pl, model, strategy=ours(pl).NPUDataParallelStrategy(verify=True))


def test_verify_says_when_it_cannot_compare(pl):
    model = with_step(pl, lambda self, x, y: self(torch.randn_like(x)).mean())
    with pytest.warns(UserWarning, match="draws random numbers"):
        fit(pl, model, strategy=ours(pl).NPUDataParallelStrategy(verify=True))


def test_steps_that_cannot_be_split_are_refused_and_forward_mode_takes_them(pl):
    manual = classifier(pl)
    manual.automatic_optimization = False
    with pytest.raises(ValueError, match=r"manual optimization.*npu_dp_forward"):
        fit(pl, manual)

    def training_step(self, dataloader_iter):
        (x, y), *_ = next(dataloader_iter)
        return F.cross_entropy(self(x.to(self.device)), y.to(self.device))

    iterating = classifier(pl)
    type(iterating).training_step = training_step
    with pytest.raises(ValueError, match=r"dataloader_iter.*npu_dp_forward"):
        fit(pl, iterating)
    fit(pl, iterating, strategy="npu_dp_forward")
    torch.testing.assert_close(iterating.state_dict(), on_cpu(pl, classifier(pl)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_nodes": 2}, "npu_ddp"),
        ({"sync_batchnorm": True}, "npu_ddp"),
        ({"accelerator": "cpu"}, "runs on NPUs"),
    ],
)
def test_trainer_arguments_that_do_not_fit(pl, options, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(pl, strategy="npu_dp", **options)


def test_a_step_cannot_step_a_scheduler(pl):
    def step(self, x, y):
        self.lr_schedulers().step()
        return self(x).mean()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    model = with_step(pl, step)
    type(model).configure_optimizers = configure_optimizers
    with pytest.raises(RuntimeError, match="cannot step a scheduler"):
        fit(pl, model)


@pytest.mark.parametrize(
    "statistic",
    [
        lambda logits, y: logits.median(),
        lambda logits, y: logits.mean(0).max(),
        lambda logits, y: multiclass_f1_score(logits, y, 3),
        lambda logits, y: sum(row.abs().mean() for row in logits),
    ],
)
def test_a_logged_value_that_cannot_be_combined_is_named_and_averaged(pl, statistic, caplog):
    def step(self, x, y):
        self.log("score", statistic(x[:, :3], y))
        return self(x).mean()

    trainer = fit(pl, with_step(pl, step), devices=2, limit_train_batches=1)
    x, y = next(iter(loader()))
    halves = torch.stack(
        [statistic(a[:, :3], b) for a, b in zip(x.chunk(2), y.chunk(2), strict=True)]
    )
    assert trainer.callback_metrics["score"].item() == pytest.approx(halves.mean().item())
    assert caplog.text.count("`self.log['score']` is not a plain mean") == 1


@pytest.mark.parametrize("steps", [12, pytest.param(1000, marks=pytest.mark.full)])
def test_device_memory_is_flat_without_the_collector(steps):
    import pytorch_lightning as pl

    class Model(type(classifier(pl))):
        def keep(self, module, args, output):
            self.hidden = output

        def training_step(self, batch, batch_idx):
            self.log("accuracy", self.accuracy(self(batch[0]), batch[1]), on_epoch=True)
            self.log("activity", self.hidden.abs().mean().sqrt())
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, *args):
            for index in range(2):
                torch.npu.synchronize(index)
            readings.append(
                [(torch.npu.memory_allocated(i), torch.npu.memory_reserved(i)) for i in range(2)]
            )

    model, readings = Model(), []
    model.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
    model.net[0].register_forward_hook(model.keep)
    gc.collect()
    gc.disable()
    try:
        make_trainer(pl, strategy="npu_dp", devices=2).fit(model, loader(8 * steps, 8))
    finally:
        gc.enable()
    assert len(readings) == steps
    assert readings[3:] == [readings[3]] * (steps - 3)


def test_fabric_logs_a_lightning_modules_values_once():
    import lightning

    def step(self, x, y):
        self.log_dict({"total": x.sum()})
        return self(x).mean()

    logger = Mock()
    fabric = lightning.Fabric(accelerator="npu", strategy="npu_dp", loggers=[logger])
    model = fabric.setup(with_step(lightning, step))
    model.training_step(fabric.to_device([torch.ones(8, 6), torch.ones(8)]), 0)
    logger.log_metrics.assert_called_once_with(metrics={"total": 48}, step=None)
    del model
    gc.collect()


def test_forward_mode_finds_the_children_or_says_that_nothing_was_split(pl):
    model = with_step(pl, lambda self, x, y: F.cross_entropy(self.net(x), y))
    with pytest.warns(UserWarning, match="did not call `self.forward`"):
        fit(pl, model, strategy="npu_dp_forward")
    with pytest.raises(ValueError, match=r"'encoder'.*\['net'\]"):
        fit(pl, model, strategy=ours(pl).NPUDataParallelForwardStrategy(["encoder"]))

    del type(model).forward
    seen = set()
    model.net[0].register_forward_hook(lambda _, __, output: seen.add(output.device.index))
    fit(pl, model, strategy="npu_dp_forward")
    assert seen == {0, 1, 2, 3}


class Spilled(Exception):
    pass


def test_a_failure_surfaces_as_itself_and_stops_the_others(pl):
    def step(self, x, y):
        if self.device.index == 2:
            raise Spilled("coffee")
        if self.device.index == 1:
            self.total.update(x.sum())  # Waits for the others.
        while True:
            self(x)

    model = with_step(pl, step)
    model.total = torchmetrics.SumMetric()
    with pytest.raises(Spilled, match=r"(?s)coffee.*replica 2, on npu:2") as caught:
        fit(pl, model)
    assert traceback.extract_tb(caught.tb)[-1].line == 'raise Spilled("coffee")'


def test_ctrl_c_ends_the_run(pl):
    def step(self, x, y):
        if self.device.index == 3:
            signal.raise_signal(signal.SIGINT)  # To this thread, so it wakes no other.
        while True:
            self(x)
            time.sleep(0.001)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    trainer = make_trainer(pl, strategy="npu_dp")
    try:
        with pytest.raises(SystemExit):
            trainer.fit(with_step(pl, step), loader())
    finally:
        signal.signal(signal.SIGINT, handler)
    assert trainer.interrupted
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("npu_dp")]


def test_the_tuner_finds_a_batch_size_and_a_learning_rate():
    import pytorch_lightning as pl

    def step(self, x, y):
        if len(x) > 3:
            torch.empty(1 << 40, device=self.device)
        return F.cross_entropy(self(x), y)

    model = with_step(pl, step)
    type(model).train_dataloader = lambda self: loader(200, self.batch_size)
    del type(model).validation_step
    model.batch_size, model.lr = 2, 0.1
    before = copy.deepcopy(model.state_dict())
    tuner = pl.tuner.Tuner(make_trainer(pl, strategy="npu_dp", devices=4))
    assert tuner.scale_batch_size(model, steps_per_trial=1) == 8
    finder = tuner.lr_find(model, num_training=15, early_stop_threshold=None)
    assert len(finder.results["loss"]) == 15
    torch.testing.assert_close(model.cpu().state_dict(), before)


@pytest.mark.parametrize("strategy", ["npu_dp", "dp"])
def test_fabric(lf, strategy, tmp_path):
    class Model(nn.Linear):
        def loss(self, x, y):
            return F.cross_entropy(self(x), y, reduction="sum")

    def train(**options):
        torch.manual_seed(0)
        fabric, model, seen = lf.Fabric(**options), Model(6, 3), set()
        model.register_forward_hook(lambda _, __, output: seen.add(str(output.device)))
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
        model.mark_forward_method("loss")
        for x, y in fabric.setup_dataloaders(loader()):
            optimizer.zero_grad()
            fabric.backward(model.loss(x, y) + model(x).mean())
            optimizer.step()
        fabric.save(tmp_path / "saved", {"model": model})
        fabric.load(tmp_path / "saved", {"model": model})
        return torch.load(tmp_path / "saved"), seen

    found, seen = train(accelerator="npu", strategy=strategy, devices=3)
    assert seen == {"npu:0", "npu:1", "npu:2"}
    torch.testing.assert_close(found, train(accelerator="cpu")[0])
    gc.collect()
