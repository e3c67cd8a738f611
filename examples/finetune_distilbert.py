"""Fine-tune DistilBERT for sentiment under `npu_dp`. Needs `pip install transformers`.

    NPU_STRATEGY_CONFIG=sim python examples/finetune_distilbert.py --compare

The reviews are made up from a few phrases, unless `--data` names a file of "label<TAB>text" lines.
`--compare` turns dropout off, trains once more on one device, and checks that the losses agree.
"""

import argparse
import random
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from rich.console import Console
from rich.table import Table
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import npu_strategy

SUBJECTS = (
    "The film",
    "This book",
    "Our hotel room",
    "The soup",
    "Her latest album",
    "The service",
)
VERDICTS = (
    (
        "was dreadful",
        "was a waste of money",
        "bored me",
        "was worse than I had feared",
        "is a mess",
    ),
    ("was wonderful", "was worth every penny", "delighted me", "could not be better", "is a gem"),
)
DROPOUTS = ("dropout", "attention_dropout", "seq_classif_dropout")
# The gradients agree to rounding. But that can put a ReLU's input on the other side of zero, after
# which AdamW takes the two runs apart by about 1e-3.
TOLERANCE = 5e-3


class SentimentClassifier(pl.LightningModule):
    def __init__(self, name: str, labels: int, dropout: bool):
        super().__init__()
        rates = {} if dropout else dict.fromkeys(DROPOUTS, 0.0)
        self.model = AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=labels, **rates
        ).train()
        self.losses = []

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.losses.append(loss.item())
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-5)


def read_reviews(path):
    if path is None:
        return [
            (label, f"{subject} {verdict}.")
            for label, verdicts in enumerate(VERDICTS)
            for verdict in verdicts
            for subject in SUBJECTS
        ]
    lines = (line.split("\t", 1) for line in path.read_text().splitlines() if line.strip())
    return [(int(label), text) for label, text in lines]


def fine_tune(arguments, **placement):
    """The loss of each step."""
    pl.seed_everything(0)
    reviews = read_reviews(arguments.data)
    random.shuffle(reviews)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)

    def collate(samples):
        labels, texts = zip(*samples, strict=True)
        batch = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        batch["labels"] = torch.tensor(labels)
        return batch

    labels = 1 + max(label for label, _ in reviews)
    model = SentimentClassifier(arguments.model, labels, dropout=not arguments.compare)
    trainer = pl.Trainer(
        accelerator="npu",
        max_steps=arguments.steps,
        logger=False,
        enable_checkpointing=False,
        **placement,
    )
    trainer.fit(model, DataLoader(reviews, arguments.batch_size, collate_fn=collate))
    return model.losses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="or a folder")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--devices", default="auto", help="a count, or ids such as 0,2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=14)
    parser.add_argument("--compare", action="store_true")
    arguments = parser.parse_args()

    curves = {"npu_dp": fine_tune(arguments, strategy="npu_dp", devices=arguments.devices)}
    if arguments.compare:
        curves["One device"] = fine_tune(arguments, devices=1)
    table = Table("Step", *curves, title="Loss")
    for step, losses in enumerate(zip(*curves.values(), strict=True), start=1):
        table.add_row(str(step), *(f"{loss:.6f}" for loss in losses))
    Console().print(table)
    print(f"Ran on: {npu_strategy.describe()}")
    if arguments.compare:
        gaps = [abs(a - b) for a, b in zip(*curves.values(), strict=True)]
        print(f"Largest difference: {max(gaps):.1e}")
        if not all(gap <= TOLERANCE for gap in gaps):
            sys.exit(f"The curves differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
