"""Runs the checks one after another, and goes on after a failure."""

import importlib.metadata
import platform
import time
import traceback
from collections.abc import Callable

import torch

from npu_strategy import runtime
from npu_strategy.selftest.checks import CHECKS, Check, Unavailable
from npu_strategy.selftest.report import Outcome, Report, Status

_PACKAGES = ("npu-strategy", "torch", "torch-npu", "pytorch-lightning", "accelerate")


def run(starting: Callable[[str], None] = lambda check: None) -> Report:
    """``starting`` is told of each check beforehand, so that a hang or a crash can be placed."""
    runtime.start()
    machine = _machine()
    devices = [torch.device("npu", index) for index in range(runtime.device_count())]
    outcomes = []
    for check in CHECKS:
        name = check.__name__.replace("_", " ")
        starting(name)
        began = time.monotonic()
        status, detail = _attempt(check, devices)
        outcomes.append(Outcome(name, status, time.monotonic() - began, detail))
    return Report(machine, outcomes)


def _attempt(check: Check, devices: list[torch.device]) -> tuple[Status, str]:
    try:
        torch.manual_seed(0)
        check(devices)
    except Unavailable as missing:
        return "skipped", str(missing)
    except Exception:
        return "failed", traceback.format_exc()
    return "passed", ""


def _machine() -> dict[str, str]:
    chip = torch.get_device_module("npu").get_device_name(0)
    facts = {
        "Ran on": runtime.describe(),
        "Devices": f"{runtime.device_count()} x {chip}",
        "Host": f"{platform.platform()}, Python {platform.python_version()}",
        "Config": runtime.config().model_dump_json(exclude_unset=True),
    }
    if toolkit := runtime.diagnose(runtime.config().runtime).cann:
        facts["CANN"] = toolkit.version or "unknown version"
    for name in _PACKAGES:
        try:
            facts[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            facts[name] = "not installed"
    return facts
