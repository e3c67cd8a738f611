"""A script for the launchers of two hosts: a fit that resumes from its checkpoint if it has one.

With the argument `stall`, the second host stops in the second epoch of the first attempt.
"""

import json
import signal
import socket
import sys
from pathlib import Path

import pytorch_lightning as pl

from tests.distributed.test_trainer import QUIET, Regression
from tests.support import regression

directory, stalls = Path(sys.argv[1]), "stall" in sys.argv
checkpoint = directory / "last.ckpt"
resuming = checkpoint.exists()


class Stalls(Regression):
    def on_train_batch_start(self, batch, index):
        if stalls and not resuming and (self.current_epoch, index, self.global_rank) == (1, 1, 1):
            (directory / "stalled").touch()
            signal.pause()


trainer = pl.Trainer(
    accelerator="npu",
    strategy="npu_ddp",
    devices=1,
    num_nodes=2,
    max_epochs=regression.EPOCHS,
    callbacks=pl.callbacks.ModelCheckpoint(directory, "last", enable_version_counter=False),
    **QUIET | {"enable_checkpointing": True},
)
model = Stalls()
trainer.fit(model, ckpt_path=checkpoint if resuming else None)
regression.assert_matches_one_cpu(model.net.state_dict())
device = str(trainer.strategy.root_device)
report = {"host": socket.gethostname(), "device": device, "resumed": resuming}
(directory / f"{trainer.global_rank}.json").write_text(json.dumps(report))
