"""`npu_dp` and `npu_dp_sharded` against one CPU: weights, logs, outputs and attributes."""

import dataclasses
import functools

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from tests.lightning.cases import CASES
from tests.lightning.support import make_trainer
from tests.parallel.support import devices_of

TOLERANCE = 1e-5


class Witness(pl.Callback):
    def __init__(self):
        self.history = []

    def on_train_batch_end(self, trainer, module, outputs, *args):
        self.history.append(plain({"outputs": outputs, "logs": trainer.callback_metrics}))

    on_validation_batch_end = on_train_batch_end

    def on_train_end(self, trainer, module):
        self.history.append(plain(trainer.callback_metrics))


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().clone()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(plain, value)]
    return value


def assert_matches(found, expected, path="run"):
    assert type(found) is type(expected), path
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), path
        for key in expected:
            assert_matches(found[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list):
        assert len(found) == len(expected), path
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_matches(*pair, f"{path}[{index}]")
    elif isinstance(expected, torch.Tensor | np.ndarray | float):
        torch.testing.assert_close(
            found, expected, atol=TOLERANCE, rtol=TOLERANCE, msg=lambda text: f"{path}: {text}"
        )
    else:
        assert found == expected, path


def run(case, **options):
    model, witness, devices = case(), Witness(), set()
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(Spy(devices))
    trainer = make_trainer(pl, max_epochs=2, callbacks=[witness], **case.trainer_options, **options)
    trainer.fit(model, Batches(model), Batches(model))
    result = {
        "weights": plain(model.state_dict()),
        "history": witness.history,
        "attributes": plain({name: getattr(model, name) for name in case.kept}),
        "predictions": plain(trainer.predict(model, Batches(model))),
    }
    return result, devices


@dataclasses.dataclass(eq=False)
class Spy:
    devices: set

    def __call__(self, module, args, output):
        self.devices.update(devices_of(output))


class Batches:
    def __init__(self, model):
        self.make = model.batches

    def __iter__(self):
        return iter(self.make())

    def __len__(self):
        return len(self.make())


@functools.cache
def on_one_cpu(case):
    return run(case, accelerator="cpu")[0]


def cases():
    """`make test` runs every sixth case on four devices. CI's vendor lane repeats only those."""
    for index, name in enumerate(CASES):
        for devices in (2, 3, 4):
            is_quick = devices == 4 and index % 6 == 0
            marks = [] if is_quick else [pytest.mark.full, pytest.mark.one_lane]
            yield pytest.param(name, devices, marks=marks)


@pytest.mark.parametrize(("name", "devices"), list(cases()))
def test_matches_one_cpu(name, devices, caplog, recwarn):
    case = CASES[name]
    found, used = run(case, strategy="npu_dp", devices=devices)
    assert used == set(range(devices))
    assert_matches(found, on_one_cpu(case))
    lines = [*caplog.messages, *(str(warning.message) for warning in recwarn)]
    assert not [line for line in lines if line.startswith("npu_dp") and "were summed" not in line]


def sharded_cases():
    """A few cases run by default. All run before a release."""
    usual = ("TiedFrozenUnused", "AssignsToData", "AccumulatesAndClips")
    for name in CASES:
        yield pytest.param(name, marks=[] if name in usual else [pytest.mark.release])


@pytest.mark.parametrize("name", list(sharded_cases()))
def test_sharded_matches_one_cpu(name):
    case = CASES[name]
    found, used = run(case, strategy="npu_dp_sharded", devices=4)
    assert used == {0, 1, 2, 3}
    assert_matches(found, on_one_cpu(case))
