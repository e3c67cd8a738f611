"""Lets a test start from no configuration, although the test process has one."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from npu_strategy._config import activation, devices, load
from npu_strategy.errors import ConfigError

CONFIGS = Path(__file__).parents[2] / "configs"
EXAMPLES = sorted(CONFIGS.glob("*.yaml"))

_OURS = (
    "NPU_STRATEGY_CONFIG",
    "NPU_STRATEGY_APPLIED",
    "NPU_SIM_",
    "HCCL_",
    "ASCEND_RT_",
    "PYTORCH_",
)


@contextmanager
def unconfigured():
    environ = {name: value for name, value in os.environ.items() if not name.startswith(_OURS)}
    with (
        mock.patch.dict(os.environ, environ, clear=True),
        mock.patch.object(devices, "count_installed", return_value=None),
        new_process(),
    ):
        yield


@contextmanager
def new_process():
    """Forgets all but the environment, which is what a child starts with."""
    with (
        mock.patch.multiple(activation, _active=None, _activated_here=False),
        mock.patch.dict(os.environ),
    ):
        yield


def refusal(source, action=load):
    with pytest.raises(ConfigError) as caught:
        action(source)
    return str(caught.value)
