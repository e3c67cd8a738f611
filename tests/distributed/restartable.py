"""A script for launchers: a fit that loses a rank once, and resumes from its checkpoint."""

import json
import os
import signal
import sys
from pathlib import Path

import pytorch_lightning as pl

from tests.distributed.test_trainer import Regression
from tests.support import placement, regression

directory, victim = Path(sys.argv[1]), int(sys.argv[2])
checkpoint = directory / "last.ckpt"
resuming = checkpoint.exists()
(directory / f"{os.getpid()}.pid").touch()


class Crashes(Regression):
    def on_train_batch_start(self, batch, index):
        if not resuming and (self.current_epoch, index, self.global_rank) == (1, 1, victim):
            os.kill(os.getpid(), signal.SIGKILL)


trainer = pl.Trainer(
    accelerator="npu",
    strategy="npu_ddp",
    max_epochs=regression.EPOCHS,
    callbacks=pl.callbacks.ModelCheckpoint(directory, "last", enable_version_counter=False),
    logger=False,
    enable_progress_bar=False,
)
model = Crashes()
trainer.fit(model, ckpt_path=checkpoint if resuming else None)
regression.assert_matches_one_cpu(model.net.state_dict())
report = [resuming, placement.observe(trainer.strategy.root_device)]
(directory / f"{trainer.global_rank}.done").write_text(json.dumps(report))
