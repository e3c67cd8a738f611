"""torch's generic streams and events, mixed with those of `torch.npu`."""

import itertools

import pytest
import torch

import npu_strategy
from tests.support.lanes import needs_torch_npu
from tests.support.ordering import late_upload, open_devices, read_on

NPU = torch.device("npu:1")
EVENTS = {"npu": torch.npu.Event, "generic": torch.Event, "ours": npu_strategy.Event}


def generic(stream):
    """The same stream, as torch's own code gets it."""
    with torch.npu.stream(stream):
        found = torch.accelerator.current_stream()
    assert type(found) is torch.Stream
    return found


def through_the_streams(event, producer, consumer):
    assert producer.record_event(event) is event
    consumer.wait_event(event)


def through_the_event(event, producer, consumer):
    event.record(producer)
    event.wait(consumer)


def by_keyword(event, producer, consumer):
    producer.record_event(event=event)
    event.wait(stream=consumer)


def with_a_new_event(_, producer, consumer):
    consumer.wait_event(producer.record_event())


def without_an_event(_, producer, consumer):
    consumer.wait_stream(producer)


def is_ordered(order, event, generic_producer, generic_consumer):
    """Whether one stream reads what another uploads late, once `order` has joined the two."""
    producer, consumer = torch.npu.Stream(NPU), torch.npu.Stream(NPU)
    sides = (
        generic(producer) if generic_producer else producer,
        generic(consumer) if generic_consumer else consumer,
    )
    tensor, values = late_upload(producer, delay=0.1)
    order(event, *sides)
    seen = read_on(consumer, tensor)
    producer.synchronize()
    return torch.equal(seen, values)


@pytest.fixture(autouse=True)
def _on_the_second_device():
    open_devices()
    with torch.npu.device(NPU):
        yield


@pytest.mark.smoke
@pytest.mark.parametrize("kind", EVENTS)
@pytest.mark.parametrize("order", [through_the_streams, through_the_event, by_keyword])
def test_any_event_orders_generic_streams(order, kind):
    assert is_ordered(order, EVENTS[kind](), True, True)


@pytest.mark.parametrize("order", [through_the_streams, with_a_new_event, without_an_event])
def test_a_generic_stream_and_an_npu_stream_order_each_other(order):
    assert is_ordered(order, torch.npu.Event(), False, True)
    assert is_ordered(order, torch.Event(), True, False)


def test_a_stream_that_torch_has_made_waits_too():
    def order(event, producer, consumer):
        between = torch.Stream(NPU)
        between.wait_event(producer.record_event(event))
        consumer.wait_stream(between)

    assert is_ordered(order, torch.npu.Event(), False, False)


@needs_torch_npu
def test_torchs_own_method_does_not_wait():
    """This shows that the tests above can fail, and fails when the repair can go."""

    def order(event, producer, consumer):
        producer.record_event(event)
        torch.Stream.wait_event.__wrapped__(consumer, event)

    assert not all(is_ordered(order, torch.npu.Event(), False, True) for _ in range(5))


def test_what_cannot_be_mixed_is_refused():
    timed = [make(enable_timing=True) for make in (torch.npu.Event, torch.Event)]
    for event in timed:
        event.record()
        event.synchronize()
    for start, end in itertools.permutations(timed):
        with pytest.raises((TypeError, RuntimeError, ValueError)):
            start.elapsed_time(end)
    for method in (timed[0].record, timed[0].wait):
        with pytest.raises(TypeError, match=r"Expected a torch\.npu\.Stream"):
            method(torch.Stream("cpu"))


@needs_torch_npu
def test_an_external_event_takes_generic_streams():
    event, stream = torch.npu.ExternalEvent(), generic(torch.npu.Stream(NPU))
    assert is_ordered(through_the_streams, event, True, True)
    event.reset(stream)
    stream.synchronize()


@pytest.mark.full
@pytest.mark.parametrize("order", [through_the_streams, through_the_event])
def test_compiled_code_keeps_the_order(order):
    def step(x, event, producer, consumer):
        order(event, producer, consumer)
        return x + 1

    def compiled(*arguments):
        torch.compile(step, backend="eager")(torch.ones(1), *arguments)

    # Compiling takes longer than the upload does, so it is done first, on the same objects.
    event, producer, consumer = torch.npu.Event(), torch.npu.Stream(NPU), torch.npu.Stream(NPU)
    arguments = event, generic(producer), generic(consumer)
    compiled(*arguments)
    tensor, values = late_upload(producer, delay=0.5)
    compiled(*arguments)
    assert torch.equal(read_on(consumer, tensor), values)
