"""The Trainer's multi-process strategies, in ranks that something else has launched."""

import os
import subprocess
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from lightning_fabric.utilities.load import _load_distributed_checkpoint
from pytorch_lightning.plugins.environments import SLURMEnvironment
from pytorch_lightning.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import FSDPModule, fully_shard, sharded_grad_scaler
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from npu_strategy.lightning.pytorch_lightning import (
    NPUDDPStrategy,
    NPUFSDPPrecision,
    NPUFSDPStrategy,
)
from tests.support import regression
from tests.support.process import ROOT
from tests.support.ranks import free_port, launch

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
QUIET |= {"enable_checkpointing": False}
STRATEGIES = {
    "fsdp-sharded": lambda: NPUFSDPStrategy(
        auto_wrap_policy={nn.Linear}, state_dict_type="sharded"
    ),
    "fsdp-hybrid": lambda: FSDPStrategy(sharding_strategy="HYBRID_SHARD", device_mesh=(2, 2)),
    "fsdp2": lambda: ModelParallelStrategy(int(os.environ["WORLD_SIZE"]), 1),
    "fsdp2-full": lambda: ModelParallelStrategy(2, 1, save_distributed_checkpoint=False),
    "fsdp2-tensor": lambda: ModelParallelStrategy(2, 2, save_distributed_checkpoint=False),
    "ddp-instance": lambda: DDPStrategy(static_graph=True, timeout=timedelta(minutes=3)),
}


class Regression(pl.LightningModule):
    def __init__(self, **options):
        super().__init__()
        self.net = regression.network(**options)
        self.dtypes = set()

    def configure_model(self):
        if (mesh := self.device_mesh) is None or isinstance(self.net, FSDPModule):
            return
        if mesh["tensor_parallel"].size() > 1:
            plan = {"0": ColwiseParallel(), "4": RowwiseParallel()}
            parallelize_module(self.net, mesh["tensor_parallel"], plan)
        fully_shard(self.net, mesh=mesh["data_parallel"])

    def on_fit_start(self):
        torch.manual_seed(5 + self.global_rank)

    def train_dataloader(self):
        sampling = self.trainer.distributed_sampler_kwargs
        data = regression.loader(sampling["num_replicas"])
        sampler = torch.utils.data.DistributedSampler(data.dataset, shuffle=False, **sampling)
        return torch.utils.data.DataLoader(data.dataset, data.batch_size, sampler=sampler)

    def training_step(self, batch):
        output = self.net(batch[0])
        self.dtypes.add(output.dtype)
        regression.assert_placed(output, self.local_rank, self.trainer.world_size)
        self.log("rank", float(self.global_rank), on_step=False, on_epoch=True, sync_dist=True)
        return nn.functional.mse_loss(output.float(), batch[1].float())

    def configure_optimizers(self):
        return regression.optimizer_for(self.parameters())


