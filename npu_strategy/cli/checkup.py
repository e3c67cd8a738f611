"""Gathers what ``doctor`` reports. Imports no torch."""

import argparse
import os
import platform
from dataclasses import asdict
from typing import Any

from npu_strategy import _config, _env, _runtime, _sim
from npu_strategy._backend import Installation, Problem, find_package
from npu_strategy._build import build
from npu_strategy.cli import network, options, probe
from npu_strategy.errors import BuildError, ConfigError

_FRAMEWORKS = ("npu-strategy", "torch", "torch-npu", "pytorch-lightning", "lightning", "accelerate")
_TRY_AGAIN = "Correct this, and run `npu-strategy doctor` again."


def gather(arguments: argparse.Namespace) -> dict[str, Any]:
    """Examine the config, the installation and the devices, and return the report as data."""
    problems: list[Problem] = []
    source = options.source(arguments)
    plan = _activate(source, arguments, problems)
    chosen = plan.config.runtime if plan else None
    # A broken config hides which runtime was meant, so only what both need is judged.
    backend = _runtime.choose(chosen or "sim")
    problems += backend.problems()
    if _env.is_on(_env.DISABLE):
        problems.append(Problem(f"{_env.DISABLE} has turned npu_strategy off.", "Unset it."))
    if chosen == "sim" and not problems:
        problems += _build_simulator()

    outcome = probe.Outcome()
    if Installation.find().torch:
        outcome = probe.examine(start_devices=not problems, timeout=arguments.timeout)
        problems += _probe_problems(outcome, chosen)
        problems += [Problem(cause, _TRY_AGAIN) for cause in outcome.incompatible]

    physical = dict(enumerate(plan.physical or ())) if plan else {}
    toolkit = _runtime.find_cann() if chosen == "ascend" else None
    cann = toolkit and {"version": toolkit.version, "path": str(toolkit.acl.parent)}
    notes = list(plan.notes) if plan else []
    notes += _config.stray_variables(os.environ)
    if problems and chosen == "ascend":
        notes.append("with no NPU at hand, use the simulator: npu-strategy doctor --config sim")
    return {
        "versions": {"python": platform.python_version()} | versions(),
        "config": None if source == options.NO_CONFIG else source,
        "runtime": chosen,
        "lane": backend.title if plan else None,
        "cann": cann,
        "driver_devices": _config.count_installed(),
        "devices": [
            device | {"physical": physical.get(i)} for i, device in enumerate(outcome.devices)
        ],
        "capabilities": outcome.capabilities,
        "network": network.examine(),
        "patches": outcome.patches,
        "problems": [asdict(problem) for problem in problems],
        "notes": notes,
    }


def versions() -> dict[str, str | None]:
    return {name: getattr(find_package(name), "version", None) for name in _FRAMEWORKS}


def _activate(
    source: str, arguments: argparse.Namespace, problems: list[Problem]
) -> _config.Plan | None:
    """Apply the config and return its plan, or add its error to `problems` and return None."""
    try:
        overrides = options.overrides(arguments)
        plan = _config.preview(source, overrides)
        _config.activate(source, overrides)
    except ConfigError as error:
        problems.append(Problem(str(error), "Correct this; `npu-strategy check` tests it quickly."))
        return None
    return plan


def _build_simulator() -> list[Problem]:
    try:
        for part in _sim.choose().parts():
            build(part)
    except BuildError as error:
        return [Problem(str(error), "Correct this, then run `npu-strategy build`.")]
    return []


def _probe_problems(outcome: probe.Outcome, chosen: str | None) -> list[Problem]:
    """Turn what went wrong in the probe's process into a problem with a fix."""
    if outcome.refusal:
        return [Problem(outcome.refusal, _TRY_AGAIN)]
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
