"""The exchange between the ranks of several hosts, with threads for ranks and torch's own store."""

import functools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch

from npu_strategy import ConfigError
from npu_strategy._backend import rendezvous
from npu_strategy._runtime import roll_call
from tests.support.ranks import free_port

pytestmark = pytest.mark.no_device
TIMEOUT = timedelta(seconds=120)


class Job:
    def __init__(self):
        self.port = free_port()
        self.url = f"tcp://127.0.0.1:{self.port}"
        self.connect = functools.partial(torch.distributed.rendezvous, self.url)
        self.has_agent, self.stores, self.warnings = False, [], []
        self.has_warned = threading.Event()

    def warn(self, message, *arguments):
        self.warnings.append(message % arguments)
        self.has_warned.set()

    def take_part(self, rank, size=2, timeout=TIMEOUT):
        call = roll_call.begin(self.connect, self.url, rank, size, timeout)
        self.stores.append(call.store)
        try:
            return call.exchange("step", rank + 1, list, is_last=True)
        except (ConfigError, roll_call.CalledOffError) as error:
            return error

    def run_older_release(self, rank):
        store, _, _ = next(self.connect(rank, 2, timeout=TIMEOUT))
        self.stores.append(rendezvous.fresh_store(store, rank, 2) if self.has_agent else store)


@pytest.fixture
def job(monkeypatch):
    job = Job()
    monkeypatch.setattr(roll_call._log, "warning", job.warn)
    monkeypatch.setattr(roll_call, "_LINGER_SECONDS", 0.2)
    return job


@pytest.fixture(params=["rank 0 serves", "torchrun serves"])
def any_launcher(request, job, monkeypatch):
    if request.param == "torchrun serves":
        job.has_agent = True
        job.stores.append(torch.distributed.TCPStore("127.0.0.1", job.port, is_master=True))
        monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(job.port))


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def test_one_store_serves_several_groups_in_turn(job, any_launcher, pool):
    def three_groups(rank):
        return [job.take_part(rank, 3) for _ in range(3)]

    assert list(pool.map(three_groups, range(3))) == [[[1, 2, 3]] * 3] * 3


@pytest.mark.parametrize(
    ("late", "named"),
    [(1, "Rank 0 is still waiting for ranks [1]"), (0, "Rank 1 is still waiting for rank 0, at")],
)
def test_a_late_rank_is_named_and_still_takes_part(
    job, any_launcher, pool, monkeypatch, late, named
):
    monkeypatch.setattr(rendezvous, "PATIENCE", 0.05)
    early = pool.submit(job.take_part, 1 - late)
    assert job.has_warned.wait(60)
    monkeypatch.setattr(rendezvous, "PATIENCE", 60)
    assert job.take_part(late) == early.result() == [1, 2]
    assert job.warnings[0].startswith(named)


def test_a_rank_that_never_comes_is_named_at_the_timeout(job, monkeypatch):
    monkeypatch.setattr(rendezvous, "PATIENCE", 0.05)
    with pytest.raises(TimeoutError, match=r"Ranks \[1\] did not join"):
        job.take_part(0, timeout=timedelta(seconds=2))


@pytest.mark.parametrize("has_agent", [False, True])
def test_a_waiting_rank_heeds_a_signal(job, monkeypatch, has_agent):
    """A handler runs only once torch's own wait is over, which here would be at the timeout."""
    server = torch.distributed.TCPStore("127.0.0.1", job.port, is_master=True)
    server.add(f"{roll_call._KEYS}/marks/0", 1)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", str(has_agent))
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    alarm = threading.Timer(0.3, signal.raise_signal, [signal.SIGUSR1])
    alarm.start()
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            job.take_part(1, timeout=timedelta(seconds=20))
    finally:
        alarm.join()
        signal.signal(signal.SIGUSR1, before)
    assert caught.value.__context__ is None


@pytest.mark.parametrize("older", [0, 1])
def test_a_rank_of_an_older_release_is_not_waited_for(job, any_launcher, pool, monkeypatch, older):
    monkeypatch.setattr(rendezvous, "PATIENCE", 0.2)
    other = pool.submit(job.run_older_release, older)
    outcome = job.take_part(1 - older)
    assert (type(outcome), outcome.args) == (roll_call.CalledOffError, ([older],))
    other.result()


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        ([(0, 4), (1, 2)], "The job has 4 ranks on"),
        ([(0, 3), (1, 3), (1, 3)], "have a rank 1. Give each host a number"),
    ],
)
def test_a_job_that_can_never_be_complete_fails_on_every_rank(job, pool, places, cause):
    errors = list(pool.map(lambda place: job.take_part(*place), places))
    assert {type(error) for error in errors} == {ConfigError}
    assert len(set(map(str, errors))) == 1
    assert cause in str(errors[0])


@pytest.mark.parametrize("interrupted", [0, 1])
def test_a_rank_may_start_again_while_the_others_wait(job, pool, monkeypatch, interrupted):
    def interrupt(*_):
        raise KeyboardInterrupt

    other = pool.submit(job.take_part, 1 - interrupted, 3)
    call = roll_call.begin(job.connect, job.url, interrupted, 3, TIMEOUT)
    monkeypatch.setattr(call, "_collect" if interrupted == 0 else "_arrivals", interrupt)
    with pytest.raises(KeyboardInterrupt):
        call.exchange("step", "stale", list)
    again = pool.submit(job.take_part, interrupted, 3)
    call.store.wait([f"{call._prefix}/step/3"])
    assert job.take_part(2, 3) == again.result() == other.result() == [1, 2, 3]


def test_a_rank_that_came_twice_is_not_taken_for_the_late_one(job, pool, monkeypatch):
    """Rank 1 comes again during the first count of connections, and rank 2 after the second."""
    monkeypatch.setattr(rendezvous, "PATIENCE", 0.05)
    call = roll_call.begin(job.connect, job.url, 0, 3, TIMEOUT)
    roll_call.begin(job.connect, job.url, 1, 3, TIMEOUT)
    count, counts, others = call._has_everyone_connected, [], []

    def count_as_ranks_come(repeats):
        if not counts:
            again = roll_call.begin(job.connect, job.url, 1, 3, TIMEOUT)
            others.append(pool.submit(again.exchange, "step", 2, list))
        counts.append(count(repeats))
        if len(counts) == 2:
            monkeypatch.setattr(rendezvous, "PATIENCE", 60)
            others.append(pool.submit(job.take_part, 2, 3))
        return counts[-1]

    call._has_everyone_connected = count_as_ranks_come
    assert call.exchange("step", 1, list) == [1, 2, 3]
    assert [other.result() for other in others] == [[1, 2, 3]] * 2
    assert counts == [True, False]


def test_a_conflict_is_forgotten_at_the_next_attempt(job, pool):
    errors = pool.map(lambda place: job.take_part(*place), [(0, 2), (1, 4)])
    assert {type(error) for error in errors} == {ConfigError}
    assert list(pool.map(job.take_part, range(2))) == [[1, 2]] * 2