def trainer_for(strategy, epochs=regression.EPOCHS, **options):
    size, local = (int(os.environ.get(name, 2)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    strategy = STRATEGIES[strategy]() if strategy in STRATEGIES else strategy
    layout = {"devices": local, "num_nodes": size // local, "max_epochs": epochs}
    return pl.Trainer(accelerator="npu", strategy=strategy, **layout, **QUIET | options)


def weights(trainer):
    """Rank 0's, through a checkpoint, which must load on a machine without NPUs."""
    path = Path("final.ckpt").absolute()
    trainer.save_checkpoint(path)
    if not trainer.is_global_zero:
        return None
    if path.is_dir():
        saved = _load_distributed_checkpoint(path)
        state = saved.get("model") or saved["state_dict"]
    else:
        state = torch.load(path, weights_only=True)["state_dict"]
    assert {tensor.device.type for tensor in state.values()} == {"cpu"}
    return {
        key: state[f"net.{key}"]
        for key in regression.network(normalised="net.1.weight" in state).state_dict()
    }


def fit(strategy, model_options=(), trainer_options=()):
    trainer, model = (
        trainer_for(strategy, **dict(trainer_options)),
        Regression(**dict(model_options)),
    )
    variables = {name for name in os.environ if name.startswith("HCCL_")}
    trainer.fit(model)
    assert {name for name in os.environ if name.startswith("HCCL_")} == variables
    assert type(trainer.strategy).__name__.startswith("NPU")
    assert trainer.world_size == int(os.environ["WORLD_SIZE"])
    regression.assert_kept_to(trainer.local_rank)
    assert trainer.callback_metrics["rank"] == (trainer.world_size - 1) / 2
    if trainer.precision == "16-mixed":
        assert trainer.precision_plugin.scaler.is_enabled()
    return weights(trainer), model.dtypes


@pytest.mark.parametrize(
    ("strategy", "size"),
    [
        pytest.param("npu_ddp", 2, marks=pytest.mark.smoke),
        *((name, 2) for name in ("npu_fsdp", "fsdp2", "auto", "ddp-instance", "fsdp-sharded")),
        *(
            pytest.param(name, 2, marks=[pytest.mark.full, pytest.mark.one_lane])
            for name in ("ddp", "fsdp", "fsdp_cpu_offload", "npu_ddp_find_unused_parameters_true")
        ),
        *(
            pytest.param(name, 4, marks=pytest.mark.full)
            for name in ("npu_ddp", "npu_fsdp", "fsdp2", "fsdp-hybrid", "fsdp2-tensor")
        ),
    ],
)
def test_a_fit_matches_one_cpu(strategy, size):
    (state, _), *_ = launch(fit, strategy, size=size)
    regression.assert_matches_one_cpu(state)


@pytest.mark.parametrize("kind", ["caching", "direct", "arena", "plugin"])
@pytest.mark.full
def test_ddp_matches_under_each_allocator_with_delays(kind, tmp_path):
    allocator = {"kind": kind, "limit": "256MiB"}
    if kind == "plugin":
        source, library = ROOT / "examples/allocator_plugin/plugin.c", tmp_path / "libplugin.so"
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
        allocator |= {"library": str(library), "alloc": "plugin_alloc", "free": "plugin_free"}
    (state, _), _ = launch(
        fit, "npu_ddp", config={"allocator": allocator, "sim": {"jitter": "1ms"}}
    )
    regression.assert_matches_one_cpu(state)


@pytest.mark.parametrize("strategy", ["npu_fsdp", "fsdp2"])
@pytest.mark.full
def test_sharding_matches_with_delays(strategy):
    (state, _), _ = launch(fit, strategy, config={"sim": {"jitter": "1ms"}})
    regression.assert_matches_one_cpu(state)


@pytest.mark.parametrize("strategy", ["npu_ddp", "npu_fsdp"])
def test_two_hosts_train_together(strategy):
    (state, _), *_ = launch(fit, strategy, size=4, hosts=2)
    regression.assert_matches_one_cpu(state)


def test_sync_batchnorm_uses_the_whole_batch():
    (state, _), _ = launch(fit, "npu_ddp", {"normalised": True}, {"sync_batchnorm": True})
    regression.assert_matches_one_cpu(state, normalised=True)


@pytest.mark.parametrize(
    ("strategy", "precision", "dtype"),
    [
        ("npu_ddp", "bf16-mixed", torch.bfloat16),
        ("npu_ddp", "16-mixed", torch.float16),
        ("npu_fsdp", "bf16-mixed", torch.bfloat16),
        ("npu_fsdp", "16-mixed", torch.float16),
        ("fsdp2", "bf16-mixed", torch.bfloat16),
    ],
)
def test_mixed_precision_computes_in_its_dtype(strategy, precision, dtype):
    (state, dtypes), _ = launch(fit, strategy, {}, {"precision": precision})
    assert dtypes == {dtype}
    if dtype == torch.bfloat16:
        regression.assert_matches_one_cpu(state, tolerance=2e-2)


def fit_with_a_scaler():
    def fitted(scale, **options):
        plugin = NPUFSDPPrecision(
            "16-mixed", sharded_grad_scaler.ShardedGradScaler(init_scale=scale)
        )
        trainer = trainer_for("npu_fsdp", plugins=plugin)
        trainer.fit(Regression(), **options)
        return trainer

    state = weights(fitted(8.0))
    resumed = fitted(2.0, ckpt_path="final.ckpt")
    return state, torch.load("final.ckpt")["FSDPPrecision"]["scale"], resumed.scaler.get_scale()


def test_fsdp_takes_a_scaler_and_saves_it_under_the_stock_key():
    (state, *scales), _ = launch(fit_with_a_scaler)
    assert scales == [8, 8]
    regression.assert_matches_one_cpu(state, tolerance=5e-3)


def fit_with_a_hook():
    buckets = []

    def hook(state, bucket):
        buckets.append((bucket.buffer().device.type, bucket.buffer().dtype))
        return default_hooks.allreduce_hook(state, bucket)

    wrapper = default_hooks.bf16_compress_wrapper
    return fit(NPUDDPStrategy(ddp_comm_hook=hook, ddp_comm_wrapper=wrapper))[0], buckets


def test_a_communication_hook_runs():
    (state, buckets), _ = launch(fit_with_a_hook)
    assert buckets == [("npu", torch.bfloat16)] * 6
    regression.assert_matches_one_cpu(state, tolerance=2e-2)


def fit_with_dropout(strategy, directory, resume):
    trainer = trainer_for(strategy)
    if not resume:
        trainer.callbacks.append(pl.callbacks.ModelCheckpoint(directory, "{epoch}", save_top_k=-1))
    trainer.fit(Regression(dropout=0.5), ckpt_path=directory / "epoch=0.ckpt" if resume else None)
    return weights(trainer)


@pytest.mark.parametrize("strategy", ["npu_ddp", "npu_fsdp", "fsdp-sharded", "fsdp2", "fsdp2-full"])
@pytest.mark.full
def test_a_resumed_fit_equals_the_unbroken_one(strategy, tmp_path):
    unbroken, _ = launch(fit_with_dropout, strategy, tmp_path, False)
    resumed, _ = launch(fit_with_dropout, strategy, tmp_path, True)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


class Fails(Regression):
    def on_train_batch_start(self, batch, index):
        if (index, self.global_rank) == (1, 0):
            raise ZeroDivisionError


def fit_until_one_rank_fails():
    saver = pl.callbacks.OnExceptionCheckpoint(Path.cwd())
    trainer = trainer_for("npu_ddp", callbacks=saver, enable_checkpointing=True)
    # Lightning's barrier after saving meets the other rank's all-reduce.
    with pytest.raises(RuntimeError):
        trainer.fit(Fails())
    return torch.load("on_exception.ckpt")["global_step"] if trainer.is_global_zero else None


def test_a_rank_that_fails_alone_still_saves_its_checkpoint():
    first, _ = launch(fit_until_one_rank_fails, check=False, HCCL_ASYNC_ERROR_HANDLING=0)
    assert first.value == 1, first


def fit_in_children(strategy, **options):
    assert torch.npu.is_available()
    model = Regression()
    trainer = trainer_for(strategy, **options)
    trainer.fit(model)
    torch.testing.assert_close(weights(trainer), model.net.state_dict())
    return model.net.state_dict()


def test_a_notebook_forks_its_ranks():
    [state] = launch(fit_in_children, "npu_ddp_notebook", hosts=0)
    regression.assert_matches_one_cpu(state)


class ChecksItsRandomState(pl.Callback):
    def setup(self, trainer, module, stage):
        assert torch.npu.initial_seed() == torch.initial_seed()
        before = torch.npu.get_rng_state()
        with pl.utilities.seed.isolate_rng():
            torch.rand(3, device="npu")
        assert torch.equal(torch.npu.get_rng_state(), before)


def fit_in_spawned_children():
    return fit_in_children("npu_ddp_spawn", callbacks=ChecksItsRandomState())


@pytest.mark.full
def test_spawned_ranks_get_the_seed_and_the_patches_and_return_their_weights():
    [state] = launch(fit_in_spawned_children, hosts=0)
    regression.assert_matches_one_cpu(state)


def fork_too_late():
    torch.ones(1, device="npu")
    with pytest.raises(Exception, match="forked after its parent had started the NPU"):
        fit_in_children("npu_ddp_notebook")


def test_a_notebook_that_has_started_the_device_is_told_so():
    launch(fork_too_late, hosts=0)


def fit_as_a_slurm_task(port):
    rank = os.environ["RANK"]
    for name in ("RANK", "LOCAL_RANK", "GROUP_RANK", "TORCHELASTIC_RUN_ID"):
        del os.environ[name]
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0", SLURM_NTASKS="2")
    os.environ.update(SLURM_NTASKS_PER_NODE="2", SLURM_JOB_NAME="train", MASTER_PORT=str(port))
    assert isinstance(trainer_for("auto").strategy.cluster_environment, SLURMEnvironment)
    return fit("auto")[0]


def test_slurm_tasks_train_together():
    state, _ = launch(fit_as_a_slurm_task, free_port())
    regression.assert_matches_one_cpu(state)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"strategy": "npu_ddp", "precision": "64-true"}, "no float64"),
        ({"strategy": ModelParallelStrategy(), "precision": "16-mixed"}, "no gradient scaler"),
    ],
)
def test_what_cannot_work_is_refused_at_set_up(options, reason):
    with pytest.raises(ValueError, match=reason):
        pl.Trainer(accelerator="npu", devices=2, **QUIET, **options)


