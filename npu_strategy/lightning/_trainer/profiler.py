"""The Trainer's profiler for NPUs."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from npu_strategy import _runtime

from .upstream import pl

_SCHEDULE = {"wait": 1, "warmup": 1, "active": 3, "repeat": 1}
# By stage, the action whose end is the end of a step.
_STEPS = {
    "fit": "run_training_batch",
    "validate": ".validation_step",
    "test": ".test_step",
    "predict": ".predict_step",
}


class NPUProfiler(pl.profilers.Profiler):
    """Writes a trace of some steps for each rank, with `torch_npu.profiler`.

    Args:
        dirpath: Where traces go. By default, the Trainer's `log_dir`.
        filename: Goes into each trace's name, with the stage and the rank.
        schedule: The arguments of `torch_npu.profiler.schedule`. By default, steps 3 to 5.
        options: For `torch_npu.profiler.profile`, such as `record_shapes=True`.
    """

    def __init__(
        self,
        dirpath: str | Path | None = None,
        filename: str | None = None,
        schedule: Mapping[str, int] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dirpath, filename)
        self._schedule = schedule or _SCHEDULE
        self._options = options
        self._profile: Any = None
        self._ranges: dict[str, Any] = {}

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        _runtime.require()
        self._finish()
        super().setup(stage, local_rank, log_dir)
        write = _runtime.profiler().tensorboard_trace_handler(
            os.fspath(self.dirpath or "."), self._prepare_filename(extension="")
        )
        self._profile = _runtime.profile(
            self._schedule, **{"on_trace_ready": write} | self._options
        )
        self._profile.start()

    def start(self, action_name: str) -> None:
        # An epoch's range would outlast the recording.
        if self._profile is not None and action_name != "run_training_epoch":
            self._ranges[action_name] = torch.profiler.record_function(action_name).__enter__()

    def stop(self, action_name: str) -> None:
        if action_name in self._ranges:
            self._ranges.pop(action_name).__exit__(None, None, None)
            if self._stage and action_name.endswith(_STEPS[self._stage]):
                self._profile.step()

    def teardown(self, stage: str | None) -> None:
        self._finish()
        super().teardown(stage)

    def _finish(self) -> None:
        while self._ranges:
            self._ranges.popitem()[1].__exit__(None, None, None)
        if self._profile is not None:
            self._profile.stop()
            self._profile = None
