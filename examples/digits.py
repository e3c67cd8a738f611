"""Train a small convnet on scikit-learn's handwritten digits, on every NPU of this machine.

    python examples/digits.py                            # on Ascend hardware
    NPU_STRATEGY_CONFIG=sim python examples/digits.py    # on four simulated devices

The LightningModule is an ordinary one. Only the Trainer's arguments name the NPU.
"""

import argparse
import warnings

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from rich.console import Console
from rich.table import Table
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

import npu_strategy


class DigitClassifier(pl.LightningModule):
    def __init__(self, learning_rate: float = 3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.2),
            nn.Linear(32 * 4 * 4, 10),
        )
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch):
        images, labels = batch
        loss = nn.functional.cross_entropy(self(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        self.accuracy.update(self(images), labels)
        self.log("accuracy", self.accuracy, prog_bar=True)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.learning_rate)


def make_loaders():
    """For training, for choosing the best checkpoint, and for the final score."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    parts = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.7, 0.1, 0.2])
    return [DataLoader(part, batch_size=64, shuffle=part is parts[0]) for part in parts]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--devices", default="auto", help="a count, or ids such as 0,2")
    parser.add_argument("--output", default="lightning_logs/digits", help="for the checkpoint")
    arguments = parser.parse_args()

    # The data are in memory, and a second run may reuse the folder.
    warnings.filterwarnings("ignore", ".*(does not have many workers|is not empty|LeafSpec)")
    pl.seed_everything(0)
    train, validation, held_out = make_loaders()
    checkpoint = ModelCheckpoint(arguments.output, monitor="accuracy", mode="max")
    trainer = pl.Trainer(
        accelerator="npu",
        strategy="npu_dp",
        devices=arguments.devices,
        max_epochs=arguments.epochs,
        callbacks=[checkpoint],
        logger=False,
    )
    trainer.fit(DigitClassifier(), train, validation)
    [scores] = trainer.test(dataloaders=held_out, ckpt_path="best", verbose=False)

    table = Table("Device", "Peak memory")
    for index in trainer.device_ids:
        peak = torch.npu.max_memory_allocated(index) / 2**20
        table.add_row(f"npu:{index}", f"{peak:.2f} MiB")
    console = Console(highlight=False, markup=False)
    console.print(table)
    console.print(f"Ran on: {npu_strategy.describe()}")
    console.print(f"Held-out accuracy: {scores['accuracy']:.1%} of {len(held_out.dataset)} digits")
    console.print(f"Checkpoint: {checkpoint.best_model_path}", soft_wrap=True)


if __name__ == "__main__":
    main()
