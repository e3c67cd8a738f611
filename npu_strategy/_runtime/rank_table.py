"""Reads the rank table from which torch_npu would have HCCL make the job's communicator."""

import hashlib
import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_log = logging.getLogger("npu_strategy")

VARIABLE = "RANK_TABLE_FILE"
FIX = f"Correct it, or unset {VARIABLE}: HCCL needs no table."


class UnusableError(Exception):
    """The variable names a file that torch_npu goes on without. The message says why."""


class MalformedError(UnusableError):
    """torch_npu gives the file to HCCL, which rejects it."""


@dataclass(frozen=True)
class RankTable:
    path: Path
    #: It is equal for tables that differ only in their spacing and the order of their keys.
    checksum: str | None
    #: The number of ranks. It is None for another layout, or a table that is being filled in.
    size: int | None
    #: The ranks of each server, if the layout names servers.
    servers: dict[str, list[int]]

    def size_problem(self, size: int) -> str | None:
        """Say why a job of `size` ranks cannot use this table, if it cannot.

        torch_npu does not compare the two. With a longer table every rank waits for the absent
        ones, and with a shorter one the listed ranks reduce among themselves while the rest wait.
        """
        if self.size in (None, size):
            return None
        return f"{VARIABLE}={self.path} lists {self.size} ranks, but the job has {size}. {FIX}"


def read() -> RankTable | None:
    """Return the table that the environment names, or None if it names none."""
    if not (name := os.environ.get(VARIABLE)):
        return None
    path = Path(name)
    if not os.access(path, os.R_OK) or not path.is_file():
        raise UnusableError(f"{VARIABLE}={path} is not a readable file")
    # Each file that Kubernetes mounts from a ConfigMap is a link.
    if path.is_symlink():
        raise UnusableError(f"{VARIABLE}={path} is a link")
    try:
        return _parse(path, json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        reason = f"it lacks a {error}" if isinstance(error, KeyError) else error
        raise MalformedError(f"{VARIABLE}={path} is not a rank table ({reason})") from None


def find() -> RankTable | None:
    """Return the table that HCCL will use, if any. One that it will not use is logged."""
    try:
        table = read()
    except UnusableError as error:
        # A platform may name a link or an absent file in every job, which its users cannot change.
        level = logging.WARNING if isinstance(error, MalformedError) else logging.INFO
        _log.log(level, "%s, so torch_npu goes on without it.", error)
        return None
    if table and table.checksum is None:
        _log.warning("HCCL waits up to 30 minutes for %s=%s to be completed.", VARIABLE, table.path)
    return table


def _parse(path: Path, table: Any) -> RankTable:
    if not isinstance(table, dict):
        raise TypeError("it holds no JSON object")
    checksum = hashlib.sha256(json.dumps(table, sort_keys=True).encode()).hexdigest()[:8]
    if table.get("version") == "2.0":  # This is the layout of the 950, which has its own reader.
        return RankTable(path, checksum, len(table["rank_list"]), {})
    if str(path.resolve()).partition(".json")[1:] != (".json", ""):
        raise ValueError("HCCL needs a path that has .json at its end, and only there")
    if _text(table, "status") != "completed":
        return RankTable(path, None, None, {})
    if "version" not in table or _text(table, "version") == "1.1":
        return RankTable(path, checksum, None, {})
    if table["version"] not in ("1.0", "1.2"):
        raise ValueError(f"HCCL knows no version {table['version']}")
    servers = {
        _text(server, "server_id"): [_rank_of(device) for device in server["device"]]
        for server in table["server_list"]
    }
    if "server_count" in table and int(_text(table, "server_count")) != len(table["server_list"]):
        raise ValueError("its server_count is not the number of its servers")
    if len(servers) < len(table["server_list"]):
        raise ValueError("two servers have one server_id")
    ranks = sorted(rank for members in servers.values() for rank in members)
    if not ranks or ranks != list(range(len(ranks))):
        raise ValueError("its rank ids do not count from 0 without a gap or a repeat")
    return RankTable(path, checksum, len(ranks), servers)


def _rank_of(device: Any) -> int:
    _text(device, "device_id")
    return int(_text(device, "rank_id"))


def _text(holder: Any, key: str) -> str:
    value = holder[key]
    if not isinstance(value, str):
        raise TypeError(f"its {key} must be in quotes")
    return value
