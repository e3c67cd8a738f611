"""The ordering check passes, and fails when any one thing that it guards is taken out."""

import threading

import pytest
import torch

from npu_strategy import Event, _runtime, comm
from npu_strategy.cli.selftest.ordering import wrong_rounds
from npu_strategy.events import ExternalEvent
from tests.comm.support import ALL
from tests.support import simulator
from tests.support.lanes import needs_torch_npu
from tests.support.ordering import fresh_values, held_stream, late_copy, late_upload, read_on


@pytest.mark.full
def test_a_thousand_rounds_give_no_wrong_value():
    simulator.jitter(200e-6, seed=1)
    assert list(wrong_rounds(ALL, rounds=1000, seed=1)) == []


_handles = {}


def without_the_drain(stream, drain=_runtime.raw_stream):
    key = stream.device_index, stream.stream_id
    if key not in _handles:
        _handles[key] = drain(stream)
    return _handles[key]


def draining_only_the_current_device(stream):
    return stream.npu_stream


def on_the_default_stream(stream, handle=_runtime.raw_stream):
    return handle(torch.npu.default_stream(stream.device_index))


def not_waiting(*arguments):
    pass


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (Event, "wait", not_waiting),
        (Event, "synchronize", not_waiting),
        (_runtime, "raw_stream", on_the_default_stream),
        pytest.param(_runtime, "raw_stream", without_the_drain, marks=needs_torch_npu),
        pytest.param(
            _runtime, "raw_stream", draining_only_the_current_device, marks=needs_torch_npu
        ),
    ],
)
def test_the_rounds_notice_what_is_taken_out(monkeypatch, owner, name, replacement):
    simulator.jitter(200e-6, seed=1)
    monkeypatch.setattr(owner, name, replacement)
    assert "wrong values" in next(wrong_rounds(ALL, rounds=1000, seed=1))


def test_scatter_orders_each_piece_with_its_own_stream(transport):
    tensor, values = late_upload(torch.npu.current_stream(0))
    streams = [torch.npu.Stream(device) for device in (0, 1, 1)]
    pieces = comm.scatter(tensor, [0, 1, 1], streams=streams)
    for piece, stream, expected in zip(pieces, streams, values.chunk(3), strict=True):
        assert torch.equal(read_on(stream, piece), expected)


def test_a_plan_waits_for_the_stream_that_last_read_its_copies(transport):
    first, second = fresh_values(), fresh_values()
    sources = [first.to("npu:0"), second.to("npu:0")]
    plan, seen = comm.Plan(sources[:1], [0, 1]), torch.zeros(1024).pin_memory()
    late_copy(seen, plan.broadcast(sources[:1])[1][0], torch.npu.current_stream(1))
    with torch.npu.stream(side := torch.npu.Stream(1)):
        copy = plan.broadcast(sources[1:])[1][0]
    assert torch.equal(read_on(side, copy), second)
    torch.npu.synchronize(1)
    assert torch.equal(seen, first)


def test_a_device_runs_one_collective_at_a_time_across_streams():
    tensor, side = torch.empty(4, device="npu:0"), torch.npu.Stream(0)
    # Two communicators, since HCCL itself keeps the calls of one in order.
    for peer in (1, 2):
        comm.broadcast(tensor, [peer])
    torch.npu.synchronize(0)
    with held_stream(0) as held:
        for stream, peer in ((held, 1), (side, 2)):
            with torch.npu.stream(stream):
                comm.broadcast(tensor, [peer])
        second = side.record_event(Event())
        with pytest.raises(TimeoutError):
            second.synchronize(timeout=0.2)
    second.synchronize(timeout=30)


def test_other_threads_run_while_copies_make_the_host_wait():
    values, stream, gate = fresh_values(), torch.npu.Stream(0), ExternalEvent()
    tensor = values.to("npu:0")
    gate.wait(stream)
    opener = threading.Timer(0.05, gate.record, [torch.npu.default_stream(0)])
    opener.start()
    with torch.npu.stream(stream), comm.transport("copy"):
        (copy,) = comm.broadcast(tensor, [1])
    opener.join()
    assert torch.equal(copy.cpu(), values)
