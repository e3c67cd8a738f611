"""The options that several commands share."""

import argparse
from typing import TYPE_CHECKING

from npu_strategy import _env
from npu_strategy.errors import ConfigError, UserError

if TYPE_CHECKING:
    from npu_strategy._config import Override

NO_CONFIG = "{}"


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-c",
        "--config",
        metavar="FILE",
        help="a YAML file, or a preset such as sim (default: $NPU_STRATEGY_CONFIG)",
    )
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--devices", metavar="IDS", help="ids (0,1 or 0-3), a count, or all")
    parser.add_argument(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="override one setting, as in allocator.limit=80%%; may be repeated",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def add_script(parser: argparse.ArgumentParser, help: str) -> None:
    parser.usage = "%(prog)s [options] SCRIPT [ARGS ...]"
    add_config(parser)
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a Python module")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]", help=help)


def script(arguments: argparse.Namespace, command: str) -> list[str]:
    """Return the script and its arguments, or raise if there is none."""
    words: list[str] = arguments.command
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise UserError(f"name a script, as in: npu-strategy {command} --config sim train.py")
    # Python would read a notebook's JSON as one dict, and might end well without running a cell.
    if words[0].endswith(".ipynb") and not arguments.module:
        raise UserError(
            f"{words[0]} is a notebook; convert it first, with: jupyter nbconvert --to script FILE"
        )
    return words


def source(arguments: argparse.Namespace) -> str:
    """Return the configuration that was named, or else an empty one."""
    named: str | None = arguments.config
    if named is None:
        return _env.config_name() or NO_CONFIG
    if not named.strip():
        raise ConfigError("the name of the config is empty; is a shell variable unset?")
    return named


def overrides(arguments: argparse.Namespace) -> "list[Override]":
    """Return the settings that `--set` and `--devices` give."""
    from npu_strategy._config import Override, parse_value

    found = []
    for assignment in arguments.set:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise ConfigError(f"--set {assignment}: expected KEY=VALUE, as in allocator.limit=80%")
        origin = f"--set {key}"
        value = parse_value(text, origin)
        found.append(Override(tuple(key.strip().split(".")), value, origin))
    if arguments.devices is not None:
        if not arguments.devices.strip():
            raise ConfigError("--devices is empty; give ids such as 0,1, a count, or all")
        found.append(Override(("devices",), arguments.devices, "--devices"))
    return found


def activate(arguments: argparse.Namespace) -> None:
    """Apply the command's configuration to this process and to what it starts."""
    from npu_strategy import _config, _runtime

    _runtime.check_enabled()  # Otherwise the job would ignore its config.
    _config.activate(source(arguments), overrides(arguments))
