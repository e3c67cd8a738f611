import ctypes

import pytest

pytestmark = pytest.mark.no_device

OUT = ctypes.byref(ctypes.c_uint64())
SYNC, TIME_LINE, EXTERNAL = 0x1, 0x8, 0x20


def event(acl, flags=SYNC):
    return acl.get("aclrtCreateEventExWithFlag", flags)


def complete(acl, event):
    return acl.get("aclrtQueryEventStatus", event, at=1) == 1


def idle(acl, stream):
    return acl.get("aclrtStreamQuery", stream, at=1) == 0


def queue_a_failure(acl, stream):
    address, release = acl.malloc(4), acl.hold(stream)
    acl.aclrtMemsetAsync(address, 4, 0, 4, stream)
    acl.aclrtFree(address)
    release()


def test_streams_are_independent_and_waits_time_out(acl):
    held, other = acl.stream(), acl.stream()
    release = acl.hold(held)
    assert (acl.aclrtSynchronizeStream(other), acl.aclrtSynchronizeStream(None)) == (0, 0)
    assert not idle(acl, held)
    assert acl.aclrtSynchronizeStreamWithTimeout(held, 5) == 507046
    release()
    assert acl.aclrtSynchronizeDevice() == 0
    assert idle(acl, held)


def test_a_stream_belongs_to_its_device(acl):
    stream, address, mark = acl.stream(), acl.malloc(4), event(acl)
    acl.aclrtSetDevice(1)
    assert acl.aclrtMemsetAsync(address, 4, 0, 4, stream) == 107003
    assert acl.aclrtDestroyStream(stream) == 107003
    assert acl.aclrtSynchronizeStream(stream) == 0
    assert acl.aclrtRecordEvent(mark, acl.stream()) != 0
    assert acl.aclrtSynchronizeEvent(mark) == 0


def test_a_wait_for_another_device_s_event_succeeds_without_waiting(acl):
    producer, mark = acl.stream(), event(acl)
    release = acl.hold(producer)
    acl.aclrtRecordEvent(mark, producer)
    acl.aclrtSetDevice(1)
    consumer = acl.stream()
    assert acl.aclrtStreamWaitEvent(consumer, mark) == 0
    assert (idle(acl, consumer), complete(acl, mark)) == (True, False)
    assert (acl.aclrtSetDevice(0), release()) == (0, 0)


def test_a_device_runs_out_of_streams(acl):
    statuses = [acl.aclrtCreateStream(OUT) for _ in range(1984)]
    assert (statuses.count(0), statuses[-1]) == (1983, 207008)


def test_by_default_tasks_run_on_after_a_failure(acl):
    stream, address = acl.stream(), acl.malloc(1)
    queue_a_failure(acl, stream)
    acl.aclrtMemsetAsync(address, 1, 7, 1, stream)
    assert acl.aclrtSynchronizeStream(stream) != 0
    assert (acl.read(address, 1), acl.aclrtSynchronizeStream(stream)) == (b"\x07", 0)


def test_stop_on_failure_stops_the_whole_device(acl):
    stream, other, address = acl.stream(), acl.stream(), acl.malloc(1)
    assert acl.aclrtSetStreamFailureMode(stream, 1) == 0
    assert acl.aclrtSetStreamFailureMode(stream, 0) != 0
    queue_a_failure(acl, stream)
    assert acl.aclrtSynchronizeStream(stream) != 0
    acl.aclrtMemsetAsync(address, 1, 7, 1, other)
    assert acl.aclrtSynchronizeStream(other) != 0
    assert acl.read(address, 1) == b"\xff"


def test_forced_destruction_abandons_queued_work(acl):
    stream, mark = acl.stream(), event(acl)
    acl.hold(stream)
    acl.aclrtRecordEvent(mark, stream)
    assert acl.aclrtDestroyStreamForce(stream) == 0
    assert acl.aclrtSynchronizeEventWithTimeout(mark, 5000) == 0


def test_a_host_function_runs_in_order_and_cannot_call_the_runtime(acl):
    stream, seen = acl.stream(), []
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
        lambda argument: seen.append((argument, acl.aclrtGetDeviceCount(OUT) != 0))
    )
    for number in (1, 2, 3):
        acl.aclrtLaunchHostFunc(stream, callback, number)
    acl.aclrtSynchronizeStream(stream)
    assert seen == [(1, True), (2, True), (3, True)]


@pytest.mark.parametrize("flags", [0, 0x10, 0x20, 0x41, 0x100])
def test_bad_event_flags_are_refused(acl, flags):
    assert acl.aclrtCreateEventExWithFlag(OUT, flags) == 107000


def test_unrecorded_events_differ_by_how_they_were_made(acl):
    reusable, resettable = event(acl), acl.get("aclrtCreateEventWithFlag", SYNC)
    external, stream = acl.get("aclrtCreateEventWithFlag", EXTERNAL), acl.stream()
    assert (complete(acl, reusable), complete(acl, resettable)) == (True, False)
    assert acl.aclrtQueryEventStatus(external, OUT) == 207000
    assert acl.aclrtResetEvent(reusable, stream) == 207000
    assert acl.aclrtStreamWaitEvent(stream, event(acl, TIME_LINE)) == 207000
    assert acl.aclrtStreamWaitEvent(stream, acl.get("aclrtCreateEvent")) == 107000
    assert (acl.aclrtStreamWaitEvent(stream, reusable), idle(acl, stream)) == (0, True)


def test_a_wait_follows_the_record_that_was_latest_at_the_time(acl):
    slow, fast, waiter, mark = acl.stream(), acl.stream(), acl.stream(), event(acl)
    release = acl.hold(slow)
    acl.aclrtRecordEvent(mark, slow)
    acl.aclrtStreamWaitEvent(waiter, mark)
    assert acl.aclrtSynchronizeEventWithTimeout(mark, 5) == 507047
    acl.aclrtRecordEvent(mark, fast)
    assert acl.aclrtSynchronizeEvent(mark) == 0
    assert acl.aclrtSynchronizeStreamWithTimeout(waiter, 20) == 507046
    assert acl.aclrtDestroyEvent(mark) == 0
    release()
    assert acl.aclrtSynchronizeStream(waiter) == 0


def test_elapsed_time_does_not_wait(acl):
    stream, start, end = acl.stream(), event(acl, SYNC | TIME_LINE), event(acl, SYNC | TIME_LINE)
    assert acl.aclrtEventElapsedTime(OUT, start, end) == 507000
    acl.aclrtRecordEvent(start, stream)
    release = acl.hold(stream)
    acl.aclrtRecordEvent(end, stream)
    assert acl.aclrtEventElapsedTime(OUT, start, end) == 107006
    release()
    acl.aclrtSynchronizeStream(stream)
    assert acl.get("aclrtEventElapsedTime", start, end, kind=ctypes.c_float) > 0
    assert acl.get("aclrtEventElapsedTime", end, start, kind=ctypes.c_float) < 0
