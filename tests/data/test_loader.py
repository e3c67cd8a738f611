import collections
import pickle
import random
import threading

import numpy as np
import pytest
import torch
import torch.utils.data
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from npu_strategy import _runtime, ipc
from npu_strategy.data import DataLoader
from tests.data.support import (
    Growing,
    Mixed,
    Numbered,
    Pair,
    Uneven,
    assert_same,
    collate_text,
    number_of,
)
from tests.ipc.support import keep, values
from tests.support import simulator
from tests.support.peers import Peer, eventually, resources

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def seed_again(worker):
    torch.manual_seed(torch.initial_seed() % 1000 + worker)


CASES = {
    "nested": (Mixed(), {"batch_size": 4, "shuffle": True, "num_workers": 2}),
    "persistent": (Mixed(), {"batch_size": 3, "num_workers": 2, "persistent_workers": True}),
    "no workers": (Mixed(), {"batch_size": 4, "shuffle": True, "drop_last": True}),
    "no batching": (Mixed(), {"batch_size": None, "num_workers": 1, "worker_init_fn": seed_again}),
    "iterable": (Uneven(), {"batch_size": 2, "num_workers": 3}),
    "iterable, persistent": (Uneven(), {"num_workers": 2, "persistent_workers": True}),
    "variable sizes": (Growing(), {"batch_size": 2, "collate_fn": collate_text, "num_workers": 2}),
    "custom, no workers": (Growing(), {"batch_size": 2, "collate_fn": collate_text}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_yields_what_torchs_loader_does(case):
    dataset, options = CASES[case]

    def two_epochs(loader):
        torch.manual_seed(1), random.seed(2), np.random.seed(3)
        for _ in range(2):
            yield from loader

    expected = list(two_epochs(torch.utils.data.DataLoader(dataset, **options)))
    loader = DataLoader(dataset, **options, pin_memory=True, device="npu:1")
    for batch, stock in zip(two_epochs(loader), expected, strict=True):
        assert_same(batch, stock, "npu:1")


@pytest.mark.smoke
def test_batches_lie_in_a_bounded_ring_that_is_freed_afterwards():
    list(DataLoader(Numbered(8), num_workers=1))
    before = resources()
    loader = DataLoader(Numbered(100, size=2**19), num_workers=2)
    allocated, addresses = torch.npu.memory_allocated(), []
    for expected, batch in enumerate(loader):
        assert number_of(batch) == expected
        addresses.append(batch.data_ptr())
        assert expected < 6 or torch.npu.memory_allocated() == allocated
    assert len(set(addresses[5:])) <= 2 * 2 + 4
    del batch
    eventually(lambda: resources() == before)


def test_batches_that_are_all_kept_are_copied_out_and_outlive_the_loader():
    loader = DataLoader(Numbered(40), num_workers=2, persistent_workers=True)
    rows = [batch[0] for batch in loader] + [batch[0, 3:] for batch in loader]
    del loader
    ipc.collect()
    assert [number_of(row) for row in rows] == 2 * list(range(40))
    assert sum(not row.untyped_storage().resizable() for row in rows) <= 3


@pytest.mark.parametrize("side_stream", [False, True])
def test_a_buffer_is_not_reused_before_the_trainers_stream_has_passed_it(side_stream):
    copies = [torch.empty(1, 100).pin_memory() for _ in range(24)]
    stream = torch.npu.Stream(2) if side_stream else _runtime.current_stream(2)
    loader = DataLoader(Numbered(24), num_workers=2, device="npu:2")
    with simulator.slow_copies(0.03), torch.npu.stream(stream), torch.npu.device(0):
        for copy, batch in zip(copies, loader, strict=True):
            copy.copy_(batch, non_blocking=True)
        _runtime.raw_stream(stream)
    stream.synchronize()
    assert [copy.unique().item() for copy in copies] == list(range(24))


def test_nor_before_a_stream_that_was_given_to_record_stream_has():
    copies, side = [torch.empty(100).pin_memory() for _ in range(24)], torch.npu.Stream(0)
    with simulator.slow_copies(0.03):
        for copy, batch in zip(copies, DataLoader(Numbered(24), num_workers=1), strict=True):
            side.wait_stream(torch.npu.current_stream())
            with torch.npu.stream(side):
                copy.copy_(batch[0], non_blocking=True)
            batch[0].record_stream(side)
        _runtime.raw_stream(side)
    side.synchronize()
    assert [copy.unique().item() for copy in copies] == list(range(24))


def test_an_early_break_spoils_neither_the_batch_nor_the_next_epoch():
    for persistent in (False, True):
        loader = DataLoader(Numbered(20), num_workers=2, persistent_workers=persistent)
        seventh = next(batch for index, batch in enumerate(loader) if index == 7)
        assert [number_of(batch) for batch in loader] == list(range(20))
        assert number_of(seventh) == 7


def test_out_of_order_it_yields_each_batch_once():
    loader = DataLoader(Numbered(30), num_workers=2, in_order=False)
    assert sorted(number_of(batch) for batch in loader) == list(range(30))


def test_a_workers_exception_is_raised_at_its_batch_and_the_rest_follow():
    batches = iter(DataLoader(Numbered(12, raises_at=9), num_workers=2))
    assert [number_of(next(batches)) for _ in range(9)] == list(range(9))
    with pytest.raises(KeyError, match="sample 9 is broken"):
        next(batches)
    assert [number_of(batch) for batch in batches] == [10, 11]


def test_a_workers_death_is_raised_and_spoils_nothing():
    received = []
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        received.extend(DataLoader(Numbered(dies_at=15), num_workers=2))
    assert len(received) >= 10
    assert [number_of(batch) for batch in received] == list(range(len(received)))


def unpicklable(samples):
    return lambda: None


def test_a_batch_that_cannot_travel_raises_instead_of_hanging():
    with pytest.raises((AttributeError, pickle.PicklingError), match="delivering its batch"):
        next(iter(DataLoader(Numbered(), num_workers=1, collate_fn=unpicklable)))


def collate_doubled(pairs, *, collate_fn_map):
    return 2 * collate([pair.image for pair in pairs], collate_fn_map=collate_fn_map)


def register_collate_doubled(worker):
    default_collate_fn_map[Pair] = collate_doubled


def test_a_function_registered_with_default_collate_is_given_real_tensors():
    pairs = [Pair(torch.ones(2**15), None)] * 2
    (batch,) = DataLoader(pairs, 2, num_workers=1, worker_init_fn=register_collate_doubled)
    assert_same(batch, torch.full((2, 2**15), 2.0), "npu:0")


def test_without_workers_nothing_needs_to_be_picklable():
    local = collections.namedtuple("local", "tensor others")
    others = [lambda: 5, threading.Lock(), (n for n in "ab"), torch.int8]
    loader = DataLoader(Numbered(), collate_fn=lambda samples: local(samples[0], others))
    with torch.npu.device(3):
        batch = next(iter(loader))
    assert batch.tensor.device == torch.device("npu:3")
    assert (type(batch), batch.others) == (local, others)


def test_a_batch_can_be_sent_on_and_then_keeps_its_buffer():
    with Peer() as peer:
        for index, batch in enumerate(DataLoader(Numbered(30, size=2), num_workers=1)):
            if index == 5:
                peer(keep, "batch", batch)
                ipc.revoke_unread()
        assert peer(values, "batch") == [[5, 5]]


def test_it_can_be_pickled_and_given_workers_later():
    loader = pickle.loads(pickle.dumps(DataLoader(Numbered(4), device=1)))
    loader.num_workers, loader.prefetch_factor = 1, 2
    assert [batch.device for batch in loader] == [torch.device("npu:1")] * 4


@pytest.mark.full
def test_spawned_workers_work_too():
    loader = DataLoader(Numbered(8), num_workers=1, multiprocessing_context="spawn")
    assert [number_of(batch) for batch in loader] == list(range(8))


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="does not survive a fork"):
        DataLoader(Numbered(), num_workers=1, multiprocessing_context="fork")
    with pytest.raises(ValueError, match="Expected an NPU"):
        DataLoader(Numbered(), device="cpu")
    with pytest.raises(RuntimeError, match="no npu:9"):
        DataLoader(Numbered(), device="npu:9")
