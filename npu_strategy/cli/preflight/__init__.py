"""Run a script on the simulator, and report what would fail, crawl or race on Ascend."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from npu_strategy.cli import options, run
from npu_strategy.errors import UserError

if TYPE_CHECKING:
    from npu_strategy._config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_script(parser, "a Python script or a program; all that follows it is passed on")
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the report there")
    parser.add_argument("--strict", action="store_true", help="exit with 1 on a warning too")
    parser.add_argument("--steps", metavar="N", type=int, help="stop after N optimizer steps")


def execute(arguments: argparse.Namespace) -> int:
    from npu_strategy import _build, _runtime, _sim
    from npu_strategy._sim.checks import records
    from npu_strategy.cli.preflight import job, report, table

    command = run.command_of(arguments, "preflight")
    if arguments.steps is not None and arguments.steps < 1:
        raise UserError(f"--steps must be 1 or more, not {arguments.steps}")
    if arguments.steps and (command[1:3] == ["-m", "pytest"] or Path(command[0]).name == "pytest"):
        raise UserError("--steps would end pytest before it reports its failures. Leave it out")
    if (path := arguments.json) and not _can_write(path):
        raise UserError(f"--json: cannot write to {path}")
    config = _activate(arguments)
    backend = _sim.choose()
    _runtime.check(backend)
    with tempfile.TemporaryDirectory(prefix="npu-preflight-", ignore_cleanup_errors=True) as folder:
        os.environ[records.DIRECTORY] = folder
        os.environ[records.STEPS] = str(arguments.steps or "")
        # With its queue, torch_npu calls CANN from a thread that knows nothing of the user's lines.
        os.environ["TASK_QUEUE_ENABLE"] = "0"
        for part in backend.parts():
            _build.build(part)
        status = job.run(command, Path(folder))
        found = report.build(records.load_all(Path(folder)), config, backend.describe(), status)
        job.end_helpers(Path(folder))
    if path:
        path.write_text(json.dumps(found, indent=2) + "\n")
    sys.stderr.flush()
    table.show(found)
    failing = ("error", "warning") if arguments.strict else ("error",)
    return 1 if any(finding["severity"] in failing for finding in found["findings"]) else status


def _can_write(path: Path) -> bool:
    if path.exists():
        return not path.is_dir() and os.access(path, os.W_OK)
    return path.parent.is_dir() and os.access(path.parent, os.W_OK)


def _activate(arguments: argparse.Namespace) -> "Config":
    """The user's config, on simulated devices that by default have the real chip's memory."""
    from npu_strategy import _config, _runtime
    from npu_strategy.cli.preflight.chips import CAPACITY

    _runtime.check_enabled()
    source = options.source(arguments)
    overrides = [*options.overrides(arguments), _config.Override(("runtime",), "sim", "preflight")]
    sim = _config.preview(source, overrides).config.sim
    if "memory" not in sim.model_fields_set and sim.chip in CAPACITY:
        overrides.append(_config.Override(("sim", "memory"), CAPACITY[sim.chip], "preflight"))
    return _config.activate(source, overrides)
