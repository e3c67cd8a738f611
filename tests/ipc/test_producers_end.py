"""A tensor keeps its values if its producer ends well, and raises if that is killed."""

import multiprocessing
import os
import signal
import socket
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from npu_strategy import _C, ipc
from npu_strategy.ipc import borrowed, keeper, leaving, lifetimes
from tests.ipc.support import (
    being_written,
    fill,
    keep,
    make,
    messages_out,
    offer_a_new_tensor,
    open_and_keep,
    values,
)
from tests.support import simulator
from tests.support.peers import Peer, context, eventually, kept, shared_memory_files

FOUR = [0, 1, 2, 3]
REFUSED = "Storage that is invalid"


def embed(number):
    return torch.full((4,), float(number), device="npu:0"), torch.arange(4, device="npu:1") + number


def by_pool(numbers, **options):
    with context.Pool(1, **options) as pool:
        return pool.map(embed, numbers, chunksize=1)


def by_pool_that_replaces_its_worker(numbers):
    return by_pool(numbers, maxtasksperchild=1)


def by_executor(numbers):
    with ProcessPoolExecutor(1, context) as executor:
        return list(executor.map(embed, numbers))


@pytest.mark.smoke
@pytest.mark.parametrize("compute", [by_pool, by_pool_that_replaces_its_worker, by_executor])
def test_results_outlive_their_pool(compute):
    for number, (floats, integers) in enumerate(compute(range(3))):
        assert (str(floats.device), str(integers.device)) == ("npu:0", "npu:1")
        assert floats.tolist() == [number] * 4
        assert integers.tolist() == [number + n for n in FOUR]


def store_and_put(store, number):
    store[number] = embed(number)[0]
    kept["channel"].put(embed(number)[0])


def test_so_does_what_its_workers_gave_to_a_manager_or_a_queue():
    channel = context.SimpleQueue()
    with context.Manager() as manager:
        store = manager.dict()
        with context.Pool(1, keep, ("channel", channel)) as pool:
            pool.starmap(store_and_put, [(store, 1), (store, 2)])
        stored = [store[1], store[2]]
    for tensors in (stored, [channel.get(), channel.get()]):
        assert [tensor.tolist() for tensor in tensors] == [[1] * 4, [2] * 4]


def test_and_views_of_a_result_that_are_on_their_way_to_another_process(peer):
    with context.Pool(1) as pool:
        handles = [ipc.share(element) for element in pool.apply(make, ("t",))]
    for number, handle in enumerate(handles):
        peer(open_and_keep, "t", handle)
        assert peer(values, "t") == number


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_pool_that_is_left_early_releases_what_it_discards():
    with context.Pool(1) as pool:
        first = next(pool.imap(torch.neg, [embed(1)[0] for _ in range(100)]))
    assert first.tolist() == [-1] * 4
    eventually(lambda: messages_out() == 0, seconds=10)


def send_now_and_from_a_thread(channel):
    def send_later():
        time.sleep(0.2)
        channel.put(embed(2)[0])

    channel.put(embed(1)[0])
    threading.Thread(target=send_later).start()


def test_a_thread_may_send_after_the_producers_function_has_returned():
    channel = context.SimpleQueue()
    producer = context.Process(target=send_now_and_from_a_thread, args=(channel,))
    producer.start()
    producer.join()
    assert [channel.get().tolist() for _ in range(2)] == [[1] * 4, [2] * 4]


def send_and_wait(connection):
    connection.send(embed(1)[0])
    connection.recv()


def exit_before_a_child():
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=send_and_wait, args=(theirs,))
    child.start()
    received = ours.recv()
    ours.send(None)
    lifetimes._at_exit()
    child.join()
    return received.tolist()


def test_a_consumer_that_exits_first_does_not_hang_the_child_that_it_waits_for():
    with Peer(daemon=False) as parent:
        assert parent(exit_before_a_child) == [1] * 4


def test_memory_is_shared_until_the_end_and_views_and_graphs_follow_it():
    with Peer() as producer:
        received = producer(make, "t")
        producer(fill, "t", 3)
        tail, weight = received[2:], torch.nn.Parameter(received)
        loss = (weight * weight).sum()
        producer.exit()
    assert ipc.is_valid(received)
    loss.backward()
    assert weight.grad.tolist() == [6] * 4
    received.add_(1)
    assert tail.tolist() == [4, 4]


def test_a_dropped_tensor_to_which_torch_has_a_weak_reference_spoils_no_other():
    with Peer() as producer:
        received, dropped = producer(make, "t"), producer(make, "other")
        producer(fill, "t", 3)
        reference = StorageWeakRef(dropped.untyped_storage())
        del dropped
        producer.exit()
    eventually(lambda: not borrowed._one_hold_of_each_producer())
    assert reference.expired()
    assert (received.device.type, received.tolist()) == ("npu", [3] * 4)


def test_a_tensor_on_another_device_than_its_own_is_kept_too():
    with Peer() as producer:
        received = producer(offer_a_new_tensor).open("npu:2")
        producer.exit()
    assert (str(received.device), received.tolist()) == ("npu:2", FOUR)


class Opaque:
    """`put` does not look inside, so the queue's own thread shares the tensor."""

    def __init__(self, tensor):
        self.tensor = tensor


def put_and_end(channel, opaque):
    weight = torch.nn.Parameter(torch.zeros(6, device="npu:0"))
    being_written(weight.detach(), torch.npu.current_stream(), delay=0.2)
    for tensor in (weight, weight.detach()[2:]):
        channel.put(Opaque(tensor) if opaque else tensor)


