"""Run a script with accelerate launch, one process per device, under a config."""

import argparse
import json
import os
import sys
import tempfile
from typing import Any, NoReturn

from npu_strategy._env import MASK
from npu_strategy.cli import options
from npu_strategy.cli.run import replace_process
from npu_strategy.errors import NPUUnavailableError, UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_script(
        parser, "a Python script and its arguments; after --, accelerate launch's options may lead"
    )


def execute(arguments: argparse.Namespace) -> NoReturn:
    words = options.script(arguments, "launch")
    if not (arguments.module or words[0].startswith("-") or os.access(words[0], os.F_OK)):
        raise UserError(f"no such script: {words[0]}")
    from npu_strategy._runtime import cluster

    options.activate(arguments)
    launcher = [sys.executable, "-m", "accelerate.commands.launch"]
    flags = ["--config_file", _unnamed_file(accelerate_settings())]
    cluster.forget_pod()
    replace_process([*launcher, *flags, *["--module"] * arguments.module, *words])


def accelerate_settings() -> dict[str, Any]:
    """Return a stock Accelerate file for the active config. By default it uses every device."""
    from npu_strategy import _config

    settings = _config.current().accelerate.settings()
    if "num_machines" not in settings:
        settings = _platform_settings() | settings
    machines = settings.get("num_machines", 1)
    if "num_processes" not in settings:
        alone = settings.get("distributed_type") == "NO"
        settings["num_processes"] = 1 if alone else machines * device_count()
    kind = "MULTI_NPU" if settings["num_processes"] > 1 else "NO"
    for section, sharded in (("fsdp_config", "FSDP"), ("deepspeed_config", "DEEPSPEED")):
        kind = sharded if section in settings else kind
    defaults = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": kind,
        "mixed_precision": "no",
        "main_process_port": 0 if machines == 1 else 29500,  # 0 picks a free one
    }
    if machines > 1 and "main_process_ip" not in settings:
        raise UserError("accelerate.num_machines is above 1, so set accelerate.main_process_ip")
    return defaults | settings


def _platform_settings() -> dict[str, Any]:
    """Return Accelerate's settings for the hosts that MindCluster or ModelArts has provided."""
    from npu_strategy._runtime import cluster

    found = cluster.find()
    if found is None or found.hosts == 1:
        return {}
    return {
        "num_machines": found.hosts,
        "machine_rank": found.this_host,
        "main_process_ip": found.address,
        "main_process_port": found.port,
    }


def device_count() -> int:
    """Count the devices without importing torch, which the launcher is about to import."""
    from npu_strategy import _config, _runtime

    config = _config.current()
    installed = config.sim.devices if config.runtime == "sim" else _config.count_installed()
    if MASK in os.environ:
        installed = len(_config.parse_mask(os.environ[MASK], installed))
    if not installed:
        _runtime.check(_runtime.choose(config.runtime))
        raise NPUUnavailableError("no NPU is visible")
    return installed


def _unnamed_file(settings: dict[str, Any]) -> str:
    """Write the settings to a file with no name, and return a path to it that survives exec."""
    # conda builds Python without os.memfd_create.
    with tempfile.TemporaryFile("w") as file:
        json.dump(settings, file)
        descriptor = os.dup(file.fileno())
    os.set_inheritable(descriptor, True)
    return f"/proc/self/fd/{descriptor}"
