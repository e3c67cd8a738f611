"""Half an hour of npu_dp with the device loader. SOAK_MINUTES changes the length."""

import gc
import os

import psutil
import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from npu_strategy import data, memory
from tests.support import simulator

MINUTES = float(os.environ.get("SOAK_MINUTES", "30"))

pytestmark = [pytest.mark.release, pytest.mark.timeout(60 * MINUTES + 600)]


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Dropout(), nn.Linear(128, 10))
        self.readings = []

    def training_step(self, batch):
        assert batch[0].device == self.net[0].weight.device
        assert batch[0].device.type == "npu"
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 100:
            self.readings.append(holdings())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def holdings():
    gc.collect()
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {
        "processes": len(family),
        "threads": sum(process.num_threads() for process in family),
        "descriptors": sum(process.num_fds() for process in family),
        "host MiB": sum(process.memory_info().rss for process in family) / 2**20,
        "device MiB": sum(memory.stats(i)["reserved_bytes.all.current"] for i in (0, 1)) / 2**20,
        **simulator.census(),
    }


def test_nothing_grows():
    samples = torch.utils.data.TensorDataset(torch.randn(20_000, 256), torch.arange(20_000) % 10)
    loader = data.DataLoader(samples, batch_size=63, shuffle=True, num_workers=2, device="npu:0")
    model = Classifier()
    trainer = pl.Trainer(
        accelerator="npu",
        strategy="npu_dp",
        devices=2,
        max_epochs=-1,
        max_time={"minutes": MINUTES},
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, loader)

    readings = model.readings
    third = len(readings) // 3
    assert third > 0
    early, late = (
        {name: max(reading[name] for reading in part) for name in readings[0]}
        for part in (readings[:third], readings[-third:])
    )
    print(f"{trainer.global_step} steps, {len(readings)} epochs\nearly: {early}\nlate:  {late}")
    # Caches fill to the worst schedule seen so far, so a count may still creep by a few.
    assert {name: value for name, value in late.items() if value > 1.02 * early[name] + 2} == {}