def test_a_backend_that_cannot_reach_npus_is_refused():
    with pytest.raises(ValueError, match="cannot reach NPUs"):
        NPUDDPStrategy(process_group_backend="nccl")._get_process_group_backend()


def fit_observed(directory):
    monitor = pl.callbacks.ThroughputMonitor(
        lambda batch: len(batch[0]), window_size=2, available_flops=1e9
    )
    (model := Regression()).flops_per_batch = 1000
    options = {"logger": pl.loggers.CSVLogger(directory), "log_every_n_steps": 1}
    trainer = trainer_for("npu_ddp", callbacks=monitor, profiler="pytorch", **options)
    with (
        mock.patch.object(torch.npu, "synchronize", wraps=torch.npu.synchronize) as synchronize,
        warnings.catch_warnings(record=True) as caught,
    ):
        trainer.fit(model)
    return synchronize.call_count, " ".join(str(warning.message) for warning in caught)


def test_throughput_is_of_finished_work_and_the_profiler_names_its_limit(tmp_path):
    (waits, warned), _ = launch(fit_observed, tmp_path)
    assert waits >= 6
    assert "npu_strategy.lightning.pytorch_lightning.NPUProfiler" in warned
    assert "train/device/mfu" in next(tmp_path.rglob("metrics.csv")).read_text()
