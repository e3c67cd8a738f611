import ctypes
import gc
import pickle
import signal
import subprocess
import sys
import textwrap
import threading

import pytest
import torch

from npu_strategy import _C, Event
from npu_strategy.events import ExternalEvent, interprocess_supported
from tests.support import simulator
from tests.support.ordering import held_stream, hidden, late_upload, open_devices, read_on
from tests.support.peers import Peer
from tests.support.process import environment, run_python

PATIENCE = 30


@pytest.fixture(autouse=True, scope="module")
def _devices():
    open_devices()


def recorded(stream=None, **flags):
    event = Event(**flags)
    event.record(stream)
    return event


@pytest.fixture(params=["current CANN", "old CANN"])
def _any_cann(request):
    absent = ["aclrtCreateEventExWithFlag", "aclrtSynchronizeEventWithTimeout"]
    with hidden(*(absent if request.param == "old CANN" else [])):
        yield


def test_an_unused_event_is_complete_and_has_no_device():
    before = simulator.census()["events"]
    event = Event()
    event.wait()
    event.synchronize()
    assert (event.query(), event.device, event.npu_event) == (True, None, 0)
    assert "uninitialized" in repr(event)
    assert simulator.census()["events"] == before


def test_the_first_record_fixes_the_device():
    event = recorded(torch.npu.current_stream(2))
    assert event.device == torch.device("npu:2")
    assert f"{event.npu_event:#x}" in repr(event)
    event.record(torch.npu.Stream(2))
    with pytest.raises(RuntimeError, match="npu:2 cannot be recorded on a stream of npu:0"):
        event.record()


@pytest.mark.usefixtures("_any_cann")
@pytest.mark.parametrize("flags", [{}, {"blocking": True}])
def test_host_waits_time_out(flags):
    start = recorded(enable_timing=True)
    with held_stream() as stream:
        event = recorded(stream, enable_timing=True, **flags)
        assert not event.query()
        for wait in (
            lambda: event.synchronize(timeout=0),
            lambda: event.synchronize(timeout=0.01),
            lambda: event.recorded_time(timeout=0.01),
            lambda: start.elapsed_time(event, timeout=0.01),
            lambda: event.wait(torch.npu.current_stream(1), timeout=0.01),
        ):
            with pytest.raises(TimeoutError, match="npu:0"):
                wait()
        event.wait(torch.npu.Stream(0))  # holds up that stream, not the host
    event.synchronize(timeout=PATIENCE)
    assert event.query()


@pytest.mark.usefixtures("_any_cann")
@pytest.mark.parametrize("consumer_device", [1, 2])
def test_wait_orders_a_consumer_after_the_record(consumer_device):
    producer, consumer = torch.npu.Stream(1), torch.npu.Stream(1)
    tensor, expected = late_upload(producer)
    event = producer.record_event(Event())
    if consumer_device == 1:
        consumer.wait_event(event)
    else:
        event.wait(torch.npu.Stream(consumer_device))
        assert event.query()
    assert torch.equal(read_on(consumer, tensor), expected)


def test_the_consumer_is_too_early_without_the_wait():
    with held_stream(1) as producer:
        tensor, expected = late_upload(producer, delay=0)
        assert not torch.equal(read_on(torch.npu.Stream(1), tensor), expected)


@pytest.mark.usefixtures("_any_cann")
def test_timing_waits_and_measures():
    stream = torch.npu.Stream(1)
    start = recorded(stream, enable_timing=True)
    start.synchronize()
    late_upload(stream, delay=0.05)
    end = recorded(stream, enable_timing=True)
    milliseconds = start.elapsed_time(end)
    assert milliseconds >= 50
    assert end.elapsed_time(start) == -milliseconds
    assert isinstance(end.recorded_time(), int)
    assert end.recorded_time() - start.recorded_time() == pytest.approx(milliseconds * 1e3, abs=2)


@pytest.mark.parametrize("wait", ["synchronize", "recorded_time", "elapsed_time"])
def test_other_threads_run_during_a_wait(wait):
    stream, gate = torch.npu.Stream(0), ExternalEvent()
    gate.wait(stream)
    event = recorded(stream, enable_timing=True)
    opener = threading.Timer(0.05, gate.record, [torch.npu.default_stream(0)])
    opener.start()
    getattr(event, wait)(*([event] if wait == "elapsed_time" else []))
    opener.join()
    assert event.query()


