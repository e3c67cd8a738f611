"""Merges the records of a job's processes into the report, as it is written in JSON."""

from dataclasses import asdict, replace
from typing import Any

from npu_strategy._config import Config
from npu_strategy._config.values import format_size
from npu_strategy._sim.checks.records import LESS_MEMORY, Entry, Record
from npu_strategy.cli.preflight.chips import CAPACITY

SEVERITIES = ("error", "warning", "note")


def build(records: list[Record], config: Config, ran_on: str, status: int) -> dict[str, Any]:
    devices = _devices(records, config)
    entries = [entry for record in records for entry in record.entries]
    entries += [_too_large(device) for device in devices if _exceeds(device)]
    if not devices and not any(entry.kind == "memory" for entry in entries):
        entries.append(_failed_early() if status else _unused())
    return {
        "version": 1,
        "ran_on": ran_on,
        "status": status,
        "steps": max((record.steps for record in records), default=0),
        "findings": list(map(asdict, _merged(entries))),
        "devices": devices,
    }


def _merged(entries: list[Entry]) -> list[Entry]:
    totals: dict[Entry, Entry] = {}
    for entry in entries:
        key = replace(entry, count=0, bytes=0)
        known = totals.get(key, key)
        totals[key] = replace(key, count=known.count + entry.count, bytes=known.bytes + entry.bytes)
    return sorted(
        totals.values(),
        key=lambda e: (SEVERITIES.index(e.severity), e.kind, -e.bytes, -e.count, e.line or 0),
    )


def _devices(records: list[Record], config: Config) -> list[dict[str, Any]]:
    used = sorted({device for record in records for device, _ in record.peaks})
    return [
        {
            "id": device,
            "chip": config.sim.chip,
            "peak_bytes": max(_held(records, device, record.started) for record in records),
            "capacity_bytes": CAPACITY.get(config.sim.chip),
        }
        for device in used
    ]


def _held(records: list[Record], device: int, moment: float) -> int:
    """The sum of the peaks of the processes that were alive together."""
    alive = (record for record in records if record.started <= moment <= record.saved)
    return sum(dict(record.peaks).get(device, 0) for record in alive)


def _exceeds(device: dict[str, Any]) -> bool:
    return bool(device["capacity_bytes"] and device["peak_bytes"] > device["capacity_bytes"])


def _too_large(device: dict[str, Any]) -> Entry:
    return _about_the_job(
        "memory",
        f"device {device['id']} held more than the {format_size(device['capacity_bytes'])} of an "
        f"{device['chip']}",
        "The peak includes cached blocks, which an allocator gives up when memory runs short.",
        LESS_MEMORY,
    )


def _unused() -> Entry:
    return _about_the_job(
        "not_checked",
        "the job used no NPU, so nothing was checked",
        "",
        'Ask for one, as with accelerator="npu" or .to("npu").',
    )


def _failed_early() -> Entry:
    message = "the job failed before it was seen to use an NPU, so nothing was checked"
    return _about_the_job("not_checked", message, "", "Mend its error first.")


def _about_the_job(kind: str, message: str, evidence: str, remedy: str) -> Entry:
    return Entry(kind, "warning", "", message, evidence, remedy, None, None, None, 1, 0)
