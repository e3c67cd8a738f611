"""Lightning and Accelerate build a loader again around their own sampler."""

import pytest
import torch
from torch.utils.data import DistributedSampler

from npu_strategy.data import DataLoader
from tests.data.support import Numbered, number_of
from tests.support.peers import Peer


def in_the_ring(batch):
    return not batch.untyped_storage().resizable()


@pytest.mark.parametrize("made_in_a_hook", [False, True])
def test_lightning_injects_its_sampler(made_in_a_hook):
    from lightning_fabric.utilities.data import _replace_dunder_methods, _update_dataloader
    from pytorch_lightning.utilities.data import _update_dataloader as update_for_the_trainer

    def make():
        return DataLoader(Numbered(), 1, shuffle=True, num_workers=1, device="npu:2")

    if made_in_a_hook:
        with _replace_dunder_methods(torch.utils.data.DataLoader, "dataset"):
            loader = make()
    else:
        loader = make()
    sampler = DistributedSampler(loader.dataset, num_replicas=2, rank=1, shuffle=False)
    for update in (_update_dataloader, update_for_the_trainer):
        seen = [(number_of(b), b.device.index, in_the_ring(b)) for b in update(loader, sampler)]
        assert [number for number, _, _ in seen] == list(range(1, 24, 2))
        assert seen[-1][1:] == (2, True)


def test_a_trainer_takes_its_batches_from_the_ring(tmp_path):
    import pytorch_lightning as pl

    from tests.lightning.support import make_trainer

    seen = []

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(100, 1)

        def training_step(self, batch):
            seen.append((number_of(batch), batch.device.index, in_the_ring(batch)))
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-6)

    loader = DataLoader(Numbered(8), num_workers=1, persistent_workers=True)
    with torch.npu.device(0):
        make_trainer(pl, devices=[1], max_epochs=2, default_root_dir=tmp_path).fit(Model(), loader)
    assert seen[8:] == [(number, 1, True) for number in range(8)]


def shard_with_accelerate():
    from accelerate import skip_first_batches
    from accelerate.data_loader import prepare_data_loader

    loader = DataLoader(Numbered(), num_workers=1)
    device = torch.device("npu:0")
    shard = prepare_data_loader(
        loader, device, num_processes=2, process_index=1, put_on_device=True
    )
    return [
        [(number_of(batch), in_the_ring(batch)) for batch in batches]
        for batches in (shard, skip_first_batches(shard, 9))
    ]


@pytest.mark.full
def test_accelerate_shards_it_and_keeps_the_ring():
    with Peer(daemon=False) as process:
        whole, resumed = process(shard_with_accelerate)
    assert [number for number, _ in whole] == list(range(1, 24, 2))
    assert whole[-3:] == resumed == [(19, True), (21, True), (23, True)]
