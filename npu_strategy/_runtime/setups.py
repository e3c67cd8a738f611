"""Describes a rank's set-up, and finds what keeps the set-ups of a job's ranks from fitting."""

import os
import re
import socket
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from npu_strategy import _env
from npu_strategy._backend import Installation, npu
from npu_strategy._runtime import lifecycle, network, rank_table
from npu_strategy._runtime.ascend import find_cann

# The variables that decide how ranks exchange data, each with what HCCL takes if it is unset.
_SHARED_VARIABLES = {
    "HCCL_BUFFSIZE": "200",
    "HCCL_DETERMINISTIC": "false",
    "HCCL_ALGO": "unset",
    "HCCL_OP_EXPANSION_MODE": "unset",
    "HCCL_OP_RETRY_ENABLE": "unset",
}
_USUAL_EXPANSION = {"an A2": "host", "an A3": "ai_cpu", "a 950": "ai_cpu"}
# HCCL tells these generations apart, but not the models of one, such as the 910B2 and the 910B3.
_GENERATIONS = {
    r"Ascend910B\d": "an A2",
    "Ascend910_93": "an A3",
    "Ascend910": "a first-generation 910",
    "Ascend950": "a 950",
}
_NODE_VARIABLES = ("GROUP_RANK", "NODE_RANK", "SLURM_NODEID")
_UNKNOWN = "unknown"
_MOST_NAMED = 4


class Fault(NamedTuple):
    #: The name under which `hccl.warn_only` lists its kind.
    check: str
    text: str


@dataclass(frozen=True)
class Setup:
    """What one rank tells rank 0."""

    host: str
    #: It is equal for the ranks of one kernel.
    machine: str
    #: It is equal for the ranks that have the same interfaces and routes.
    network: str
    #: It is equal for the ranks of one launcher's node that see the same devices.
    node: str
    #: The id of its NPU, as in ASCEND_RT_VISIBLE_DEVICES.
    device: int
    #: By check, the versions and settings that all ranks must share.
    shared: dict[str, dict[str, str]]
    #: The checks that may only warn. It is None if the rank has not asked for us.
    warn_only: list[str] | None
    #: Its address on the route to the master.
    route: str | None


def describe(device: int, table: rank_table.RankTable | None) -> Setup:
    """Return the set-up of this rank, which uses ``npu:device``. This starts no device."""
    installed, cann = Installation.find(), find_cann()
    packages = {"torch": installed.torch, "torch-npu": installed.torch_npu}
    # A build's label, such as +cpu, depends on where the wheel came from.
    versions = {key: p.version.partition("+")[0] if p else "absent" for key, p in packages.items()}
    chip = generation(npu().get_device_name(device))
    shared = {
        "versions": versions | {"CANN": (cann and cann.version) or _UNKNOWN},
        "chip": {"The chip": chip},
        "settings": _settings(chip),
        "rank_table": {rank_table.VARIABLE: _name_of(table)},
    }
    boot = Path("/proc/sys/kernel/random/boot_id")
    machine = boot.read_text().strip() if boot.exists() else socket.gethostname()
    number = next(filter(None, map(os.environ.get, _NODE_VARIABLES)), "0")
    route = network.route_to_master()
    return Setup(
        host=socket.gethostname(),
        machine=machine,
        network=f"{machine} {_namespace('net')}",
        node=f"{machine} {_namespace('net')} {_namespace('mnt')} {_control_groups()} {number}",
        device=_unmasked(device),
        shared=shared,
        warn_only=warn_only(),
        route=route.address if route else None,
    )


def warn_only() -> list[str] | None:
    """Return the checks that may only warn, or None in a job that has not asked for us."""
    if not lifecycle.is_asked_for():
        return None
    from npu_strategy import _config

    return list(_config.current().hccl.warn_only or ())


def generation(chip: str) -> str:
    return next((name for start, name in _GENERATIONS.items() if re.match(start, chip)), chip)


