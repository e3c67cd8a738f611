import contextlib
import os
import socket
import uuid

import pytest
import torch

from npu_strategy.data import SharedLoader, connections, shared
from tests.data.support import Mixed, Numbered, assert_same, number_of
from tests.ipc.support import messages_out
from tests.support.peers import Peer, eventually, kept, resources

LENGTH = 12
EPOCH = list(range(LENGTH))


class Counting(Numbered):
    decoded = 0

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        self.decoded += 1
        return sample


def serve(name, options, dataset=None):
    dataset = dataset or Counting(LENGTH)
    epochs = SharedLoader.serve(torch.utils.data.DataLoader(dataset), name, **options)
    return epochs, dataset.decoded


def take(name, count=None, device="npu:0"):
    """Goes on with this process's epoch, or begins one."""
    loader = kept.setdefault("loader", SharedLoader(name, device))
    batches = kept.setdefault("batches", iter(loader))
    numbers = [number_of(batch) for _, batch in zip(range(count or 99), batches, strict=False)]
    if count is None:
        del kept["batches"]
    return numbers


def leave():
    kept["loader"].close()


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def peers():
    with contextlib.ExitStack() as stack:
        yield lambda count, **options: [stack.enter_context(Peer(**options)) for _ in range(count)]


def test_each_batch_is_decoded_once_for_all_and_each_has_its_own_copy(name, peers):
    producer, other = peers(2)
    before = resources()
    producer.begin(serve, name, {"consumers": 2})
    other.begin(take, name, None, "npu:3")
    other.begin(take, name)
    with SharedLoader(name, "npu:1") as loader:
        assert len(loader) == LENGTH
        assert [number_of(batch.add_(100)) - 100 for batch in loader] == EPOCH
        batches = list(loader)
    assert other.result() == other.result() == EPOCH
    other(leave)
    assert producer.result() == (2, 2 * LENGTH)
    assert {batch.device for batch in batches} == {torch.device("npu:1")}
    assert [number_of(batch) for batch in batches] == EPOCH
    del batches
    eventually(lambda: resources()["free"] == before["free"])


def mixed_batches():
    torch.manual_seed(0)
    return torch.utils.data.DataLoader(Mixed(), batch_size=3, shuffle=True, num_workers=1)


def serve_mixed(name):
    torch.multiprocessing.set_start_method("fork", force=True)
    return SharedLoader.serve(mixed_batches(), name, epochs=2)


def test_nested_batches_of_a_loader_with_workers_and_no_more_epochs_than_are_served(name, peers):
    (producer,) = peers(1, daemon=False)
    producer.begin(serve_mixed, name)
    loader = SharedLoader(name)
    stock = mixed_batches()
    # The second epoch's worker is forked from a producer that has started CANN.
    assert_same([list(loader), list(loader)], [list(stock), list(stock)], "npu:0")
    assert producer.result() == 2
    with pytest.raises(RuntimeError, match="has served all its epochs"):
        next(iter(loader))


@pytest.mark.parametrize("goes", [Peer.kill, lambda peer: peer(leave)], ids=["dies", "leaves"])
def test_a_slow_consumer_holds_the_others_back_until_it(name, peers, goes):
    producer, slow, quick = peers(3)
    producer.begin(serve, name, {"consumers": 2})
    quick.begin(take, name, 7)
    assert slow(take, name, 5) == EPOCH[:5]
    assert quick.result() == EPOCH[:7]
    quick.begin(take, name)
    assert not quick.has_answered(within=0.3)
    goes(slow)
    assert quick.result() == EPOCH[7:]
    assert quick(take, name) == EPOCH


def test_a_consumer_that_takes_nothing_is_dropped_after_the_timeout(name, peers):
    producer, quick = peers(2)
    producer.begin(serve, name, {"consumers": 2, "timeout": 2, "epochs": 1})
    quick.begin(take, name)
    batches = iter(SharedLoader(name))
    next(batches)
    assert quick.result() == EPOCH
    with pytest.raises(RuntimeError, match="took no batch for 2 s"):
        list(batches)


