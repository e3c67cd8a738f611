"""DeepSpeed's ZeRO under the Trainer, Fabric and Accelerate. The stages share each launch."""

import gc
import os
from pathlib import Path

import deepspeed
import pytest
import torch
from lightning_fabric import Fabric
from lightning_fabric.strategies import DeepSpeedStrategy as FabricDeepSpeedStrategy
from pytorch_lightning import LightningModule
from pytorch_lightning.strategies import DeepSpeedStrategy

from tests.distributed import test_trainer
from tests.distributed.test_trainer import trainer_for
from tests.support import regression
from tests.support.lanes import needs_torch_npu
from tests.support.ranks import launch

STAGES = [1, 2, 3]
# The stock buckets take gigabytes.
SMALL = {"allgather_bucket_size": 1000, "reduce_bucket_size": 1000}


def weights_of(network):
    assert {p.device.type for p in network.parameters()} == {"npu"}
    assert torch.distributed.get_backend() == "hccl"
    with deepspeed.zero.GatheredParameters(list(network.parameters())):
        return {name: p.detach().cpu().clone() for name, p in network.named_parameters()}


class Regression(test_trainer.Regression):
    # With this hook, Lightning would make the data with the NPU as the default device.
    configure_model = LightningModule.configure_model

    def on_train_end(self):
        self.weights = weights_of(self.net)


def fit(strategy, stage, precision="32-true"):
    trainer, model = trainer_for(strategy, precision=precision), Regression()
    trainer.fit(model)
    assert trainer.strategy.model.zero_optimization_stage() == stage
    assert trainer.callback_metrics["rank"] == 0.5
    regression.assert_kept_to(trainer.local_rank)
    return model


def fit_by_name():
    names = ["deepspeed_stage_1", "npu_deepspeed", "deepspeed_stage_3"]
    return [fit(name, stage).weights for name, stage in zip(names, STAGES, strict=True)]


def fit_in_half_precision():
    for stage, precision in [(1, "bf16-true"), (2, "16-mixed"), (3, "bf16-mixed"), (3, "16-true")]:
        # DeepSpeed's own first scale overflows, and it would skip some steps.
        strategy = DeepSpeedStrategy(stage=stage, initial_scale_power=8, **SMALL)
        model, is_bf16 = fit(strategy, stage, precision), "bf" in precision
        assert model.dtypes == {torch.bfloat16 if is_bf16 else torch.float16}
        regression.assert_matches_one_cpu(model.weights, 2e-2 if is_bf16 else 2e-3)


@pytest.mark.full
def test_half_precision():
    launch(fit_in_half_precision)


def fit_with_a_break():
    def run(stage, epochs, **options):
        trainer = trainer_for(DeepSpeedStrategy(stage=stage, **SMALL), epochs)
        trainer.fit(model := Regression(dropout=0.3), **options)
        return trainer, model.weights

    for stage in STAGES:
        _, unbroken = run(stage, 2)
        trainer, halfway = run(stage, 1)
        trainer.save_checkpoint(path := Path(f"halfway-{stage}").absolute())
        torch.testing.assert_close(run(stage, 2, ckpt_path=path)[1], unbroken, atol=0, rtol=0)
        assert not torch.equal(halfway["0.weight"], unbroken["0.weight"])


@pytest.mark.full
def test_a_resumed_fit_equals_the_unbroken_one():
    launch(fit_with_a_break)


def train_with_fabric(stage):
    """The second epoch runs on a new model, from a checkpoint."""
    strategy = FabricDeepSpeedStrategy(stage=stage, **SMALL) if stage != 2 else "npu_deepspeed"
    fabric = Fabric(accelerator="npu", devices=2, strategy=strategy, precision="32-true")
    fabric.strategy.config["gradient_clipping"] = 0.0  # DeepSpeed's default is 1.
    fabric.launch()
    for epoch in range(regression.EPOCHS):
        network = regression.network()
        model, optimizer = fabric.setup(network, regression.optimizer_for(network.parameters()))
        assert model._forward_module.zero_optimization_stage() == stage
        state = {"model": model, "optimizer": optimizer}
        if epoch:
            assert fabric.load(f"saved-{stage}", state)["epoch"] == 0
        for batch in regression.loader():
            own = fabric.to_device([part[int(os.environ["RANK"]) :: 2] for part in batch])
            fabric.backward(regression.loss_of(model, own), model=model)
            optimizer.step()
            optimizer.zero_grad()
        fabric.save(f"saved-{stage}", state | {"epoch": epoch})
    return weights_of(network)


