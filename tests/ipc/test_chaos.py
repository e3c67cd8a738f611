"""Consumers and loader workers are killed at random, with every stream delayed at random."""

import contextlib
import multiprocessing
import os
import random
import threading

import pytest
import torch

from npu_strategy import Event, ipc
from npu_strategy.data import DataLoader
from tests.data.support import Numbered
from tests.support import simulator
from tests.support.peers import Peer, eventually, kept, resources, shared_memory_files

JITTER = 0.0005


def read_later(tensor):
    host = torch.empty(tensor.shape).pin_memory()
    return host.copy_(tensor, non_blocking=True)


def check(reads):
    torch.npu.synchronize()
    for number, host in reads:
        assert host.min() == number == host.max()
    reads.clear()


def consume(number, tensor, seed):
    """Keeps a few tensors, and drops each with a read of it still queued."""
    choose = random.Random(seed)
    held, reads = kept.setdefault("held", []), kept.setdefault("reads", [])
    reads.append((number, read_later(tensor)))
    held.append((number, tensor))
    while len(held) > choose.randrange(6):
        number, tensor = held.pop(choose.randrange(len(held)))
        reads.append((number, read_later(tensor)))
    if choose.random() < 0.3:
        check(reads)


def finish():
    check(kept.get("reads", []))


def start_consumer(choose):
    consumer = Peer()
    consumer(simulator.jitter, JITTER, choose.randrange(2**32))
    return consumer


def send_tensors(choose, transfers):
    consumers = [start_consumer(choose) for _ in range(3)]
    kills = 0
    try:
        for number in range(transfers):
            size = choose.choice([1, 300, 20_000, 300_000])
            allocate = choose.choice([torch.empty, ipc.empty])
            tensor = allocate(size, device="npu:0")
            tensor.copy_(torch.full((size,), float(number)).pin_memory(), non_blocking=True)
            which = choose.randrange(len(consumers))
            consumers[which].begin(consume, number, tensor, choose.random())
            del tensor
            if choose.random() < 0.02:
                # Before it reads the message, while it opens it, or when it has.
                consumers[which].has_answered(within=choose.uniform(0, 0.002))
                assert not consumers[which].close()
                consumers[which] = start_consumer(choose)
                ipc.revoke_unread()
                kills += 1
            else:
                consumers[which].result()
        for consumer in consumers:
            consumer(finish)
    finally:
        for consumer in consumers:
            consumer.close()
    return kills


def kill_soon(process, delay):
    timer = threading.Timer(delay, process.kill)
    timer.start()
    return timer


def load_batches(choose, transfers):
    kills, held, reads = 0, [], []
    while transfers > 0:
        dataset = Numbered(10**6, size=choose.choice([10, 20_000, 300_000]))
        others, timer = set(multiprocessing.active_children()), None
        doom, older_files = choose.randrange(100), shared_memory_files()
        with pytest.raises(RuntimeError, match="exited unexpectedly"):  # noqa: PT012
            for number, batch in enumerate(DataLoader(dataset, num_workers=2)):
                transfers -= 1
                if number == doom:
                    workers = sorted(set(multiprocessing.active_children()) - others, key=str)
                    victim = choose.choice(workers)
                    timer = kill_soon(victim, choose.uniform(0, 0.003))
                held.append((number, batch))
                while len(held) > choose.randrange(7):
                    number, batch = held.pop(choose.randrange(len(held)))
                    reads.append((number, read_later(batch)))
                if choose.random() < 0.1:
                    check(reads)
        timer.join()
        assert shared_memory_files(victim.pid) <= older_files
        kills += 1
    check(reads + [(number, read_later(batch)) for number, batch in held])
    return kills


def run(scenario, seed, transfers):
    choose = random.Random(seed)
    simulator.jitter(JITTER, seed)
    scenario(choose, 3)  # for what a process sets up once
    # The simulator opens its table of shared events only when a send first finds a busy stream.
    with contextlib.suppress(RuntimeError):  # Some machines have no such events.
        Event(interprocess=True).ipc_handle()
    before = settled()
    kills = scenario(choose, transfers)
    with contextlib.suppress(AssertionError):
        eventually(lambda: settled() == before, seconds=10)
    assert settled() == before
    return kills


def settled():
    return resources() | {"files": shared_memory_files(os.getpid())}


@pytest.mark.parametrize("scenario", [send_tensors, load_batches])
@pytest.mark.parametrize(
    ("seed", "transfers"),
    [
        (1, 150),
        pytest.param(2, 1000, marks=[pytest.mark.full, pytest.mark.one_lane]),
        pytest.param(3, 10_000, marks=[pytest.mark.release, pytest.mark.timeout(1800)]),
    ],
)
def test_no_wrong_byte_no_hang_and_no_leak(scenario, seed, transfers):
    assert run(scenario, seed, transfers) >= transfers // 100
