"""A small model, and a Trainer that does nothing but run it."""

import importlib

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "max_epochs": 1,
}


def ours(namespace):
    """Our package for one of Lightning's."""
    name = namespace.__name__.removeprefix("lightning.")
    return importlib.import_module(f"npu_strategy.lightning.{name}")


def make_trainer(pl, **options):
    return pl.Trainer(**{**QUIET, "accelerator": "npu", **options})


def loader(samples=22, batch_size=10, **options):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(samples, 6, generator=generator)
    y = torch.randint(3, (samples,), generator=generator)
    return DataLoader(TensorDataset(x, y), batch_size=batch_size, **options)


def classifier(pl, dropout=0.0, seen=None):
    """`seen` is called with the logits of each training step."""

    class Classifier(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(6, 8), nn.Dropout(dropout), nn.Linear(8, 3))

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, batch_idx):
            logits = self(batch[0])
            if seen:
                seen(logits)
            return nn.functional.cross_entropy(logits, batch[1])

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    return Classifier()
