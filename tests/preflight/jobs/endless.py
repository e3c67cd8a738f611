"""Trains for ever, on as many ranks as it is told, with a race in each step."""

import sys

import pytorch_lightning as pl
import torch

from tests.support import regression


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = regression.network()

    def training_step(self, batch):
        assert self.device.type == "npu"
        scratch = torch.zeros(16, device=self.device)
        with torch.npu.stream(torch.npu.Stream()):
            scratch.sum()
        torch.npu.synchronize()
        print("stepping", flush=True)
        return regression.loss_of(self.network, batch)

    def configure_optimizers(self):
        return regression.optimizer_for(self.parameters())


if __name__ == "__main__":
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    strategy, devices = sys.argv[1:]
    trainer = pl.Trainer(
        accelerator="npu", strategy=strategy, devices=int(devices), max_epochs=-1, **quiet
    )
    trainer.fit(Module(), regression.loader())
