"""The rest of what a Trainer does under each strategy, compared with one CPU."""

from functools import partial

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer

from npu_strategy.lightning.pytorch_lightning import NPUDDPStrategy, NPUFSDPStrategy, NPUProfiler
from tests.distributed.test_trainer import QUIET, Regression, trainer_for, weights
from tests.support import regression
from tests.support.ranks import launch


class Evaluated(Regression):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanAbsoluteError()

    def training_step(self, batch):
        return regression.loss_of(self.net, batch)

    def train_dataloader(self):
        return super().train_dataloader() if self.trainer.world_size > 1 else regression.loader()

    def validation_step(self, batch):
        self.error(self.net(batch[0]), batch[1])
        self.log("error", self.error)
        self.log("loss", regression.loss_of(self.net, batch), sync_dist=True)
        self.log("largest", batch[1].max(), reduce_fx="max", sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self.net(batch[0])


def every_stage(strategy):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05}
    options |= {"gradient_clip_algorithm": "value", "callbacks": pl.callbacks.EarlyStopping("loss")}
    on_cpu = partial(pl.Trainer, accelerator="cpu", max_epochs=regression.EPOCHS, **QUIET)
    new_trainer = partial(trainer_for, strategy) if strategy else on_cpu
    trainer, data = new_trainer(**options), regression.loader()
    trainer.fit(model := Evaluated(), val_dataloaders=data)
    assert trainer.strategy.root_device.type == ("npu" if strategy else "cpu")
    trainer.save_checkpoint("fitted.ckpt")
    [tested] = trainer.test(model, data, "fitted.ckpt", verbose=False)
    predicted = torch.cat(new_trainer().predict(Evaluated(), data, ckpt_path="fitted.ckpt"))
    return tested, predicted.cpu()


@pytest.mark.parametrize(
    "strategy",
    [
        "npu_ddp",
        "npu_fsdp",
        pytest.param("fsdp-sharded", marks=pytest.mark.full),
        pytest.param("fsdp2", marks=pytest.mark.full),
    ],
)
def test_fit_test_and_predict_in_a_row_match_one_cpu(strategy):
    [(expected, rows)] = launch(every_stage, None, hosts=0)
    for rank, (tested, predicted) in enumerate(launch(every_stage, strategy)):
        assert tested == pytest.approx(expected, abs=1e-5)
        torch.testing.assert_close(predicted, rows[rank::2], rtol=0, atol=1e-5)


def fit_profiled(directory):
    trainer = trainer_for("npu_ddp", profiler=NPUProfiler(directory, record_shapes=True))
    with pytest.warns(UserWarning, match="simulator has no device profiler"):
        trainer.fit(Regression())


def test_the_profiler_writes_a_trace_of_three_steps_for_each_rank(tmp_path):
    launch(fit_profiled, tmp_path)
    for rank in (0, 1):
        [trace] = [
            file
            for file in tmp_path.rglob("*trace*.json")
            if str(file.relative_to(tmp_path)).startswith(f"fit-{rank}")
        ]
        assert trace.read_text().count('"[Strategy]NPUDDPStrategy.backward"') == 3
        assert "aten::addmm" in trace.read_text()


class Manual(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


class HasUnusedWeights(Regression):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.ones(3))


class ShardsItsOptimizer(Regression):
    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)


def power_sgd():
    state = powerSGD_hook.PowerSGDState(None, 16, start_powerSGD_iter=2, min_compression_rate=0)
    return NPUDDPStrategy(ddp_comm_state=state, ddp_comm_hook=powerSGD_hook.powerSGD_hook)


# The strategy, the model, the Trainer's options and the tolerance.
VARIANTS = {
    "manual": lambda: ("npu_ddp", Manual(), {}, 1e-5),
    "unused": lambda: ("npu_ddp_find_unused_parameters_true", HasUnusedWeights(), {}, 1e-5),
    "zero": lambda: ("npu_ddp", ShardsItsOptimizer(), {}, 1e-5),
    "power-sgd": lambda: (power_sgd(), Regression(), {}, 1e-3),
    "fp16-hook": lambda: (
        NPUDDPStrategy(ddp_comm_hook=default_hooks.fp16_compress_hook),
        Regression(),
        {},
        1e-3,
    ),
    "recomputed": lambda: (
        NPUFSDPStrategy(auto_wrap_policy={nn.Linear}, activation_checkpointing_policy={nn.Tanh}),
        Regression(),
        {},
        1e-5,
    ),
    "bf16-true": lambda: ("npu_fsdp", Regression(), {"precision": "bf16-true"}, 3e-2),
}


def fit_variant(name):
    strategy, model, options, tolerance = VARIANTS[name]()
    (trainer := trainer_for(strategy, **options)).fit(model)
    return weights(trainer), tolerance


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_matches_one_cpu(name):
    (state, tolerance), _ = launch(fit_variant, name)
    regression.assert_matches_one_cpu(state, tolerance)
