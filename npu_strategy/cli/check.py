"""Validate a config, and show the settings, devices and environment that it gives."""

import argparse
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from npu_strategy.cli import options
from npu_strategy.cli.output import print_json, print_table
from npu_strategy.errors import UserError

if TYPE_CHECKING:
    from npu_strategy._config import Plan

_IN_BYTES = ("allocator.limit", "sim.memory")
_UNITS = {"hccl.buffer_size": "MiB"} | dict.fromkeys(
    ("hccl.connect_timeout", "hccl.exec_timeout", "sim.jitter", "sim.kernel_timeout"), "s"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        help="a YAML file, or a preset such as sim (default: $NPU_STRATEGY_CONFIG)",
    )
    parser.add_argument("-c", "--config", help=argparse.SUPPRESS)
    options.add_overrides(parser)
    options.add_json(parser)
    parser.add_argument("--schema", action="store_true", help="print the JSON Schema for editors")


def execute(arguments: argparse.Namespace) -> int:
    from npu_strategy._backend import check_tuning
    from npu_strategy._config import examine, json_schema

    if arguments.schema:
        print_json(json_schema())
        return 0
    if arguments.file is not None:
        if arguments.config is not None:
            raise UserError("check takes one config: give FILE or --config")
        arguments.config = arguments.file
    source = options.source(arguments)
    if arguments.config is None and source == options.NO_CONFIG:
        raise UserError("nothing to check; name a file or a preset, as in: npu-strategy check sim")
    plan = examine(source, options.overrides(arguments))
    check_tuning(plan.config.allocator.tuning())
    report = _report(plan)
    if arguments.json:
        print_json(report)
    else:
        _print(report)
    return 0


def _report(plan: "Plan") -> dict[str, Any]:
    """Return the plan as the data that `--json` prints, and from which the tables are made."""
    from npu_strategy._backend import Installation
    from npu_strategy._config import stray_variables

    config = plan.config
    notes = [*plan.notes, *stray_variables({**os.environ, **plan.variables})]
    if config.as_cuda and Installation.find().torch_npu is None:
        notes.append("as_cuda needs torch-npu, which is not installed here")
    unused = set() if config.runtime == "sim" else {"sim"}
    devices = None
    if plan.physical is not None:
        devices = {f"npu:{index}": physical for index, physical in enumerate(plan.physical)}
    return {
        "settings": config.model_dump(mode="json", exclude_none=True, exclude=unused),
        "overridden_by": {".".join(override.keys): override.origin for override in plan.overrides},
        "devices": devices,
        "environment": plan.variables | dict.fromkeys(plan.unset),
        "notes": notes,
    }


def _print(report: dict[str, Any]) -> None:
    origins = report["overridden_by"]
    print_table(
        "Settings",
        (
            (key, _format(key, value), f"from {origins[key]}" if key in origins else "")
            for key, value in _flatten(report["settings"])
        ),
    )
    kind = "simulated" if report["settings"]["runtime"] == "sim" else "physical"
    if report["devices"] is None:
        rows = [("all", "every NPU of the machine that runs the job; this one has no driver")]
    else:
        rows = [(name, f"{kind} device {device}") for name, device in report["devices"].items()]
    print_table("Devices", rows)
    variables = report["environment"].items()
    print_table("Environment", ((name, value or "(unset)") for name, value in variables))
    print_table("Notes", ([note] for note in report["notes"]), style="yellow")


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each setting under its dotted key."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif key == "faults":
            for index, fault in enumerate(value):
                yield f"{prefix}{key}.{index}", " ".join(f"{k}={v}" for k, v in fault.items())
        else:
            yield prefix + key, value


def _format(key: str, value: Any) -> str:
    from npu_strategy._config import format_size

    if key in _IN_BYTES:
        return format_size(value) if isinstance(value, int) else f"{value * 100:g}%"
    if key == "devices" and isinstance(value, int):
        return f"the first {value}"
    return value if isinstance(value, str) else json.dumps(value) + _UNITS.get(key, "")