def train_with_accelerate(stage):
    """The second epoch runs twice, the second time from a checkpoint."""
    import accelerate

    accelerate.state.AcceleratorState._reset_state()
    plugin = accelerate.DeepSpeedPlugin(zero_stage=stage, gradient_accumulation_steps=1)
    plugin.deepspeed_config["zero_optimization"] |= SMALL
    plugin.deepspeed_config["gradient_clipping"] = 0.0
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
    network = regression.network()
    parts = network, regression.optimizer_for(network.parameters()), regression.loader(2)
    model, optimizer, batches = accelerator.prepare(*parts)
    assert model.zero_optimization_stage() == stage

    def epoch():
        for batch in batches:
            accelerator.backward(regression.loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(network)

    epoch()
    accelerator.save_state(f"saved-{stage}")
    unbroken = epoch()
    accelerator.load_state(f"saved-{stage}")
    torch.testing.assert_close(epoch(), unbroken, atol=0, rtol=0)
    return unbroken


def fabric_at_each_stage():
    return list(map(train_with_fabric, STAGES))


def accelerate_at_each_stage():
    return list(map(train_with_accelerate, STAGES))


@pytest.mark.parametrize(
    "train",
    [
        fit_by_name,
        pytest.param(fabric_at_each_stage, marks=pytest.mark.full),
        pytest.param(accelerate_at_each_stage, marks=pytest.mark.full),
    ],
)
def test_each_stage_matches_one_cpu(train):
    for by_stage in launch(train):
        for weights in by_stage:
            regression.assert_matches_one_cpu(weights)


def memory_left_by_dropped_engines():
    def train(stage):
        network = regression.network()
        config = {"train_batch_size": 8, "zero_optimization": {"stage": stage, **SMALL}}
        optimizer = torch.optim.Adam(network.parameters())
        engine, *_ = deepspeed.initialize(model=network, optimizer=optimizer, config=config)
        batch = [part.to(engine.device) for part in next(iter(regression.loader()))]
        before = weights_of(network)["0.weight"]
        gc.collect()
        engine.backward(regression.loss_of(engine, batch))
        engine.step()
        assert not torch.equal(weights_of(network)["0.weight"], before)

    # The process group of torch-npu 2.7.1 keeps a tensor from its first barrier on.
    deepspeed.init_distributed()
    torch.distributed.barrier()
    before, left = torch.npu.memory_allocated(), []
    for stage in STAGES:
        train(stage)
        gc.collect()
        left.append(torch.npu.memory_allocated() - before)
    return left


def test_a_dropped_engine_frees_its_memory():
    assert launch(memory_left_by_dropped_engines, size=1) == [[0, 0, 0]]


class WithCpuAdam(Regression):
    def configure_optimizers(self):
        return deepspeed.ops.adam.DeepSpeedCPUAdam(self.parameters())


def offload():
    with pytest.raises(NotImplementedError, match=r"'cpu_adam' against CANN.*torch\.optim"):
        trainer_for("deepspeed_stage_2_offload").fit(WithCpuAdam())
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}, **SMALL}
    config = {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
    strategy = DeepSpeedStrategy(config=config | {"zero_force_ds_cpu_optimizer": False})
    regression.assert_matches_one_cpu(fit(strategy, 2).weights)


@needs_torch_npu
def test_offload_is_refused_only_where_it_needs_the_compiler():
    launch(offload)


def fit_where_deepspeed_has_chosen_the_cpu():
    from deepspeed.accelerator import cpu_accelerator, set_accelerator

    set_accelerator(cpu_accelerator.CPU_Accelerator())
    with pytest.raises(RuntimeError, match=r"DeepSpeed has chosen 'cpu'.*DS_ACCELERATOR"):
        fit("npu_deepspeed", 2)


def test_deepspeed_on_another_device_is_an_error():
    launch(fit_where_deepspeed_has_chosen_the_cpu)
