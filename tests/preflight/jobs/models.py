"""A step of each tiny model, in float32 and bfloat16, under the strategy that is named."""

import itertools
import operator
import sys

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from tests.parallel.test_models import MODELS


class Module(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        loss = self.model(batch)
        assert loss.device.type == "npu"
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    names, precisions = ("llama", "bert", "resnet", "unet"), ("32-true", "bf16-mixed")
    for name, precision in itertools.product(names, precisions):
        torch.manual_seed(0)
        model, batch = MODELS[name]()
        options = {"strategy": sys.argv[1], "devices": 2, "precision": precision, **quiet}
        trainer = pl.Trainer(accelerator="npu", max_steps=2, **options)
        trainer.fit(Module(model), DataLoader([batch] * 4, collate_fn=operator.itemgetter(0)))
