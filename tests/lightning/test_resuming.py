"""A resumed fit equals the unbroken one, from each checkpoint that the fit has written."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import npu_strategy
from tests.lightning.support import classifier, loader, make_trainer
from tests.support.ranks import launch
from tests.support.versions import is_older

pytestmark = [
    pytest.mark.one_lane,
    pytest.mark.skipif(is_older("pytorch-lightning", "2.5.3"), reason="it restarts its loaders"),
]

BATCHES = 3
EPOCHS = 4


def noise():
    return random.random() + np.random.rand() + np.random.randn() + torch.rand(()).item()


class Augmented(torch.utils.data.Dataset):
    def __init__(self, amount=0.1):
        self.amount = amount

    def __len__(self):
        return 2 * BATCHES

    def __getitem__(self, index):
        return torch.tensor([index + self.amount * noise()])


class Stream(IterableDataset):
    """It has no length, so Lightning reads it one batch ahead. Each rank has values of its own."""

    def __init__(self, first=0):
        self.first, self.next = first, first

    def __iter__(self):
        while self.next < self.first + 2 * BATCHES:
            self.next += 1
            yield torch.tensor([self.next + 0.1 * noise()])
        self.next = self.first

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Noisy(pl.LightningModule):
    def __init__(self, make_loader, validates):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(1, 1))
        self.make_loader, self.validates, self.log_of_run = make_loader, validates, []

    def train_dataloader(self):
        return self.make_loader()

    def val_dataloader(self):
        return self.make_loader() if self.validates == "alike" else DataLoader(Augmented(), 4)

    def on_train_epoch_start(self):
        noise()

    def training_step(self, batch, index):
        assert batch.device.type == "npu"
        rate = self.optimizers().param_groups[0]["lr"]
        self.log_of_run.append((self.current_epoch, index, batch.tolist(), rate))
        # Summed over the epoch, this is worse in the second epoch only.
        self.log("score", [1.0, 2.0, 0.5, 0.2][self.current_epoch], on_step=False, on_epoch=True)
        return (self.net(batch / 8) - noise()).square().mean()

    def validation_step(self, batch):
        self.log("seen", batch.mean() + noise())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        scheduler = {"scheduler": plateau, "monitor": "score"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


def fit(make_loader, saving=None, resume=None, validates=True, **options):
    pl.seed_everything(0, workers=True, verbose=False)
    if resume:  # Nothing may rely on the seed.
        noise(), torch.rand(1, device=f"npu:{os.environ.get('LOCAL_RANK', 0)}")
    model = Noisy(make_loader, validates)
    options = {"devices": 1, "max_epochs": EPOCHS, "num_sanity_val_steps": 1} | options
    if saving is not None:
        saver = pl.callbacks.ModelCheckpoint(
            "saved", "{step}", save_top_k=-1, enable_version_counter=False, **saving
        )
        options |= {
            "callbacks": [*options.get("callbacks", []), saver],
            "enable_checkpointing": True,
        }
    trainer = make_trainer(pl, limit_val_batches=1.0 if validates else 0, **options)
    trainer.fit(model, ckpt_path=resume)
    return trainer


def assert_goes_on_alike(resumed, unbroken, step):
    first, second = resumed.lightning_module, unbroken.lightning_module
    assert first.log_of_run == second.log_of_run[step:]
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
    assert resumed.callback_metrics.get("seen") == unbroken.callback_metrics.get("seen")
    counts = [trainer.fit_loop.epoch_loop._batches_that_stepped for trainer in (resumed, unbroken)]
    assert counts[0] == counts[1]


def check(make_loader, saving, steps, **options):
    unbroken = fit(make_loader, saving, **options)
    for step in steps:
        path = Path(f"saved/step={step}.ckpt")
        torch.load(path, weights_only=True)
        assert_goes_on_alike(fit(make_loader, resume=path, **options), unbroken, step)


def shuffled(kind=DataLoader, amount=0.1, **options):
    return lambda: kind(Augmented(amount), batch_size=2, shuffle=True, **options)


def own_generator(kind=DataLoader):
    return kind(Augmented(), 2, shuffle=True, generator=torch.Generator().manual_seed(5))


def by_epoch(kind=DataLoader, amount=0.1, **options):
    data = Augmented(amount)
    return lambda: kind(data, 2, sampler=DistributedSampler(data, 1, 0), **options)


def weighted():
    return StatefulDataLoader(Augmented(), 2, sampler=WeightedRandomSampler([1, 2, 3] * 2, 6))


def stream():
    return StatefulDataLoader(Stream(100 * pl.utilities.rank_zero_only.rank), 2)


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
MOMENTS = {
    "epoch end": {},
    "validation end": {"save_on_train_epoch_end": False},
    "last batch": {"every_n_train_steps": BATCHES},
}
LIMITS = {"epochs": {}, "steps": {"max_epochs": -1, "max_steps": EPOCHS * BATCHES}}


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("moment", MOMENTS)
def test_at_the_end_of_an_epoch(moment, limit):
    check(shuffled(), MOMENTS[moment], [BATCHES, 2 * BATCHES, 3 * BATCHES], **LIMITS[limit])
    if moment != "validation end":
        check(shuffled(), MOMENTS[moment], [BATCHES], validates=False, **LIMITS[limit])


@pytest.mark.parametrize(
    "make_loader",
    [
        pytest.param(own_generator, id="own generator"),
        pytest.param(by_epoch(num_workers=1), id="set_epoch and workers"),
        pytest.param(shuffled(**PERSISTENT), id="persistent workers"),
        pytest.param(shuffled(StatefulDataLoader), id="stateful"),
        pytest.param(stream, id="stream"),
        pytest.param(shuffled(StatefulDataLoader, **PERSISTENT), id="both", marks=pytest.mark.full),
        # Our workers are not forked from this process, so each takes seconds to import Lightning.
        pytest.param(
            shuffled(npu_strategy.data.DataLoader, num_workers=1, persistent_workers=True),
            id="ours",
            marks=pytest.mark.full,
        ),
    ],
)
def test_with_each_kind_of_loader(make_loader):
    check(make_loader, {}, [2 * BATCHES], validates=make_loader is stream or "alike")


def test_with_loaders_that_are_made_anew():
    check(shuffled(), {}, [BATCHES, 2 * BATCHES], reload_dataloaders_every_n_epochs=2)


@pytest.mark.parametrize(
    "make_loader",
    [
        pytest.param(shuffled(StatefulDataLoader), id="shuffled"),
        pytest.param(by_epoch(StatefulDataLoader), id="set_epoch"),
        pytest.param(lambda: own_generator(StatefulDataLoader), id="own generator"),
        pytest.param(shuffled(StatefulDataLoader, 0, num_workers=1), id="workers"),
        pytest.param(stream, id="stream"),
    ],
)
def test_in_mid_epoch_with_a_stateful_loader(make_loader):
    check(make_loader, {"every_n_train_steps": 1}, [1, 5], val_check_interval=2)


def test_in_mid_epoch_with_a_sampler_that_has_no_state():
    check(weighted, {"every_n_train_steps": 1}, [4, 8])


def test_after_a_validation_in_mid_epoch():
    options = {"val_check_interval": 2, "devices": 2, "strategy": "npu_dp"}
    check(shuffled(StatefulDataLoader), {}, [2, 5], **options)


@pytest.mark.parametrize(
    ("make_loader", "stop", "step"),
    [
        (shuffled(**PERSISTENT), {"max_epochs": 1}, BATCHES),
        (by_epoch(StatefulDataLoader), {"max_steps": 4}, 4),
    ],
)
def test_from_a_checkpoint_that_is_saved_after_the_fit(make_loader, stop, step):
    fit(make_loader, **stop).save_checkpoint("after.ckpt")
    assert_goes_on_alike(fit(make_loader, resume="after.ckpt"), fit(make_loader), step)


def test_other_loaders_than_the_saved_ones_are_left_to_lightning():
    fit(shuffled(StatefulDataLoader), {}, max_epochs=1)
    resumed = fit(shuffled(StatefulDataLoader, num_workers=1), resume="saved/step=3.ckpt")
    assert resumed.global_step == EPOCHS * BATCHES


def test_a_fit_may_resume_without_validation():
    make_trainer(
        pl,
        devices=1,
        callbacks=pl.callbacks.ModelCheckpoint(".", "last"),
        enable_checkpointing=True,
    ).fit(classifier(pl), loader(), loader())
    trainer = make_trainer(pl, devices=1, max_epochs=2)
    trainer.fit(classifier(pl), loader(), ckpt_path="last.ckpt")
    assert trainer.global_step == 6


def test_a_schedule_of_accumulation_holds_for_the_rest_of_the_epoch():
    def accumulating():
        return [pl.callbacks.GradientAccumulationScheduler({0: 2})]

    unbroken = fit(
        shuffled(StatefulDataLoader), {"every_n_train_steps": 1}, callbacks=accumulating()
    )
    resumed = fit(
        shuffled(StatefulDataLoader), resume="saved/step=3.ckpt", callbacks=accumulating()
    )
    assert_goes_on_alike(resumed, unbroken, BATCHES + 2)
    assert resumed.accumulate_grad_batches == 2


def resume_each_ranks_loader():
    ddp = {"devices": 2, "strategy": "npu_ddp"}
    check(stream, {"every_n_train_steps": 1}, [2, 3], **ddp)
    # Lightning wraps this loader's sampler, which has a generator of its own.
    check(shuffled(StatefulDataLoader), {"every_n_train_steps": 1}, [3, 4], **ddp)
    check(shuffled(StatefulDataLoader, 0, num_workers=1), {"every_n_train_steps": 1}, [3], **ddp)


@pytest.mark.full
def test_each_rank_gets_the_state_of_its_own_loader():
    launch(resume_each_ranks_loader)
