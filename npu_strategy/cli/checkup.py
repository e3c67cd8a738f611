"""Gathers what ``doctor`` reports. Imports no torch."""

import argparse
import platform
from dataclasses import asdict
from importlib import metadata
from typing import Any

from npu_strategy import config, runtime
from npu_strategy._build import build
from npu_strategy.cli import options, probe
from npu_strategy.config.activation import preview
from npu_strategy.config.devices import count_installed
from npu_strategy.config.plan import Plan
from npu_strategy.errors import BuildError, ConfigError
from npu_strategy.runtime import Problem

_FRAMEWORKS = ("npu-strategy", "torch", "torch-npu", "pytorch-lightning", "lightning", "accelerate")


def gather(arguments: argparse.Namespace) -> dict[str, Any]:
    problems: list[Problem] = []
    source = options.source(arguments)
    plan = _activate(source, arguments, problems)
    chosen = plan.config.runtime if plan else None
    # A broken config hides which runtime was meant, so only what both need is judged.
    findings = runtime.diagnose(chosen or "sim")
    problems += findings.problems
    if chosen == "sim" and not problems:
        problems += _build_simulator()

    outcome = probe.Outcome()
    if findings.installation.torch:
        outcome = probe.examine(start_devices=not problems, timeout=arguments.timeout)
        problems += _probe_problems(outcome, chosen)

    physical = dict(enumerate(plan.physical or ())) if plan else {}
    cann = findings.cann and {
        "version": findings.cann.version,
        "path": str(findings.cann.acl.parent),
    }
    notes = list(plan.notes) if plan else []
    if problems and chosen == "ascend":
        notes.append("with no NPU at hand, use the simulator: npu-strategy doctor --config sim")
    return {
        "versions": {"python": platform.python_version()} | {n: _version(n) for n in _FRAMEWORKS},
        "config": None if source == options.NO_CONFIG else source,
        "runtime": chosen,
        "lane": findings.lane.value if plan else None,
        "cann": cann,
        "driver_devices": count_installed(),
        "devices": [
            device | {"physical": physical.get(i)} for i, device in enumerate(outcome.devices)
        ],
        "capabilities": outcome.capabilities,
        "problems": [asdict(problem) for problem in problems],
        "notes": notes,
    }


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _activate(source: str, arguments: argparse.Namespace, problems: list[Problem]) -> Plan | None:
    try:
        overrides = options.overrides(arguments)
        plan = preview(source, overrides)
        config.activate(source, overrides)
    except ConfigError as error:
        problems.append(Problem(str(error), "Correct this; `npu-strategy check` tests it quickly."))
        return None
    return plan


def _build_simulator() -> list[Problem]:
    try:
        for part in runtime.parts():
            build(part)
    except BuildError as error:
        return [Problem(str(error), "Correct this, then run `npu-strategy build`.")]
    return []


def _probe_problems(outcome: probe.Outcome, chosen: str | None) -> list[Problem]:
    if outcome.refusal:
        return [Problem(outcome.refusal, "Correct this, and run `npu-strategy doctor` again.")]
    if not outcome.failure:
        return []
    if not outcome.torch_imports:
        fix = (
            'Run `python -c "import torch"` for the whole error. Source CANN\'s set_env.sh if the '
            "missing library is CANN's; otherwise reinstall torch, and torch-npu if you use it."
        )
        return [Problem(f"`import torch` {outcome.failure}", fix)]
    if chosen == "sim":
        fix = "Remove any injected faults, and allocator settings that need real NPUs."
    else:
        fix = (
            "Check that `npu-smi info` shows them as healthy, and that you may open /dev/davinci*. "
            "CANN's log is in ~/ascend/log."
        )
    return [Problem(f"Starting the devices {outcome.failure}", fix)]
