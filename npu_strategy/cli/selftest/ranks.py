"""Runs the self-test as one rank of a launcher's job, and joins the ranks' reports into one."""

import json
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta

import torch
import torch.distributed as dist

from npu_strategy import _runtime
from npu_strategy._runtime import distributed
from npu_strategy.cli.selftest import runner
from npu_strategy.cli.selftest.checks import CHECKS, GROUP_CHECKS
from npu_strategy.cli.selftest.launchers import Place
from npu_strategy.cli.selftest.runner import Outcome, Report

# A collective gives up in time for its failure to be reported, before a hung check ends the run.
_TIMEOUT = timedelta(minutes=5)


@contextmanager
def run(place: Place, starting: Callable[[str], None]) -> Iterator[Report]:
    """Check this rank's NPU and the job's collectives, and give every rank the whole report.

    No rank leaves the block before all have, since a launcher ends a job at its first failed rank.
    """
    _runtime.require()
    device = torch.device("npu", place.local_rank % _runtime.device_count())
    _runtime.npu().set_device(device)
    distributed.set_hccl_defaults(_TIMEOUT, one_host=place.one_host)
    distributed.announce_group(one_host=place.one_host, device=device.index)
    dist.init_process_group("hccl", rank=place.rank, world_size=place.size, timeout=_TIMEOUT)
    store = dist.PrefixStore("selftest", dist.distributed_c10d._get_default_store())
    # The collectives come last, because one that fails stops its device.
    own = runner.run(starting, [*CHECKS, *GROUP_CHECKS], [device])
    outcomes = [asdict(outcome) for outcome in own.outcomes]
    store.set(f"report/{place.rank}", json.dumps([socket.gethostname(), outcomes]))
    hosts, by_rank = zip(
        *(json.loads(store.get(f"report/{rank}")) for rank in range(place.size)), strict=True
    )
    counts = ", ".join(f"{count} on {host}" for host, count in Counter(hosts).items())
    by_check = zip(*([Outcome(**each) for each in row] for row in by_rank), strict=True)
    report = Report(own.machine | {"Ranks": counts}, [_merge(each, hosts) for each in by_check])
    yield report
    # Rank 0, with which the store may end, is the first to finish and the last to leave.
    if place.rank == 0:
        store.set("printed", "")
        store.wait([f"left/{rank}" for rank in range(1, place.size)])
    else:
        store.wait(["printed"])
        store.set(f"left/{place.rank}", "")
    if not report.count("failed"):  # Destroying would wait for a collective that has failed.
        dist.destroy_process_group()


def _merge(outcomes: Sequence[Outcome], hosts: Sequence[str]) -> Outcome:
    """Return one check's outcome in the whole job, with the first failed rank's traceback."""
    check, seconds = outcomes[0].check, max(outcome.seconds for outcome in outcomes)
    failed = [rank for rank, outcome in enumerate(outcomes) if outcome.status == "failed"]
    if not failed:
        return Outcome(check, outcomes[0].status, seconds, outcomes[0].detail)
    where = f"Failed on ranks {failed}. On {hosts[failed[0]]}, rank {failed[0]}:"
    return Outcome(check, "failed", seconds, f"{where}\n{outcomes[failed[0]].detail}")