def test_a_newcomer_joins_at_the_next_epoch_and_an_absentee_is_not_waited_for(name, peers):
    producer, newcomer = peers(2)
    producer.begin(serve, name, {"patience": 0.2})
    loader = SharedLoader(name)
    batches = iter(loader)
    assert number_of(next(batches)) == 0
    newcomer.begin(take, name)
    assert not newcomer.has_answered(within=0.3)
    assert [number_of(batch) for batch in batches] == EPOCH[1:]
    assert newcomer.result() == EPOCH
    newcomer(leave)
    abandoned = iter(loader)
    next(abandoned)
    assert [number_of(batch) for batch in loader] == EPOCH


def test_the_producers_death_is_raised_in_each_and_spoils_no_batch(name, peers):
    producer, other = peers(2)
    producer.begin(serve, name, {"consumers": 2})
    other.begin(take, name, 6)
    batches = iter(SharedLoader(name))
    held = [next(batches) for _ in range(6)]
    other.result()
    producer.kill()
    with pytest.raises(RuntimeError, match="has ended"):
        held.extend(batches)
    with pytest.raises(RuntimeError, match="has ended"):
        other(take, name)
    assert [number_of(batch) for batch in held] == EPOCH[: len(held)]


def test_the_producers_exception_is_raised_in_the_consumer_too(name, peers):
    (producer,) = peers(1)
    producer.begin(serve, name, {}, Numbered(raises_at=3))
    before = messages_out()
    with pytest.raises(KeyError, match="sample 3 is broken") as _still_held:
        list(SharedLoader(name))
    eventually(lambda: messages_out() <= before)
    with pytest.raises(KeyError):
        producer.result()


class Failing:
    def __len__(self):
        raise NotImplementedError

    def __iter__(self):
        class LocalError(Exception):
            pass

        raise LocalError("no such shard")


def serve_failing(name):
    with contextlib.suppress(Exception):
        SharedLoader.serve(Failing(), name)


def test_so_is_one_whose_class_the_consumer_does_not_have(name, peers):
    (producer,) = peers(1)
    producer.begin(serve_failing, name)
    with pytest.raises(RuntimeError, match="LocalError: no such shard"):
        list(SharedLoader(name))


def test_another_producer_does_not_take_over_unnoticed(name, peers):
    first, second = peers(2)
    first.begin(serve, name, {})
    loader = SharedLoader(name)
    assert len(loader) == LENGTH
    first.kill()
    second.begin(serve, name, {}, Counting(3))
    with SharedLoader(name) as newcomer:
        assert len(newcomer) == 3
        with pytest.raises(RuntimeError, match="has ended"):
            next(iter(loader))
        loader.close()
        assert [number_of(batch) for batch in loader] == [0, 1, 2]


def test_a_device_that_the_producer_cannot_see_is_named(name, peers):
    (producer,) = peers(1, config={"devices": [0]})
    producer.begin(serve, name, {})
    with pytest.raises(RuntimeError, match="NPU with id 2"):
        list(SharedLoader(name, "npu:2"))


def connect_as_nobody(address):
    os.setuid(65534)
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(address)
        return client.recv(1)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_turned_away(name, peers):
    producer, other = peers(2)
    producer.begin(serve, name, {})
    loader = SharedLoader(name)
    assert len(loader) == LENGTH
    assert other(connect_as_nobody, connections.address_of(name)) == b""
    with pytest.raises(RuntimeError, match="served already"):
        SharedLoader.serve([], name)


def test_bad_arguments_are_refused(name):
    with pytest.raises(TimeoutError, match="No process of this user"):
        len(SharedLoader(name, wait=0))
    with pytest.raises(ValueError, match="1 to 64 bytes"):
        SharedLoader("")
    with pytest.raises(ValueError, match="prefetch"):
        SharedLoader(name, prefetch=0)
    with pytest.raises(ValueError, match="consumers"):
        SharedLoader.serve([], name, consumers=0)
    with pytest.raises(ValueError, match="one epoch"):
        SharedLoader.serve(iter([]), name, epochs=2)


def test_nobody_waits_for_ever_for_a_stopped_producer(name, peers, monkeypatch):
    [producer] = peers(1)
    producer.begin(serve, name, {})
    with SharedLoader(name) as member:
        batches = iter(member)
        next(batches)
        monkeypatch.setattr(shared, "_SECONDS_TO_ANSWER", 0)
        member._wait = 0.2
        producer.stop()
        with pytest.raises(TimeoutError, match=r"not answered within 0\.2 s"):
            len(SharedLoader(name, wait=0.2))
        with pytest.raises(TimeoutError, match="is stopped"):
            list(batches)