def test_a_blocking_wait_answers_a_signal():
    def interrupt(*_):
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with held_stream() as stream:
            event = recorded(stream, blocking=True)
            threading.Timer(0.05, signal.raise_signal, [signal.SIGUSR1]).start()
            with pytest.raises(KeyboardInterrupt):
                event.synchronize()
    finally:
        signal.signal(signal.SIGUSR1, previous)


def timed(device=0):
    return recorded(torch.npu.current_stream(device), enable_timing=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Event().record("stream"), TypeError, "torch.npu.Stream"),
        (lambda: Event().wait(0), TypeError, "torch.npu.Stream"),
        (lambda: Event().wait(torch.Stream("cpu")), TypeError, "torch.npu.Stream"),
        (lambda: ExternalEvent().reset(Event()), TypeError, "torch.npu.Stream"),
        (lambda: timed().elapsed_time(None), TypeError, "npu_strategy.Event"),
        (lambda: Event("npu"), TypeError, "enable_timing must be a bool"),
        (lambda: Event().synchronize("1s"), TypeError, "seconds"),
        (lambda: Event().synchronize(-1), ValueError, "at least 0"),
        (lambda: Event().synchronize(float("nan")), ValueError, "at least 0"),
        (lambda: Event(True, interprocess=True), RuntimeError, "enable_timing and interprocess"),
        (lambda: Event(True, external=True), RuntimeError, "enable_timing and external"),
        (lambda: Event(interprocess=True, external=True), RuntimeError, "interprocess and ext"),
        (lambda: recorded().recorded_time(), RuntimeError, "enable_timing=True"),
        (lambda: timed().elapsed_time(recorded()), RuntimeError, "enable_timing=True"),
        (lambda: timed().elapsed_time(Event(True)), RuntimeError, "must be recorded"),
        (lambda: timed(0).elapsed_time(timed(1)), RuntimeError, "clocks differ"),
        (lambda: recorded().reset(), RuntimeError, "Only an external event"),
        (lambda: recorded(external=True).query(), RuntimeError, "the host cannot"),
        (lambda: recorded(external=True).synchronize(), RuntimeError, "the host cannot"),
        (lambda: recorded(external=True).wait(torch.npu.Stream(1)), RuntimeError, "per device"),
        (lambda: pickle.dumps(Event()), RuntimeError, "interprocess=True"),
        (lambda: Event.from_ipc_handle(0, b"short"), RuntimeError, "64 bytes, not 5"),
        (lambda: Event.from_ipc_handle(0, "x" * 64), TypeError, "bytes"),
        (lambda: Event.from_ipc_handle("cpu", bytes(64)), RuntimeError, "only on an NPU"),
        (lambda: Event.from_ipc_handle(9, bytes(64)), RuntimeError, "no npu:9"),
        (lambda: Event.from_ipc_handle(0, bytes(64)), RuntimeError, "Cannot open the event"),
    ],
)
def test_misuse_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_generic_torch_stream_is_accepted():
    assert recorded(torch.accelerator.current_stream(3)).device == torch.device("npu:3")


def test_an_external_event_serves_one_wait_between_resets():
    producer, consumer, gate = torch.npu.Stream(0), torch.npu.Stream(0), ExternalEvent()
    for _ in range(2):
        gate.wait(consumer)
        bystander = torch.npu.Stream(0)
        with pytest.raises(RuntimeError, match="only once"):
            gate.wait(bystander)
        recorded(bystander).synchronize(timeout=PATIENCE)  # the refused wait was not queued
        tensor, expected = late_upload(producer)
        gate.record(producer)
        assert torch.equal(read_on(consumer, tensor), expected)
        gate.reset(consumer)
        consumer.synchronize()


def test_a_dropped_event_leaves_nothing():
    torch.npu.current_stream().synchronize()
    gc.collect()
    before = simulator.census()
    for flag in ("blocking", "enable_timing", "interprocess", "external"):
        event = recorded(**{flag: True})
        assert simulator.census()["events"] == before["events"] + 1
        del event
        assert simulator.census() == before


def test_an_interprocess_event_holds_up_another_device_without_the_host():
    with held_stream(1) as stream:
        recorded(stream, interprocess=True).wait(other := torch.npu.Stream(2))
        after = recorded(other)
        with pytest.raises(TimeoutError):
            after.synchronize(timeout=0.02)
    after.synchronize(timeout=PATIENCE)


