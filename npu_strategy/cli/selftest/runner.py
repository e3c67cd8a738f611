"""Runs the checks one after another, goes on after a failure, and reports on them all."""

import platform
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from npu_strategy import _config, _runtime
from npu_strategy.cli.checkup import versions
from npu_strategy.cli.selftest.checks import CHECKS, Check, Unavailable

Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Outcome:
    check: str
    status: Status
    seconds: float
    #: The traceback of a failure, or what a skipped check lacks.
    detail: str = ""


@dataclass(frozen=True)
class Report:
    machine: dict[str, str]
    outcomes: list[Outcome]

    def count(self, status: Status) -> int:
        return sum(outcome.status == status for outcome in self.outcomes)

    def markdown(self) -> str:
        lines = ["## npu-strategy selftest", ""]
        lines += [f"- {name}: {value}" for name, value in self.machine.items()]
        lines += ["", "| Check | Result | Seconds |", "|---|---|---|"]
        for outcome in self.outcomes:
            reason = f": {outcome.detail}" if outcome.status == "skipped" else ""
            lines.append(f"| {outcome.check} | {outcome.status}{reason} | {outcome.seconds:.1f} |")
        for outcome in self.outcomes:
            if outcome.status == "failed":
                lines += ["", f"### {outcome.check}", "", "```", outcome.detail.rstrip(), "```"]
        statuses: tuple[Status, ...] = ("passed", "failed", "skipped")
        totals = ", ".join(f"{self.count(status)} {status}" for status in statuses)
        return "\n".join([*lines, "", f"Checks: {totals}."])


def run(
    starting: Callable[[str], None] = lambda check: None,
    checks: Sequence[Check] = CHECKS,
    devices: Sequence[torch.device] = (),
) -> Report:
    """Run the checks on the devices, by default on all that are visible.

    ``starting`` is told of each check beforehand, so that a hang or a crash can be placed.
    """
    _runtime.start()
    machine = _machine()
    devices = devices or [torch.device("npu", index) for index in range(_runtime.device_count())]
    outcomes = []
    for check in checks:
        name = check.__name__.replace("_", " ")
        starting(name)
        began = time.monotonic()
        status, detail = _attempt(check, devices)
        outcomes.append(Outcome(name, status, time.monotonic() - began, detail))
    return Report(machine, outcomes)


def _attempt(check: Check, devices: Sequence[torch.device]) -> tuple[Status, str]:
    try:
        torch.manual_seed(0)
        check(devices)
    except Unavailable as missing:
        return "skipped", str(missing)
    except Exception:
        return "failed", traceback.format_exc()
    return "passed", ""


def _machine() -> dict[str, str]:
    chip = _runtime.npu().get_device_name(0)
    facts = {
        "Ran on": _runtime.describe(),
        "Devices": f"{_runtime.device_count()} x {chip}",
        "Host": f"{platform.platform()}, Python {platform.python_version()}",
        "Config": _config.current().model_dump_json(exclude_unset=True),
    }
    if _config.current().runtime == "ascend" and (toolkit := _runtime.find_cann()):
        facts["CANN"] = toolkit.version or "unknown version"
    return facts | {name: version or "not installed" for name, version in versions().items()}
