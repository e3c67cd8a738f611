"""What scripts written for GPUs bring along: subclasses, `transfer_to_npu` and `fabric run`."""

import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric
from lightning_fabric import strategies as fabric_strategies
from pytorch_lightning import strategies

import npu_strategy
from npu_strategy._runtime import lifecycle
from tests.distributed.test_trainer import QUIET, Regression, trainer_for, weights
from tests.support import regression
from tests.support.lanes import needs_built_in_device, needs_torch_npu
from tests.support.process import run, run_python
from tests.support.ranks import free_port, launch


class NotesItsSetUp:
    def setup_environment(self):
        super().setup_environment()
        # Only a group on NPUs is HCCL's, so this shows that `super()` has reached our class.
        Path(f"{type(self).__name__}-{self.global_rank}").write_text(
            torch.distributed.get_backend()
        )


class OwnDDP(NotesItsSetUp, strategies.DDPStrategy):
    pass


class OwnFSDP(NotesItsSetUp, strategies.FSDPStrategy):
    pass


class OwnFabricDDP(NotesItsSetUp, fabric_strategies.DDPStrategy):
    pass


def fit_with_subclasses():
    strategies.StrategyRegistry.register("own", OwnDDP, static_graph=True)
    found = []
    for strategy, kind in ((OwnDDP(), OwnDDP), ("own", OwnDDP), (OwnFSDP(), OwnFSDP)):
        (trainer := trainer_for(strategy)).fit(Regression())
        assert isinstance(trainer.strategy, kind)
        found.append(weights(trainer))
    fabric = Fabric(accelerator="npu", devices=2, strategy=OwnFabricDDP())
    fabric.launch()
    assert fabric.all_reduce(torch.tensor(float(fabric.local_rank), device=fabric.device)) == 0.5
    names = ("OwnDDP", "OwnFSDP", "OwnFabricDDP")
    assert {Path(f"{name}-{fabric.local_rank}").read_text() for name in names} == {"hccl"}
    return found


@pytest.mark.full
def test_a_subclass_of_a_stock_strategy_trains():
    for state in launch(fit_with_subclasses)[0]:
        regression.assert_matches_one_cpu(state)


def spawn_with_a_subclass():
    trainer_for(OwnDDP(start_method="spawn")).fit(model := Regression())
    assert [Path(f"OwnDDP-{rank}").read_text() for rank in range(2)] == ["hccl"] * 2
    return model.net.state_dict()


@pytest.mark.full
@pytest.mark.one_lane
def test_a_subclass_reaches_spawned_ranks():
    (state,) = launch(spawn_with_a_subclass, hosts=0, PYTHONPATH=":".join(sys.path))
    regression.assert_matches_one_cpu(state)


class CudaRegression(Regression):
    def training_step(self, batch):
        assert torch.ones(1, device="cuda").device == batch[0].cuda().device == self.device
        return super().training_step(batch)


def fit_as_on_gpus():
    from torch_npu.contrib import transfer_to_npu  # noqa: F401

    found = []
    for accelerator, strategy in [
        ("gpu", strategies.DDPStrategy(process_group_backend="nccl")),
        ("cuda", "fsdp"),
        ("auto", "auto"),
        ("npu", "ddp"),
    ]:
        options = {"devices": 2, "max_epochs": regression.EPOCHS, **QUIET}
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "GPU available but not used")
            trainer = pl.Trainer(accelerator=accelerator, strategy=strategy, **options)
        trainer.fit(CudaRegression())
        found.append(weights(trainer))
    strategy = fabric_strategies.DDPStrategy(process_group_backend="nccl")
    fabric = Fabric(accelerator="cuda", devices=2, strategy=strategy, precision="bf16-mixed")
    fabric.launch()
    with fabric.autocast():
        output = regression.network().cuda()(torch.ones(1, 6, device="cuda"))
    regression.assert_placed(output, fabric.local_rank, 2)
    assert output.dtype == torch.bfloat16
    return found


@needs_torch_npu
def test_under_transfer_to_npu_gpus_and_nccl_mean_npus():
    for state in launch(fit_as_on_gpus)[0]:
        regression.assert_matches_one_cpu(state)


# What other tests have imported into the ranks' server may have made the runtime read its settings.
@mock.patch.object(lifecycle, "_reason_it_is_too_late", mock.Mock(return_value=None))
def configure_as_cuda():
    npu_strategy.configure({"runtime": "sim", "as_cuda": True})
    with pytest.raises(npu_strategy.ConfigError, match="too late to turn `as_cuda` off"):
        npu_strategy.configure("sim")
    trainer = pl.Trainer(accelerator="gpu", devices=2, max_epochs=regression.EPOCHS, **QUIET)
    trainer.fit(CudaRegression())
    return weights(trainer)


@needs_torch_npu
@pytest.mark.full
def test_as_cuda_can_be_configured_after_the_imports():
    state, _ = launch(configure_as_cuda)
    regression.assert_matches_one_cpu(state)


@needs_torch_npu
@pytest.mark.full
def test_as_cuda_comes_with_torch_and_leaves_compile_working():
    script = """
        import sys
        import accelerate, torch
        assert "transformers.trainer" not in sys.modules
        # A CUDA build of torch answers Accelerate with `torch.cuda.device_count()`.
        assert accelerate.utils.is_cuda_available() == torch.backends.cuda.is_built()
        assert torch.cuda.is_available() and torch.cuda.device_count() == 4

        @torch.compiler.disable(recursive=False)  # Dynamo skips FSDP's code in the same way.
        def in_a_stream(x):
            with torch.cuda.stream(torch.cuda.current_stream(1)):
                return x * 2

        result = torch.compile(lambda x: in_a_stream(x) + 1)(torch.ones(3, device="cuda:1"))
        print(result.device, result.sum().item())
    """
    result = run_python(script, config="{runtime: sim, as_cuda: true}")
    assert result.stdout.splitlines()[-1] == "npu:1 9.0"
    assert "ASCEND_HOME_PATH" not in result.stdout, "torch_npu has looked for CANN's installation"


@needs_built_in_device
def test_as_cuda_says_that_it_needs_torch_npu():
    result = run_python("import torch", config="{runtime: sim, as_cuda: true}", check=False)
    assert "`as_cuda` needs torch-npu" in result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("accelerator", ["gpu", "cuda"])
@pytest.mark.parametrize("make", [pl.Trainer, Fabric])
def test_asking_for_a_gpu_points_to_the_npus(make, accelerator):
    with pytest.raises(Exception, match="This machine has NPUs: pass `accelerator='npu'`"):
        make(accelerator=accelerator)


FABRIC_SCRIPT = """
import torch
from lightning_fabric import Fabric

fabric = Fabric()
total = fabric.all_reduce(torch.ones((), device=fabric.device), reduce_op="sum")
print(f"{fabric.device} of {total:.0f}\\n", end="")
"""


@pytest.mark.full
@pytest.mark.one_lane
def test_fabric_run(tmp_path):
    (script := tmp_path / "script.py").write_text(FABRIC_SCRIPT)
    command = sys.executable, "-c", "from lightning_fabric.cli import _main; _main()", "run"
    options = "--accelerator=npu", "--devices=2", f"--main-port={free_port()}"
    said = run(*command, *options, script).stdout.splitlines()
    assert {"npu:0 of 2", "npu:1 of 2"} <= set(said)
