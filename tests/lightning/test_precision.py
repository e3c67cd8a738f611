"""Precisions that the chip lacks, and fp16 with optimizers that unscale by themselves."""

import lightning_fabric
import pytest
import pytorch_lightning
import torch

from tests.lightning.support import classifier, loader, make_trainer
from tests.support.lanes import needs_torch_npu
from tests.support.ranks import launch


def ask_for_bfloat16():
    for precision in ("bf16-mixed", "bf16-true"):
        for options in ({"devices": 1}, {"devices": 2, "strategy": "npu_dp"}):
            trainer = make_trainer(pytorch_lightning, precision=precision, **options)
            with pytest.raises(RuntimeError, match=f"cannot compute in `precision='{precision}'`"):
                trainer.fit(classifier(pytorch_lightning), loader())
            fabric = lightning_fabric.Fabric(accelerator="npu", precision=precision, **options)
            for set_up in (fabric.setup, fabric.setup_module):
                with pytest.raises(RuntimeError, match="cannot compute in"):
                    set_up(torch.nn.Linear(2, 2))


@pytest.mark.full
def test_a_chip_without_bfloat16_refuses_both_of_its_precisions():
    launch(ask_for_bfloat16, hosts=0, config={"sim": {"chip": "Ascend910B"}})


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("options", [{"devices": 1}, {"devices": 2, "strategy": "npu_dp"}])
def test_fp16_steps_a_fused_optimizer_as_it_does_a_plain_one(kind, options):
    def fit(fused):
        model = classifier(pytorch_lightning)
        model.configure_optimizers = lambda: kind(model.parameters(), 0.1, fused=fused)
        trainer = make_trainer(pytorch_lightning, precision="16-mixed", max_epochs=2, **options)
        # The first steps overflow, and are skipped.
        trainer.precision_plugin.scaler = torch.npu.amp.GradScaler(init_scale=2.0**20)
        trainer.fit(model, loader())
        assert trainer.strategy.root_device.type == "npu"
        assert trainer.precision_plugin.scaler.get_scale() < 2.0**20
        return model.state_dict()

    weights = fit(fused=True)
    torch.testing.assert_close(weights, fit(fused=False), atol=2e-3, rtol=0)
    assert not torch.equal(weights["net.0.bias"], classifier(pytorch_lightning).net[0].bias)


def step_with_the_scaler_that_an_import_makes():
    from torch.npu.amp import GradScaler

    weight = torch.ones(2, device="npu:0", requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], 0.5, fused=True), GradScaler()
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    assert (weight.device.type, weight.tolist()) == ("npu", [0.5, 0.5])


def test_so_does_the_scaler_imported_from_torch_npu_amp():
    launch(step_with_the_scaler_that_an_import_makes, hosts=0)


@needs_torch_npu
@pytest.mark.parametrize("device", ["npu", "cpu"])
def test_torchs_own_scaler_leaves_nothing_to_a_fused_kernel_on_an_npu(device):
    """Ascend's kernel would ignore the scale and the overflow, and the simulator's would not."""
    weight = torch.ones(2, device=device, requires_grad=True)
    optimizer, scaler = torch.optim.AdamW([weight], fused=True), torch.amp.GradScaler(device)
    seen = []
    optimizer.register_step_pre_hook(
        lambda *_: seen.append((hasattr(optimizer, "found_inf"), weight.grad[0].item()))
    )
    for factor in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    left_to_the_kernel = [(True, float("inf")), (True, 2.0**15)]
    assert seen == ([(False, 1.0)] if device == "npu" else left_to_the_kernel)
