"""What ``accelerate launch`` must get right before it starts processes on NPUs."""

import difflib
import os
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from npu_strategy import runtime
from npu_strategy.errors import ConfigError

_MASK = "ASCEND_RT_VISIBLE_DEVICES"
# The sections whose keys the launcher reads as its own options, and the prefix that it adds.
_SECTIONS = {"dynamo_config": "dynamo_", "fsdp_config": "fsdp_", "parallelism_config": ""}
_KEYS_WITHOUT_AN_OPTION = {"fsdp_ignored_modules"}


def is_meant_for_npus(arguments: Namespace) -> bool:
    """Whether a distributed launch wants NPUs, even though it has found none."""
    if getattr(_config_file(arguments), "distributed_type", None) == "MULTI_NPU":
        return True
    has_torch_npu = runtime.diagnose("ascend").installation.torch_npu is not None
    return has_torch_npu and not torch.accelerator.is_available()


def check(arguments: Namespace, *, distributed: bool) -> None:
    """Refuse a launch that the devices cannot serve, and put `gpu_ids` in the order CANN needs."""
    runtime.require()
    devices = _visible_devices()
    if arguments.gpu_ids not in (None, "all"):
        devices = _select(arguments.gpu_ids, devices)
        arguments.gpu_ids = ",".join(map(str, devices))
    if distributed and arguments.num_machines > 1:
        _check_machines(arguments)
    # Also when not distributed: with a single device, Accelerate starts one process in silence.
    processes = (arguments.num_processes or 1) // arguments.num_machines
    if processes > len(devices):
        raise ConfigError(
            f"{processes} processes on this machine need an NPU each, and it has only {devices}. "
            "Lower num_processes, or select more devices."
        )


def warn_of_ignored_settings(arguments: Namespace) -> None:
    from accelerate.commands.launch import launch_command_parser

    file = _config_file(arguments)
    if arguments.enable_cpu_affinity or getattr(file, "enable_cpu_affinity", False):
        warnings.warn(
            "Accelerate's enable_cpu_affinity does nothing on NPUs. To have torch_npu bind "
            "processes to cores, set CPU_AFFINITY_CONF=1.",
            stacklevel=1,
        )
    known = {action.dest for action in launch_command_parser()._actions} | _KEYS_WITHOUT_AN_OPTION
    for section, prefix in _SECTIONS.items():
        for key in getattr(file, section, None) or ():
            if (name := prefix + key.removeprefix(prefix)) not in known:
                close = difflib.get_close_matches(name, known, n=1)
                hint = f" Did you mean {close[0]}?" if close else ""
                warnings.warn(f"Accelerate ignores {key} in {section}.{hint}", stacklevel=1)


def _config_file(arguments: Namespace) -> Any:
    """Accelerate's own file, not all of which reaches the arguments."""
    from accelerate.commands.config import config_args

    if arguments.config_file is None and not Path(config_args.default_config_file).is_file():
        return None
    return config_args.load_config_from_file(arguments.config_file)


def _check_machines(arguments: Namespace) -> None:
    """Each of these would leave the machines waiting for one another."""
    machines = arguments.num_machines
    if arguments.num_processes % machines:
        raise ConfigError(
            f"num_processes counts all machines, and {arguments.num_processes} cannot be shared "
            f"evenly among {machines}."
        )
    if arguments.main_process_port == 0:
        raise ConfigError(
            "With main_process_port 0, each machine would pick a port of its own. Name one."
        )
    if int(arguments.machine_rank or 0) >= machines:
        raise ConfigError(
            f"machine_rank counts from 0, so among {machines} machines it cannot be "
            f"{arguments.machine_rank}."
        )


def _visible_devices() -> list[int]:
    count = runtime.device_count()
    if mask := os.environ.get(_MASK):
        return sorted(int(word) for word in mask.split(",")[:count] if word.isdecimal())
    return list(range(count))


def _select(gpu_ids: str, visible: list[int]) -> list[int]:
    words = [word.strip() for word in gpu_ids.rstrip(", ").split(",")]
    if not all(word.isdecimal() for word in words):
        raise ConfigError(f"gpu_ids {gpu_ids!r} is not `all` or a list of ids such as '0,2'.")
    ids = sorted(map(int, words))
    if len(set(ids)) < len(ids):
        raise ConfigError(f"gpu_ids {gpu_ids!r} names a device twice.")
    if absent := [device for device in ids if device not in visible]:
        raise ConfigError(
            f"gpu_ids {gpu_ids!r} names NPU {absent[0]}, and this job may use only {visible}. "
            f"These are the machine's own ids, as in {_MASK}."
        )
    return ids
