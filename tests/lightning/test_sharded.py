"""`npu_dp_sharded` in the Trainer and in Fabric."""

from functools import partial

import lightning_fabric
import pytest
import pytorch_lightning as pl
import torch

from npu_strategy.parallel.split import is_sharded
from tests.lightning.support import classifier, loader, make_trainer
from tests.parallel.support import devices_of, on_cpu
from tests.parallel.test_sharding import (
    ADAMW,
    IDS,
    Net,
    Stack,
    assert_in_pieces,
    assert_same,
    peaks_in,
)


class StaysInPieces(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        assert_in_pieces(module, trainer.optimizers[0])


def fit(ckpt_path=None, **options):
    model = classifier(pl)
    checks = [StaysInPieces()] if options.get("strategy") == "npu_dp_sharded" else []
    trainer = make_trainer(pl, callbacks=checks, gradient_clip_val=0.5, **options)
    trainer.fit(model, loader(), ckpt_path=ckpt_path)
    return trainer, model


def test_a_checkpoint_is_plain_and_resumes_on_another_number_of_devices(tmp_path):
    path = tmp_path / "last.ckpt"

    class Saves(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.save_checkpoint(path)
            assert_in_pieces(module, trainer.optimizers[0])

    options = {"strategy": "npu_dp_sharded", "gradient_clip_val": 0.5}
    make_trainer(pl, devices=4, callbacks=[Saves()], **options).fit(classifier(pl), loader())
    weights = torch.load(path, weights_only=True)["state_dict"].values()
    assert {(type(weight), weight.device.type) for weight in weights} == {(torch.Tensor, "cpu")}
    _, found = fit(path, strategy="npu_dp_sharded", devices=3, max_epochs=2)
    _, expected = fit(accelerator="cpu", max_epochs=2)
    assert {type(weight) for weight in found.parameters()} == {torch.nn.Parameter}
    torch.testing.assert_close(found.state_dict(), expected.state_dict())


@pytest.mark.full
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "bf16-true"])
def test_a_precision_gives_what_npu_dp_does(precision):
    found, expected = (
        fit(strategy=strategy, devices=4, precision=precision)[1].state_dict()
        for strategy in ("npu_dp_sharded", "npu_dp")
    )
    torch.testing.assert_close(found, expected, atol=1e-2 if "true" in precision else 1e-4, rtol=0)


class Deep(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.stack = Stack(16)

    def training_step(self, batch):
        return self.stack(batch)

    def configure_optimizers(self):
        return ADAMW(self.parameters())


@pytest.mark.full
@pytest.mark.one_lane
def test_no_device_holds_twice_the_weights_while_a_trainer_accumulates_saves_and_resumes(tmp_path):
    path, size = tmp_path / "last.ckpt", sum(weight.nbytes for weight in Deep().parameters())

    class Saves(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.save_checkpoint(path)

    options = {"strategy": "npu_dp_sharded", "devices": 4, "precision": "bf16-mixed"}
    options |= {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "callbacks": [Saves()]}
    batches = torch.utils.data.DataLoader(torch.randn(25, 128), 8)  # The last has one sample.
    for epochs, start in ((1, None), (2, path)):
        trainer = make_trainer(pl, max_epochs=epochs, **options)
        peaks = peaks_in(partial(trainer.fit, Deep(), batches, ckpt_path=start))
        assert trainer.global_step == 2 * epochs
        assert max(peaks) <= 1.7 * size


def test_the_trainer_builds_a_model_on_the_cpu():
    with make_trainer(pl, strategy="npu_dp_sharded", devices=2).init_module():
        assert Net().table.weight.is_cpu


def test_fabric_builds_trains_saves_and_loads(tmp_path):
    def set_up(devices):
        fabric = lightning_fabric.Fabric(
            accelerator="npu", strategy="npu_dp_sharded", devices=devices
        )
        with fabric.init_module():
            model = Net()
        assert model.table.weight.is_cpu
        return fabric, *fabric.setup(model, ADAMW(model.parameters()))

    def step(model, optimizer, backward):
        optimizer.zero_grad()
        backward(model(IDS))
        optimizer.step()

    fabric, model, optimizer = set_up(4)
    step(model, optimizer, fabric.backward)
    fabric.save(path := tmp_path / "state.pt", {"model": model, "optimizer": optimizer})
    assert is_sharded(model.table.weight)
    weights = torch.load(path, weights_only=True)["model"]
    assert weights["head.weight"].data_ptr() == weights["table.weight"].data_ptr()
    torch.testing.assert_close(weights, on_cpu(dict(model.state_dict())))

    fabric, model, optimizer = set_up(2)
    fabric.load(path, {"model": model, "optimizer": optimizer})
    step(model, optimizer, fabric.backward)
    assert devices_of(model.table.weight) == [0, 1]
    assert_in_pieces(model, optimizer)
    optimizer = ADAMW((expected := Net()).parameters())
    for _ in range(2):
        step(expected, optimizer, torch.Tensor.backward)
    assert_same(model, expected)
