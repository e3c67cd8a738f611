"""What users stored with release 1a9fee4 still opens. That release wrote the files beside this."""

import importlib
import json
import pickle
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

from npu_strategy import cli
from tests.config.support import unconfigured
from tests.lightning.support import classifier, loader, make_trainer
from tests.support.ranks import launch
from tests.support.versions import is_older

HERE = Path(__file__).parent


@pytest.mark.no_device
def test_a_config_gives_the_same_settings(capsys):
    with unconfigured():
        assert cli.main(["check", "--json", str(HERE / "job.yaml")]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads((HERE / "job.json").read_text())


def resumed_and_unbroken(file, strategy):
    def fit(seed, **resume):
        model = classifier(pl)
        torch.manual_seed(seed)
        trainer = make_trainer(pl, devices=1, strategy=strategy, max_epochs=2)
        trainer.fit(model, loader(shuffle=True), **resume)
        assert (trainer.strategy.root_device.type, trainer.global_step) == ("npu", 6)
        return model.state_dict()

    return fit(1, ckpt_path=HERE / file), fit(0)


@pytest.mark.skipif(is_older("pytorch-lightning", "2.5.3"), reason="it shuffles twice on resuming")
@pytest.mark.parametrize(("file", "strategy"), [("one-device.ckpt", "auto"), ("ddp.ckpt", "ddp")])
def test_a_checkpoint_resumes_with_its_random_state(file, strategy):
    [(resumed, unbroken)] = launch(resumed_and_unbroken, file, strategy, hosts=0)
    torch.testing.assert_close(resumed, unbroken)


def test_pickles_of_public_classes_load():
    stored = pickle.loads((HERE / "objects.pickle").read_bytes())
    for name, cls in stored["classes"].items():
        module, _, attribute = f"npu_strategy.{name}".rpartition(".")
        assert cls is getattr(importlib.import_module(module), attribute)
    x = torch.arange(3.0, device="npu:0")
    assert stored["kernel"](x, 3).tolist() == [0, 3, 12]
    assert stored["differentiable"](x).tolist() == [0, 2, 4]
    batches = [(str(batch.device), batch.tolist()) for batch in stored["loader"]]
    assert batches == [("npu:1", [0, 1]), ("npu:1", [2, 3])]
    trainer = make_trainer(pl, devices=2, strategy=stored["strategy"])
    assert trainer.strategy._ddp_kwargs == {"find_unused_parameters": True}
