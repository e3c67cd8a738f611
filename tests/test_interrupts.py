"""After Ctrl-C at any point, what comes next is right or is an error."""

import contextlib
import itertools
import random
import uuid

import pytest
import torch

from npu_strategy import comm, ipc
from npu_strategy.data import DataLoader, SharedLoader
from tests.comm.support import assert_holds
from tests.support.interrupts import interrupt_at
from tests.support.peers import Peer

# An interrupt that falls into a destructor is printed, and goes no further.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

ROWS = [(torch.full((64,), float(row)), str(row)) for row in range(14)]


@pytest.fixture(params=[12, pytest.param(10**6, marks=pytest.mark.release)], ids=["some", "all"])
def most(request):
    return request.param


def try_points(attempt, most):
    """`attempt(nth)` returns its Points. The first call warms up, and the second counts."""
    attempt(0)
    count = attempt(0).passed
    chosen = random.Random(0).sample(range(1, count + 1), min(count, most))
    assert sum(attempt(nth).was_hit for nth in chosen) > len(chosen) / 2


def read_through_an_interrupt(loader, nth):
    batches = iter(loader)
    seen = [next(batches)[1] for _ in range(6)]

    def take(rows, label):
        assert_holds(rows, ROWS[int(label)][0], 0)
        seen.append(label)

    batch = None
    with interrupt_at(nth) as points:
        batch = next(batches)
    if batch:
        take(*batch)
    try:
        for batch in batches:
            take(*batch)
    except RuntimeError as error:
        refusal = str(error)
    else:
        refusal = None
    labels = [label for _, label in ROWS]
    assert seen == (labels[: len(seen)] if refusal else labels), nth
    assert refusal is None or (points.was_hit and "interrupt" in refusal)
    return points


@pytest.mark.parametrize("workers", [0, 1])
def test_the_device_loader(workers, most):
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    loader = DataLoader(ROWS, None, device="npu:0", **options)
    try_points(lambda nth: read_through_an_interrupt(loader, nth), most)


def test_the_shared_loader(most):
    name = uuid.uuid4().hex
    with Peer() as producer, SharedLoader(name, "npu:0") as loader:
        producer.begin(SharedLoader.serve, ROWS, name)
        try_points(lambda nth: read_through_an_interrupt(loader, nth), most)


def test_collectives(most):
    devices, serial = [0, 1], itertools.count()
    plan = comm.Plan([torch.empty(4, device="npu:0")], devices)

    def round_trip():
        values = torch.arange(4.0) + next(serial)
        rows = plan.broadcast([values.to("npu:0")])
        [total] = plan.reduce_add(rows)
        assert_holds(comm.gather(comm.scatter(total, devices), 0, 0), 2 * values, 0)

    def attempt(nth):
        with interrupt_at(nth) as points:
            round_trip()
        torch.npu.set_device(0)
        round_trip()
        return points

    for transport in ("hccl", "copy"):
        with comm.transport(transport):
            try_points(attempt, most * 10)


def offer(value):
    return ipc.share(torch.full((4,), value, device="npu:0"))


def read(handle):
    return handle.open().tolist()


def share_and_open(most):
    serial = itertools.count()
    with Peer() as peer:

        def attempt(nth):
            value = float(next(serial))
            ours, theirs = torch.full((4,), value, device="npu:0"), peer(offer, value)
            with interrupt_at(nth) as points:
                ipc.share(ours).revoke()
                theirs.open()
            ipc.collect()
            others = [torch.zeros(4, device="npu:0") for _ in range(4)]
            assert ours.tolist() == peer(read, ipc.share(ours)) == [value] * 4, nth
            with contextlib.suppress(ipc.HandleError):  # It may have been opened and let go.
                assert read(theirs) == [value] * 4, nth
            del others
            return points

        try_points(attempt, most * 5)


def test_sharing(most):
    # An interrupt may leak memory, which other tests would notice.
    with Peer(daemon=False) as process:
        process(share_and_open, most)
