"""The files in which the processes of a job leave what they have found, one for each process."""

import json
import os
import threading
from dataclasses import asdict, dataclass
from pathlib import Path

DIRECTORY = "NPU_STRATEGY_PREFLIGHT"
STEPS = "NPU_STRATEGY_PREFLIGHT_STEPS"
#: Once a file of this name is in the directory, every process saves its record and ends.
STOP = "stop"
LESS_MEMORY = "Use a smaller batch, activation checkpointing or npu_fsdp."


@dataclass(frozen=True)
class Entry:
    """A finding at one place."""

    kind: str
    severity: str
    operator: str
    message: str
    evidence: str
    remedy: str
    file: str | None
    line: int | None
    #: The line of a library through which the user's line reached the operator.
    via: str | None
    count: int
    bytes: int


@dataclass(frozen=True)
class Record:
    entries: list[Entry]
    #: Each physical device with the most bytes that the process has held on it.
    peaks: list[tuple[int, int]]
    steps: int
    started: float
    saved: float


def directory() -> Path | None:
    return Path(name) if (name := os.environ.get(DIRECTORY)) else None


def save(record: Record, path: Path) -> None:
    partial = path.with_suffix(f".{threading.get_ident()}")
    partial.write_text(json.dumps(asdict(record)))
    partial.replace(path)


def load_all(folder: Path) -> list[Record]:
    loaded = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    return [Record(**data | {"entries": [Entry(**e) for e in data["entries"]]}) for data in loaded]
