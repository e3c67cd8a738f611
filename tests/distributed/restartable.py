"""A script for launchers: a fit that resumes from its checkpoint, and whose rank 1 dies once."""

import os
import signal
import sys
from pathlib import Path

import pytorch_lightning as pl

from tests.distributed.test_trainer import Regression
from tests.support import regression

directory = Path(sys.argv[1])
checkpoint = directory / "last.ckpt"
resuming = checkpoint.exists()
(directory / f"{os.getpid()}.pid").touch()


class Crashes(Regression):
    def on_train_batch_start(self, batch, index):
        if not resuming and (self.current_epoch, index, self.global_rank) == (1, 1, 1):
            os.kill(os.getpid(), signal.SIGKILL)


trainer = pl.Trainer(
    accelerator="npu",
    devices=2,
    max_epochs=regression.EPOCHS,
    callbacks=pl.callbacks.ModelCheckpoint(directory, "last", enable_version_counter=False),
    logger=False,
    enable_progress_bar=False,
)
model = Crashes()
trainer.fit(model, ckpt_path=checkpoint if resuming else None)
regression.assert_matches_one_cpu(model.net.state_dict())
(directory / f"{trainer.global_rank}.done").write_text(f"resumed: {resuming}")
