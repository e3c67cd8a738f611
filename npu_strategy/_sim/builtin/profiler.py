"""``torch_npu.profiler`` in the built-in lane: torch's profiler, recording the host."""

from collections.abc import Callable, Iterable
from enum import Enum
from types import SimpleNamespace
from typing import Any

import torch

from npu_strategy._sim.notices import warn_of_host_trace

ProfilerAction = torch.profiler.ProfilerAction
schedule = torch.profiler.schedule
ProfilerActivity = Enum("ProfilerActivity", "CPU NPU")

# These choose what the device profiler records.
_ExperimentalConfig = SimpleNamespace
ExportType = Enum("ExportType", "Text Db")
ProfilerLevel = Enum("ProfilerLevel", "Level0 Level1 Level2 Level_none")
AiCMetrics = Enum(
    "AiCMetrics",
    "AiCoreNone PipeUtilization ArithmeticUtilization Memory MemoryL0 MemoryUB MemoryAccess"
    " ResourceConflictRatio L2Cache",
)


class profile(torch.profiler.profile):
    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        experimental_config: object = None,
        **options: Any,
    ) -> None:
        if not activities or ProfilerActivity.NPU in activities:
            warn_of_host_trace()
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU], **options)


def tensorboard_trace_handler(
    dir_name: str | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[[profile], None]:
    handler: Any = torch.profiler.tensorboard_trace_handler(dir_name or ".", worker_name)
    return handler  # type: ignore[no-any-return]
