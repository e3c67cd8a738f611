"""Apart from `support`, so that workers need not import Lightning."""

import json
from pathlib import Path

import pytorch_lightning as pl
import torch

from tests.data.support import in_the_ring, number_of


class Recorder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(100, 1)
        self.seen = []

    def training_step(self, batch):
        self.seen.append((number_of(batch), batch.device.index, in_the_ring(batch)))
        return self.layer(batch).sum()

    def on_train_end(self):
        path = Path(self.trainer.default_root_dir, f"rank{self.global_rank}.json")
        path.write_text(json.dumps(self.seen))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-6)
