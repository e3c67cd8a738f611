"""The profiler that knows the NPU. torch's own sees only the host's side of its operators."""

import importlib
import warnings
from collections.abc import Mapping
from typing import Any

from npu_strategy.runtime import startup
from npu_strategy.runtime.diagnosis import Lane


def module() -> Any:
    """``torch_npu.profiler``, or under the built-in device ``torch.profiler``, which it mirrors."""
    startup.require()
    owner = "torch" if startup.lane() is Lane.BUILT_IN else "torch_npu"
    return importlib.import_module(f"{owner}.profiler")


def create(schedule: Mapping[str, int] | None, *, host: bool = True, **options: Any) -> Any:
    """A ``profile`` of the device and, if `host`, of the host."""
    profiler = module()
    kinds = profiler.ProfilerActivity
    if startup.lane() is Lane.ASCEND:
        activities = [kinds.CPU, kinds.NPU] if host else [kinds.NPU]
    else:
        activities = [kinds.CPU]
        warnings.warn(
            "The simulator has no device profiler. This trace holds the host's times, which say "
            "nothing of an NPU's.",
            stacklevel=1,
        )
    steps = profiler.schedule(**schedule) if schedule else None
    return profiler.profile(activities=activities, schedule=steps, **options)
