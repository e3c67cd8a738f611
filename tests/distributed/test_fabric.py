"""Fabric's multi-process strategies, and both frameworks under the name `lightning`."""

import os
from datetime import timedelta

import lightning
import lightning_fabric
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from tests.support import regression
from tests.support.ranks import launch


def shard(model, mesh):
    return fully_shard(model, mesh=mesh["data_parallel"])


def fabric_for(strategy, package, **options):
    size = int(os.environ["WORLD_SIZE"])
    stock = package.strategies
    instances = {
        "fsdp-full": lambda: stock.FSDPStrategy(
            auto_wrap_policy={nn.Linear}, state_dict_type="full"
        ),
        "fsdp-mesh": lambda: stock.FSDPStrategy(
            sharding_strategy="HYBRID_SHARD", device_mesh=(1, 2)
        ),
        "fsdp2": lambda: stock.ModelParallelStrategy(shard, size, 1),
    }
    strategy = instances[strategy]() if strategy in instances else strategy
    fabric = package.Fabric(accelerator="npu", devices=size, strategy=strategy, **options)
    fabric.launch()
    return fabric


def train(strategy, unified=False, precision="32-true", save_to=None, resume_from=None):
    fabric = fabric_for(
        strategy, lightning.fabric if unified else lightning_fabric, precision=precision
    )
    model = fabric.setup_module(regression.network())
    optimizer = fabric.setup_optimizers(regression.optimizer_for(model.parameters()))
    loader = fabric.setup_dataloaders(regression.loader(fabric.world_size))
    state, dtypes = {"model": model, "optimizer": optimizer}, set()
    last = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
    last.register_forward_hook(lambda layer, inputs, output: dtypes.add(output.dtype))
    if resume_from:
        fabric.load(resume_from, state)
    for epoch in range(bool(resume_from), regression.EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            loss = regression.loss_of(model, batch)
            regression.assert_placed(loss, fabric.local_rank, int(os.environ["WORLD_SIZE"]))
            fabric.backward(loss)
            optimizer.step()
        if save_to and epoch == 0:
            fabric.save(save_to, state)
    assert fabric.all_reduce(float(fabric.global_rank)) == (fabric.world_size - 1) / 2
    assert fabric.all_reduce(2 * fabric.global_rank) == fabric.world_size - 1
    assert fabric.all_gather(fabric.global_rank).tolist() == list(range(fabric.world_size))
    regression.assert_kept_to(fabric.local_rank)
    with FullyShardedDataParallel.summon_full_params(model._forward_module):
        return regression.whole(model.state_dict()), dtypes


@pytest.mark.parametrize(
    ("strategy", "size", "unified"),
    [
        *((name, 2, False) for name in ("npu_ddp", "npu_fsdp", "fsdp2", "auto", "fsdp-mesh")),
        *((name, 4, True) for name in ("npu_ddp", "fsdp", "fsdp2")),
    ],
)
def test_training_matches_one_cpu(strategy, size, unified):
    for state, _ in launch(train, strategy, unified, size=size):
        regression.assert_matches_one_cpu(state)


@pytest.mark.parametrize("strategy", ["npu_ddp", "npu_fsdp"])
def test_mixed_precision_computes_in_its_dtype(strategy):
    (state, dtypes), _ = launch(train, strategy, False, "bf16-mixed")
    assert dtypes == {torch.bfloat16}
    regression.assert_matches_one_cpu(state, tolerance=2e-2)


@pytest.mark.parametrize(
    "strategy",
    [
        "npu_ddp",
        "npu_fsdp",
        pytest.param("fsdp-full", marks=pytest.mark.full),
        pytest.param("fsdp2", marks=pytest.mark.full),
    ],
)
def test_training_resumes_from_a_checkpoint(strategy, tmp_path):
    path = tmp_path / "checkpoint"
    launch(train, strategy, False, "32-true", path)
    if path.is_file():
        assert {tensor.device.type for tensor in torch.load(path)["model"].values()} == {"cpu"}
    (state, _), _ = launch(train, strategy, False, "32-true", None, path)
    regression.assert_matches_one_cpu(state)


def mean_of_ranks(fabric):
    regression.assert_placed(
        mean := fabric.all_reduce(1.0 * fabric.global_rank), fabric.local_rank, 2
    )
    return mean.item()


def launch_children(strategy):
    return lightning.Fabric(accelerator="npu", devices=2, strategy=strategy).launch(mean_of_ranks)


@pytest.mark.parametrize(
    "strategy",
    [
        "npu_ddp_notebook",
        pytest.param("npu_ddp_spawn", marks=[pytest.mark.full, pytest.mark.one_lane]),
    ],
)
def test_fabric_starts_its_own_ranks(strategy):
    assert launch(launch_children, strategy, hosts=0) == [0.5]


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = regression.network()

    def train_dataloader(self):
        return regression.loader()

    def training_step(self, batch):
        regression.assert_placed(batch[0], self.local_rank, 2)
        return regression.loss_of(self.net, batch)

    def configure_optimizers(self):
        return regression.optimizer_for(self.parameters())


def fit_from_yaml():
    from lightning.pytorch.cli import LightningCLI

    strategy = {
        "class_path": "npu_strategy.lightning.pytorch.NPUDDPStrategy",
        "init_args": {"find_unused_parameters": True},
    }
    trainer = {
        "devices": 2,
        "strategy": strategy,
        "max_epochs": regression.EPOCHS,
        "barebones": True,
    }
    trainer["use_distributed_sampler"] = False
    cli = LightningCLI(Regression, args={"fit": {"trainer": trainer}}, save_config_callback=None)
    assert cli.trainer.strategy._ddp_kwargs["find_unused_parameters"] is True
    return cli.model.net.state_dict()


def test_the_command_line_names_a_strategy_by_its_class():
    for state in launch(fit_from_yaml):
        regression.assert_matches_one_cpu(state)


def timeouts_of_runs(*minutes):
    seen = []
    for timeout in (timedelta(minutes=each) for each in minutes):
        strategy = lightning_fabric.strategies.DDPStrategy(timeout=timeout)
        lightning_fabric.Fabric(accelerator="npu", devices=1, strategy=strategy).launch()
        assert strategy._timeout == timeout, "torch_npu derives its watchdog from it"
        seen.append(os.environ["HCCL_EXEC_TIMEOUT"])
        torch.distributed.destroy_process_group()
    return seen


def test_each_run_gives_hccl_its_own_timeout_unless_the_user_has_set_one():
    assert launch(timeouts_of_runs, 3, 60, 10**6, hosts=0) == [["180", "3600", "17340"]]
    assert launch(timeouts_of_runs, 3, 30, hosts=0, HCCL_EXEC_TIMEOUT=9000) == [["9000", "9000"]]
