"""What the checks have found in this process."""

import threading
from collections import Counter
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]
#: A file and a line of the user's code.
Line = tuple[str, int]


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: Severity
    operator: str
    message: str
    evidence: str = ""
    remedy: str = ""


_lock = threading.Lock()
_counts: Counter[tuple[Finding, Line | None]] = Counter()


def record(finding: Finding) -> None:
    """Count one occurrence, at the user's line that led to the running operator."""
    with _lock:
        _counts[finding, None] += 1


def recorded() -> Counter[tuple[Finding, Line | None]]:
    with _lock:
        return _counts.copy()
