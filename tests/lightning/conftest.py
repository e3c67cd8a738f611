import importlib
import logging
import os

import pytest


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def pl(request):
    return importlib.import_module(request.param)


@pytest.fixture(params=["lightning_fabric", "lightning.fabric"])
def lf(request):
    return importlib.import_module(request.param)


@pytest.fixture(autouse=True)
def _leave_nothing_behind(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    caplog.set_level(logging.WARNING, "npu_strategy")
    yield
    os.environ.clear()
    os.environ.update(environment)