@pytest.mark.parametrize("opaque", [False, True])
def test_messages_are_read_after_their_producer_has_ended(opaque):
    channel = context.Queue()
    producer = context.Process(target=put_and_end, args=(channel, opaque))
    producer.start()
    producer.join()
    assert producer.exitcode == 0
    weight, tail = (getattr(item, "tensor", item) for item in (channel.get(), channel.get()))
    assert (type(weight), weight.requires_grad) == (torch.nn.Parameter, True)
    tail.add_(1)
    assert (str(weight.device), weight.tolist()) == ("npu:0", [1, 1, 2, 2, 2, 2])


def offer_two_views():
    tensor = make("t")
    return ipc.share(tensor), ipc.share(tensor[2:])


def has_a_keeper(handle):
    with socket.socket(socket.AF_UNIX) as client:
        return client.connect_ex(keeper._address(_C.ipc.Handle(handle._message).ledger)) == 0


def test_a_view_that_is_read_late_joins_its_storage_and_the_keeper_then_ends():
    with Peer() as producer:
        first, second = producer(offer_two_views)
        whole = first.open()
        producer.exit()
    whole.add_(10)
    assert has_a_keeper(second)
    assert second.open().tolist() == [12, 13]
    eventually(lambda: not has_a_keeper(second))
    with pytest.raises(ipc.HandleError, match="has ended"):
        second.open()


def send_a_handle(connection):
    connection.send(offer_a_new_tensor())


def leave_a_childs_message_unread():
    ours, theirs = multiprocessing.Pipe()
    producer = multiprocessing.get_context("fork").Process(target=send_a_handle, args=(theirs,))
    producer.start()
    producer.join()
    return ours.recv()


def test_a_keeper_ends_with_the_producers_parent():
    with Peer(daemon=False) as parent:
        handle = parent(leave_a_childs_message_unread)
        assert has_a_keeper(handle)
    eventually(lambda: not has_a_keeper(handle))


def offer_kept():
    return ipc.share(kept["t"])


def test_a_tensor_that_was_passed_on_is_still_shared_after_the_process_in_between():
    tensor = torch.zeros(2, device="npu:0")
    with Peer() as between:
        between(keep, "t", tensor)
        handle = between(offer_kept)
        between.exit()
    assert handle.open().data_ptr() == tensor.data_ptr()


def test_every_consumer_keeps_the_values_even_of_a_message_that_is_being_passed_on(peer):
    with Peer() as producer:
        received = producer(make, "t")
        peer(keep, "t", received)
        passed_on = ipc.share(received)
        producer.exit()
    assert received.tolist() == peer(values, "t") == passed_on.open().tolist() == FOUR


@pytest.mark.smoke
def test_no_write_of_a_busy_consumer_is_lost():
    with Peer() as producer:
        received = producer(make, "t", 2**16).zero_()
        ending = threading.Thread(target=producer.exit)
        ending.start()
        count = 0
        while ending.is_alive():
            received.add_(1)
            count += 1
    assert received.unique().tolist() == [count]


def test_nor_is_one_that_waits_on_a_stream():
    with Peer() as producer:
        received = producer(make, "t")
        being_written(received, torch.npu.Stream(), delay=0.3)
        producer.exit()
    assert received.tolist() == [1] * 4


def test_a_consumer_without_room_for_a_copy_gets_an_error(caplog):
    with Peer() as producer:
        received = producer(make, "t", 2**19)
        with simulator.fault("aclrtMallocAlign32", code=207001, count=2):
            producer.exit()
    with pytest.raises(RuntimeError, match=REFUSED):
        received.sum()
    assert "out of memory" in caplog.text


def lose_patience_soon():
    leaving._PATIENCE_SECONDS = 1


def test_a_stopped_consumer_does_not_hang_the_exit():
    with Peer() as producer, Peer() as consumer:
        producer(lose_patience_soon)
        consumer(open_and_keep, "t", producer(offer_a_new_tensor))
        consumer.stop()
        producer.exit()
        os.kill(consumer.process.pid, signal.SIGCONT)
        with pytest.raises(RuntimeError, match=f"{REFUSED}|is gone"):
            consumer(values, "t")


@pytest.mark.smoke
@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_a_signal_leaves_errors_and_no_file(end, caplog):
    older_files = shared_memory_files()
    with Peer() as producer:
        producer(signal.signal, signal.SIGINT, signal.SIG_DFL)
        received, unread = producer(make, "t"), producer(offer_a_new_tensor)
        view = received[1:]
        os.kill(producer.process.pid, end)
        producer.process.join()
        assert not ipc.is_valid(received)
        for use in (received.tolist, view.sum, view.clone, lambda: view + 1, view.zero_):
            with pytest.raises(RuntimeError, match=REFUSED):
                use()
        assert "was killed" in caplog.text
        with pytest.raises(ipc.HandleError, match="was killed"):
            ipc.share(received)
        with pytest.raises(ipc.HandleError, match="has ended"):
            unread.open()
        assert shared_memory_files(producer.process.pid) <= older_files


def test_a_death_is_noticed_without_a_join():
    with Peer() as producer:
        received = producer(make, "t")
        producer.process.kill()

        def is_refused():
            try:
                received.data_ptr()
            except RuntimeError as error:
                return REFUSED in str(error)

        eventually(is_refused)
