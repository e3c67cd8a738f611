"""What ``accelerate launch`` must get right before it starts processes on NPUs."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from npu_strategy import runtime
from npu_strategy.errors import ConfigError

_MASK = "ASCEND_RT_VISIBLE_DEVICES"


def config_file(arguments: Namespace) -> Any:
    """Accelerate's own file, whose `distributed_type` does not reach the arguments."""
    from accelerate.commands.config import config_args

    if arguments.config_file is None and not Path(config_args.default_config_file).is_file():
        return None
    return config_args.load_config_from_file(arguments.config_file)


def is_meant_for_npus(file: Any) -> bool:
    """Whether a distributed launch wants NPUs, even though it has found none."""
    if file is not None and file.distributed_type == "MULTI_NPU":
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
    if not distributed:
        return
    processes, rest = divmod(arguments.num_processes, arguments.num_machines)
    if rest:
        raise ConfigError(
            f"num_processes counts all machines, and {arguments.num_processes} cannot be shared "
            f"evenly among {arguments.num_machines}."
        )
    if processes > len(devices):
        raise ConfigError(
            f"{processes} processes on this machine need an NPU each, and it has only {devices}. "
            "Lower num_processes, or select more devices."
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
