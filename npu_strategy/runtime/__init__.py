"""Chooses the runtime and the owner of ``torch.npu``, once per process, and starts them.

Code above this package never asks which it got: it probes :func:`capabilities`. Importing the
package imports neither torch nor the configuration's dependencies.
"""

from npu_strategy.runtime.device import (
    Capabilities,
    all_in_plain_format,
    capabilities,
    checked_stream,
    current_stream,
    describe,
    device_count,
    host_addresses,
    in_plain_format,
    is_available,
    npu_index,
    raw_stream,
)
from npu_strategy.runtime.diagnosis import Findings, Lane, Problem, diagnose
from npu_strategy.runtime.startup import config, configure, parts, require, start

__all__ = [
    "Capabilities",
    "Findings",
    "Lane",
    "Problem",
    "all_in_plain_format",
    "capabilities",
    "checked_stream",
    "config",
    "configure",
    "current_stream",
    "describe",
    "device_count",
    "diagnose",
    "host_addresses",
    "in_plain_format",
    "is_available",
    "npu_index",
    "parts",
    "raw_stream",
    "require",
    "start",
]
