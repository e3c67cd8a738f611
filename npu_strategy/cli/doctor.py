"""Show what is installed, which devices start, and how to mend each problem."""

import argparse
from collections.abc import Iterator
from typing import Any

from npu_strategy.cli import options
from npu_strategy.cli.output import print_json, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    options.add_json(parser)
    parser.add_argument(
        "--patches", action="store_true", help="list every patch, not only those with a problem"
    )
    parser.add_argument(
        "--timeout",
        metavar="TIME",
        type=_seconds,
        default=180.0,
        help="how long the devices may take to start (default: 180s)",
    )


def execute(arguments: argparse.Namespace) -> int:
    from npu_strategy.cli.checkup import gather

    report = gather(arguments)
    if arguments.json:
        print_json(report)
    else:
        _print(report, all_patches=arguments.patches)
    return 1 if report["problems"] else 0


def _seconds(text: str) -> float:
    from npu_strategy._config import duration

    try:
        return duration(text, 0.001, 86400, "ms")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _print(report: dict[str, Any], *, all_patches: bool) -> None:
    from npu_strategy.cli import network

    count = len(report["problems"])
    print(f"{count or 'No'} problem{'' if count == 1 else 's'} found.\n")
    for problem in report["problems"]:
        print_table("Problem", problem.items(), style="red")
    print_table("Notes", ([note] for note in report["notes"]), style="yellow")
    versions = report["versions"].items()
    print_table("Versions", ((name, version or "not installed") for name, version in versions))
    print_table("Runtime", _runtime_rows(report))
    simulated = report["runtime"] == "sim"
    print_table("Devices", (_device_row(device, simulated) for device in report["devices"]))
    capabilities = (report["capabilities"] or {}).items()
    print_table("Capabilities", ((name, "yes" if has else "no") for name, has in capabilities))
    print_table("Network", network.rows(report["network"]))
    shown = [p for p in report["patches"] if all_patches or not p["state"].startswith("applied")]
    print_table("Patches", ((patch["state"], patch["target"]) for patch in shown))


def _runtime_rows(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "config", report["config"] or "none"
    yield "lane", report["lane"] or "unknown"
    if report["runtime"] != "ascend":
        return
    if cann := report["cann"]:
        yield "CANN", f"{cann['version'] or 'unknown version'} in {cann['path']}"
    else:
        yield "CANN", "not found"
    count = report["driver_devices"]
    yield "driver", "not found" if count is None else f"{count} devices"


def _device_row(device: dict[str, Any], simulated: bool) -> tuple[str, ...]:
    which = "" if device["physical"] is None else f" {device['physical']}"
    return (
        device["name"],
        f"{'simulated' if simulated else 'physical'} device{which}",
        device["chip"],
        f"{device['free'] / 2**30:.1f} of {device['memory'] / 2**30:.1f} GiB free",
    )
