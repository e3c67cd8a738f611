"""All-gather and reduce-scatter: values against the CPU, HCCL's calls, ordering and refusals."""

import pytest
import torch

from npu_strategy import _runtime, comm
from npu_strategy.comm.shards import all_gather_coalesced, reduce_scatter_coalesced
from tests.comm.support import ALL, assert_holds, calls_of, upload
from tests.comm.test_ordering import on_the_default_stream
from tests.comm.test_properties import cases, summable_dtype  # noqa: F401
from tests.support.ordering import fresh_values, late_copy, late_upload, read_on


def divided_shapes(case, count):
    """A few shapes, each with the lengths of its pieces. Some are even, and some pieces empty."""
    for _ in range(case.choice([1, 1, 2, 4])):
        lengths = case.choices([0, 1, 2, 5], k=count) if case.random() < 0.6 else [2] * count
        yield [sum(lengths), *case.shape()[:2]], lengths


def test_all_gather(cases):  # noqa: F811
    for case in cases[:12]:
        devices = case.choice([ALL, case.devices()])
        shapes, lengths = zip(*divided_shapes(case, len(devices)), strict=True)
        wholes = [case.values(shape, case.dtype()) for shape in shapes]
        by_device = zip(*map(torch.split, wholes, lengths), strict=True)
        pieces = [
            [case.place(p, d) for p in row] for d, row in zip(devices, by_device, strict=True)
        ]
        for device, row in zip(devices, all_gather_coalesced(pieces), strict=True):
            for found, whole in zip(row, wholes, strict=True):
                assert_holds(found, whole, device)
                assert found.untyped_storage().nbytes() == whole.nbytes or not whole.numel()


def test_reduce_scatter(cases):  # noqa: F811
    for case in cases[:12]:
        devices, dtype = case.choice([ALL, case.devices()]), summable_dtype(case)
        shapes, lengths = zip(*divided_shapes(case, len(devices)), strict=True)
        terms = [[case.values(shape, dtype) for shape in shapes] for _ in devices]
        tensors = [[case.place(t, d) for t in row] for d, row in zip(devices, terms, strict=True)]
        found = reduce_scatter_coalesced(tensors, lengths)
        for position, (first, *others) in enumerate(zip(*terms, strict=True)):
            for place, piece in enumerate(sum(others, first).split(lengths[position])):
                assert_holds(found[place][position], piece, devices[place])
                assert_holds(tensors[place][position], terms[place][position], devices[place])


def ones(*shapes):
    return [[upload(torch.ones(shape), device) for shape in shapes] for device in ALL]


@pytest.mark.parametrize("shapes", [[(8, 3)], [(8, 3), (5, 2), (1, 7)]])
def test_a_group_takes_one_call_on_each_device_and_a_lone_even_tensor_no_copy(shapes):
    tensors = ones(*shapes)
    lengths = [[len(part) for part in torch.empty(shape).tensor_split(4)] for shape in shapes]
    counts = []
    for function in ("HcclReduceScatter", "HcclAllGather", "aclrtMemcpyAsync"):
        with calls_of(function) as calls:
            wholes = all_gather_coalesced(reduce_scatter_coalesced(tensors, lengths))
            counts.append(calls())
    assert (*counts[:2], counts[2] > 0) == (4, 4, len(shapes) > 1)
    assert_holds(wholes[3][-1], torch.full(shapes[-1], 4.0), 3)


def gather_after_late_uploads(streams):
    pieces, values = zip(*(late_upload(stream, 0.02) for stream in streams), strict=True)
    return all_gather_coalesced([[piece] for piece in pieces]), [torch.cat(values)] * 4


def sum_after_late_uploads(streams):
    terms, values = zip(*(late_upload(stream, 0.02) for stream in streams), strict=True)
    lengths = [24, 500, 400, 100]
    return reduce_scatter_coalesced([[t] for t in terms], [lengths]), sum(values).split(lengths)


def is_right_on_side_streams(collective):
    streams = [torch.npu.Stream(device) for device in ALL]
    try:
        for stream in streams:
            torch.npu.set_stream(stream)
        rows, expected = collective(streams)
        found = [read_on(stream, tensor) for stream, (tensor,) in zip(streams, rows, strict=True)]
    finally:
        for device in reversed(ALL):
            torch.npu.synchronize(device)
            torch.npu.set_stream(torch.npu.default_stream(device))
    return all(map(torch.equal, found, expected))


@pytest.mark.parametrize("collective", [gather_after_late_uploads, sum_after_late_uploads])
def test_each_device_is_ordered_with_its_current_stream(transport, collective):
    assert is_right_on_side_streams(collective)


def test_that_check_notices_a_launch_on_another_stream(monkeypatch):
    def gather_on_the_default_streams(streams):
        all_gather_coalesced(ones((1,)))  # Making the communicator would outlast the uploads.
        pieces, values = zip(*(late_upload(stream, 0.3) for stream in streams), strict=True)
        with monkeypatch.context() as patch:
            patch.setattr(_runtime, "raw_stream", on_the_default_stream)
            return all_gather_coalesced([[piece] for piece in pieces]), [torch.cat(values)] * 4

    assert not is_right_on_side_streams(gather_on_the_default_streams)


def test_a_piece_may_be_overwritten_while_another_device_is_late(transport):
    values = [fresh_values() for _ in ALL]
    pieces = [[upload(own, device)] for device, own in enumerate(values)]
    late_copy(torch.empty(1024, device="npu:3"), fresh_values(), torch.npu.current_stream(3))
    wholes = all_gather_coalesced(pieces)
    pieces[0][0].copy_(other := fresh_values(), non_blocking=True)
    assert_holds(wholes[3][0], torch.cat(values), 3)
    assert_holds(pieces[0][0], other, 0)


def test_what_hccl_cannot_sum_is_refused_if_hccl_was_asked_for():
    tensors = [[upload(torch.ones(4, dtype=torch.uint8), device)] for device in ALL]
    with comm.transport("hccl"), pytest.raises(RuntimeError, match="HCCL cannot sum"):
        reduce_scatter_coalesced(tensors, [[1] * 4])


@pytest.mark.one_lane
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: all_gather_coalesced([]), "rows of one length"),
        (lambda: all_gather_coalesced([ones((2,))[0], []]), "rows of one length"),
        (lambda: all_gather_coalesced(ones((2,))[:1] * 2), "an NPU of their own"),
        (lambda: all_gather_coalesced([[torch.ones(2)]]), "must be on an NPU"),
        (lambda: all_gather_coalesced(ones(())), "must have rows"),
        (lambda: all_gather_coalesced([ones((2, 3))[0], ones((2, 4))[1]]), "must have rows"),
        (lambda: reduce_scatter_coalesced([ones((2,))[0], ones((3,))[1]], [[1, 1]]), "rows like"),
        (lambda: reduce_scatter_coalesced(ones((4,)), []), "0 lists of lengths for 1"),
        (lambda: reduce_scatter_coalesced(ones((4,)), [[1, 1, 1, 2]]), "do not divide 4 rows"),
        (lambda: reduce_scatter_coalesced(ones((4,)), [[5, -1, 0, 0]]), "do not divide 4 rows"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call()
