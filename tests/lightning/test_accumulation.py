"""`npu_dp` sends the weights once for accumulated batches, and sums their gradients once."""

from collections import Counter

import pytest
import torch
from torch import nn

from npu_strategy import comm
from tests.lightning.support import classifier, loader, make_trainer


@pytest.fixture
def collectives(monkeypatch):
    def count(name, stock):
        monkeypatch.setattr(comm, name, lambda *args: calls.update([name]) or stock(*args))

    calls = Counter()
    for name in ("broadcast_coalesced", "reduce_add_coalesced"):
        count(name, getattr(comm, name))
    return calls


def test_the_trainer(pl, collectives):
    def train(**options):
        model, options = classifier(pl), options | {"gradient_clip_val": 0.1}
        trainer = make_trainer(pl, accumulate_grad_batches=3, num_sanity_val_steps=0, **options)
        trainer.fit(model, loader(50), loader())
        return model.state_dict()

    before = torch.npu.memory_allocated(1)
    torch.testing.assert_close(train(strategy="npu_dp", devices=4), train(accelerator="cpu"))
    # Five batches make two steps, and the three validation batches share one more broadcast.
    assert collectives == {"broadcast_coalesced": 3, "reduce_add_coalesced": 2}
    assert torch.npu.memory_allocated(1) <= before


def test_fabric(lf, collectives):
    def train(**options):
        torch.manual_seed(0)
        fabric = lf.Fabric(**options)
        model = fabric.setup(nn.Linear(6, 3))
        for number, (x, _) in enumerate(fabric.setup_dataloaders(loader())):
            with fabric.no_backward_sync(model, enabled=number < 2):
                fabric.backward(model(x).square().mean())
        return [weight.grad.cpu() for weight in model.parameters()]

    found = train(accelerator="npu", strategy="npu_dp", devices=2)
    torch.testing.assert_close(found, train(accelerator="cpu"))
    assert collectives == {"broadcast_coalesced": 1, "reduce_add_coalesced": 1}