def test_a_handle_opens_in_its_own_process_and_a_bare_npu_is_the_current_one():
    event = Event(interprocess=True, blocking=True)
    with torch.npu.device(2):
        handle = event.ipc_handle()
        opened = Event.from_ipc_handle("npu", handle)
    assert (len(handle), opened.device) == (64, torch.device("npu:2"))
    with held_stream(2) as stream:
        event.record(stream)
        copy = pickle.loads(pickle.dumps(event))
        assert (copy.query(), copy.blocking) == (False, True)
    assert copy.query()
    assert event._as_parameter_.value == ctypes.c_void_p(event.npu_event).value


@pytest.mark.parametrize("function", ["aclrtIpcGetEventHandle", "aclrtCreateEventExWithFlag"])
def test_interprocess_events_are_refused_where_cann_has_none(function):
    assert interprocess_supported()
    with hidden(function):
        assert not interprocess_supported()
        for create in (
            lambda: Event(interprocess=True),
            lambda: Event.from_ipc_handle(0, bytes(64)),
        ):
            with pytest.raises(RuntimeError, match="no interprocess events"):
                create()


def ask_twice_while_the_driver_refuses(function):
    with simulator.fault(function, count=0, code=507899) as hits:
        return interprocess_supported(), interprocess_supported(), hits()


@pytest.mark.parametrize("function", ["aclrtIpcGetEventHandle", "aclrtCreateEventExWithFlag"])
def test_any_failure_of_the_probe_means_no_and_is_remembered(function):
    with Peer() as peer:
        assert peer(ask_twice_while_the_driver_refuses, function) == (False, False, 1)


def test_driver_25_shares_events_only_with_small_pages():
    assert (_C.driver_shares_events(4096), _C.driver_shares_events(65536)) == (True, False)


@pytest.mark.parametrize("timeout", [None, PATIENCE])
def test_cann_is_asked_to_wait_only_for_an_interprocess_event_that_is_complete(timeout):
    """Its own wait sleeps in steps of 100 ms."""
    stream = torch.npu.Stream(0)
    _tensor, _values = late_upload(stream, delay=0.3)
    event = recorded(stream, interprocess=True)
    with simulator.counted_calls() as counts:
        event.synchronize(timeout)
    assert event.query()
    assert counts["aclrtQueryEventStatus"] > 1


@pytest.mark.no_device
def test_the_first_generation_has_no_interprocess_events():
    code = """
        from npu_strategy import _C
        from npu_strategy._sim.libraries import SIMULATOR
        _C.load(*[str(SIMULATOR)] * 3)
        print(_C.Event.interprocess_supported(0))
    """
    assert run_python(code, config=None, NPU_SIM_CHIP="Ascend910A").stdout == "False\n"


PEER = """
    import os, pickle, sys, torch
    from npu_strategy import Event
    from npu_strategy.events import ExternalEvent

    def say(*words):
        print("peer", *words, flush=True)

    def receive():
        try:
            return pickle.loads(bytes.fromhex(input()))
        except RuntimeError as error:
            say(error)

    receive()
    event = receive()
    say(event.device, event.query())
    event.wait(stream := torch.npu.Stream(3))
    stream.synchronize()
    say("waited", event.query())

    ExternalEvent().wait(stream)
    (own := Event(interprocess=True)).record(stream)
    say(own.ipc_handle().hex())
    input()
    os._exit(0)
"""


def test_events_between_processes():
    dropped = pickle.dumps(Event(interprocess=True))
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(PEER)],
        env=environment("sim"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as peer:
        answers = (line[5:].strip() for line in peer.stdout if line.startswith("peer "))
        with held_stream(1) as stream:
            event = recorded(stream, interprocess=True)
            print(dropped.hex(), pickle.dumps(event).hex(), sep="\n", file=peer.stdin, flush=True)
            assert "keep the event until it has been opened" in next(answers)
            assert next(answers) == "npu:1 False"
        assert next(answers) == "waited True"

        theirs = Event.from_ipc_handle("npu", bytes.fromhex(next(answers)))
        assert theirs.device == torch.device("npu:0")
        with pytest.raises(TimeoutError):
            theirs.synchronize(timeout=0.01)
        print(file=peer.stdin, flush=True)
    with pytest.raises(RuntimeError, match="ended before its record had run"):
        theirs.synchronize(timeout=PATIENCE)