def _settings(chip: str) -> dict[str, str]:
    """Return the shared variables, spelt so that values which mean the same to HCCL are equal."""
    found = {
        name: os.environ.get(name, "").replace(" ", "").lower() or usual
        for name, usual in _SHARED_VARIABLES.items()
    }
    mode = found["HCCL_OP_EXPANSION_MODE"]
    synonyms = {"unset": _USUAL_EXPANSION.get(chip, mode), "aicpu_ts": "ai_cpu"}
    found["HCCL_OP_EXPANSION_MODE"] = synonyms.get(mode, mode)
    # Each level that is left out is off.
    levels = sorted(re.findall(r"l[0-9]:1", found["HCCL_OP_RETRY_ENABLE"]))
    found["HCCL_OP_RETRY_ENABLE"] = ",".join(levels) or "off"
    return found


def _name_of(table: rank_table.RankTable | None) -> str:
    if table is None:
        return "not in use"
    return f"a table with checksum {table.checksum}" if table.checksum else _UNKNOWN


def _namespace(kind: str) -> int:
    return Path("/proc/self/ns", kind).stat().st_ino


def _control_groups() -> str:
    """A scheduler may show each task only its own NPU, which each then knows by the same number."""
    groups = Path("/proc/self/cgroup")
    return groups.read_text(errors="replace") if groups.exists() else ""


def _unmasked(device: int) -> int:
    ids = re.findall(r"[0-9]+", os.environ.get(_env.MASK, ""))
    return int(ids[device]) if device < len(ids) else device


def compare(setups: Sequence[Setup], table: rank_table.RankTable | None) -> Iterator[Fault]:
    """Yield the faults among the set-ups, which are in the order of ranks. `table` is rank 0's."""
    yield from _differences(setups)
    yield from _shared_devices(setups)
    if table and table.size == len(setups):
        yield from _split_servers(setups, table)


def merge(faults: Sequence[Iterable[Fault]], setups: Sequence[Setup]) -> Iterator[Fault]:
    """Yield once each fault that ranks have found by themselves, with the hosts that found it."""
    finders = defaultdict(list)
    for rank, own in enumerate(faults):
        for fault in own:
            finders[fault].append(rank)
    for fault, ranks in finders.items():
        yield Fault(fault.check, f"On {_hosts(ranks, setups)}: {fault.text}")


def _differences(setups: Sequence[Setup]) -> Iterator[Fault]:
    for check, names in setups[0].shared.items():
        for name in names:
            holders = defaultdict(list)
            for rank, setup in enumerate(setups):
                holders[setup.shared[check][name]].append(rank)
            # What a host cannot tell is no evidence of a difference.
            holders.pop(_UNKNOWN, None)
            if len(holders) > 1:
                each = (f"{value} on {_hosts(ranks, setups)}" for value, ranks in holders.items())
                text = f"{name} is {', but '.join(each)}. Make it the same on every host."
                yield Fault(check, text)


def _shared_devices(setups: Sequence[Setup]) -> Iterator[Fault]:
    users = defaultdict(list)
    for rank, setup in enumerate(setups):
        users[setup.node, setup.device].append(rank)
    shared = [ranks for ranks in users.values() if len(ranks) > 1]
    for ranks in shared[:_MOST_NAMED]:
        first = setups[ranks[0]]
        text = (
            f"On {first.host}, ranks {ranks} use the same NPU, {first.device}. Start one process "
            f"for each NPU, and see that {_env.MASK} leaves each its own."
        )
        yield Fault("devices", text)


def _split_servers(setups: Sequence[Setup], table: rank_table.RankTable) -> Iterator[Fault]:
    """Find the table's servers whose ranks run on several machines. Pods of one machine may."""
    split = [
        (server, ranks)
        for server, ranks in table.servers.items()
        if len({setups[rank].machine for rank in ranks}) > 1
    ]
    for server, ranks in split[:_MOST_NAMED]:
        text = (
            f"{rank_table.VARIABLE} puts ranks {ranks} on the server {server}, but they run on "
            f"{_hosts(ranks, setups)}. {rank_table.FIX}"
        )
        yield Fault("rank_table", text)


def _hosts(ranks: Sequence[int], setups: Sequence[Setup]) -> str:
    """Name the first few hosts of these ranks, each with the first of its ranks among them."""
    first: dict[tuple[str, str], int] = {}
    for rank in ranks:  # Hosts that were made from one image may have one name.
        first.setdefault((setups[rank].host, setups[rank].network), rank)
    names = [f"{host} (rank {rank})" for (host, _), rank in first.items()]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
