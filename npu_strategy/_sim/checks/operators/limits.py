"""Records the direct calls of `npu_*` operators that the simulator itself refuses."""

import threading
from collections.abc import Mapping
from typing import Any

from npu_strategy._sim.checks import findings
from npu_strategy._sim.checks.operators import wording

_MASK_REPORT = "https://github.com/huggingface/diffusers/pull/13490"
_recording = threading.Event()


def start_recording() -> None:
    _recording.set()


def record_broken_limit(operator: str, limit: str, arguments: Mapping[str, Any]) -> None:
    if _recording.is_set():
        report = _MASK_REPORT if _is_mask_of_one_row(limit, arguments.get("atten_mask")) else None
        findings.record(wording.broken_limit(operator, limit, report))


def _is_mask_of_one_row(limit: str, mask: Any) -> bool:
    return limit.startswith("the mask has one of the shapes") and mask.shape[1:-1] == (1, 1)
