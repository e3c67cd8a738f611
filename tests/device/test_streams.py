"""Ordering. Delayed copies produce and consume, since an operator would drain the stream itself."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from npu_strategy import _runtime
from tests.support.lanes import needs_built_in_device
from tests.support.simulator import fault

NPU = torch.device("npu:1")


def pinned(value, size=1024):
    return torch.full((size,), float(value)).pin_memory()


def copy_late(target, source):
    """Queue a copy on the NPU's current stream that runs only after a long while."""
    device = source.device if target.is_cpu else target.device
    with fault("aclrtMemcpyAsync", delay=0.3):
        target.copy_(source, non_blocking=True)
        _runtime.raw_stream(torch.npu.current_stream(device))
    return target


@pytest.fixture(autouse=True)
def _settled():
    yield
    for device in range(torch.npu.device_count()):
        torch.npu.synchronize(device)


def test_current_device_and_stream_are_scoped_and_per_thread():
    side = torch.npu.Stream(NPU)
    with torch.npu.stream(side):
        assert (torch.npu.current_stream(), torch.empty(1, device="npu").device) == (side, NPU)
        with ThreadPoolExecutor(1) as thread:
            elsewhere = thread.submit(torch.npu.current_stream, NPU).result()
    assert elsewhere == torch.npu.default_stream(NPU) == torch.npu.current_stream(NPU) != side
    assert torch.npu.current_device() == 0
    assert 0 != _runtime.raw_stream(side) != _runtime.raw_stream(elsewhere)


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(RuntimeError):
        torch.ones(1, device="npu:4")
    assert torch.ones(1, device="npu").device == torch.device("npu:0")


def test_a_pinned_copy_is_asynchronous_and_an_operator_waits_for_it():
    values = copy_late(torch.zeros(1024, device=NPU), pinned(3))
    assert not torch.npu.current_stream(NPU).query()
    assert values.sum().item() == 3 * 1024


def test_a_converting_copy_waits_for_the_source_s_device():
    source = copy_late(torch.zeros(1024, device=NPU), pinned(3))
    assert torch.zeros(1024, dtype=torch.int32, device="npu:2").copy_(source).tolist() == [3] * 1024


@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_wait_stream_gives_stale_data(waits):
    values, side = torch.zeros(1024, device=NPU), torch.npu.Stream(NPU)
    with torch.npu.stream(side):
        copy_late(values, pinned(3))
    if waits:
        torch.npu.current_stream(NPU).wait_stream(side)
    assert values[0].item() == (3 if waits else 0)


@pytest.mark.parametrize("recorded", [True, False])
def test_a_missing_record_stream_lets_the_block_be_reused(recorded):
    side, result = torch.npu.Stream(NPU), pinned(0)
    values = torch.ones(1024, device=NPU)
    with torch.npu.stream(side):
        copy_late(result, values)
    if recorded:
        values.record_stream(side)
    del values
    others = [torch.full((1024,), 7.0, device=NPU) for _ in range(8)]
    side.synchronize()
    assert (result[0].item(), others[0].device) == (1 if recorded else 7, NPU)


def test_pinned_memory_outlives_its_queued_copy():
    values = copy_late(torch.zeros(1024, device=NPU), pinned(3))
    others = [pinned(7) for _ in range(8)]
    assert values[0].item() == 3
    assert all(other.is_pinned() for other in others)


@needs_built_in_device  # torch_npu has a fallback of its own for custom operators.
def test_an_output_is_not_written_ahead_of_a_copy_from_its_block():
    """While a kernel runs, another thread queues a copy from a block and frees it."""
    result, victims = pinned(0), [torch.ones(1024, device=NPU)]

    def interfere():
        torch.npu.set_device(NPU)
        copy_late(result, victims.pop())

    def kernel(values):
        thread = threading.Thread(target=interfere)
        thread.start()
        thread.join()
        return values + 7

    with torch.library._scoped_library("npu_test", "FRAGMENT") as library:
        library.define("interrupted(Tensor values) -> Tensor")
        library.impl("interrupted", kernel, "CPU")
        output = torch.ops.npu_test.interrupted(torch.zeros(1024, device=NPU))
    torch.npu.synchronize(NPU)
    assert (result[0].item(), output[0].item(), output.device) == (1, 7, NPU)


def test_events_order_and_time():
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    assert (start.device, start.query()) == (None, True)
    with torch.npu.device(NPU):
        values = torch.zeros(1024, device=NPU)
        start.record()
        copy_late(values, pinned(3))
        end.record()
    assert (end.device, end.query()) == (NPU, False)
    assert start.elapsed_time(end) >= 300
    assert end.query()
    with pytest.raises(RuntimeError):
        end.record(torch.npu.current_stream(0))


def test_an_npu_event_is_a_torch_event_and_holds_up_a_stream():
    values, side = torch.zeros(1024, device=NPU), torch.npu.Stream(NPU)
    with torch.npu.stream(side):
        copy_late(values, pinned(3))
    event = side.record_event()
    assert isinstance(event, torch.Event)
    event.wait(torch.npu.current_stream(NPU))
    assert values[0].item() == 3


@pytest.mark.parametrize("non_blocking", [True, False])
@pytest.mark.parametrize("target", ["cpu", "npu:1", "npu:2"])
@pytest.mark.parametrize("source", ["cpu", "npu:1"])
def test_copies_broadcast_convert_and_follow_strides(source, target, non_blocking):
    values = torch.arange(12.0).reshape(3, 4)
    for make, read in (
        (lambda **on: torch.zeros(3, 4, **on), lambda x: x),
        (lambda **on: torch.zeros(4, 3, **on).t(), lambda x: x),
        (lambda **on: torch.zeros(4, 3, dtype=torch.int8, **on), lambda x: x.t()),
        (lambda **on: torch.zeros(2, 8, **on)[:, ::2], lambda x: x[1]),
        (lambda **on: torch.zeros(3, 4, dtype=torch.cfloat, **on), lambda x: (x * 1j).conj()),
        (lambda **on: torch.zeros(0, 4, **on), lambda x: x[:0]),
    ):
        actual = make(device=target).copy_(read(values.to(source)), non_blocking=non_blocking)
        torch.npu.synchronize(NPU)
        assert torch.equal(actual.cpu(), make().copy_(read(values)))
