"""Every collective against the CPU, over shapes, dtypes, strides and device orders."""

import contextlib

import pytest
import torch

from npu_strategy import comm
from npu_strategy.comm import transports
from tests.comm.support import ALL, Cases, assert_holds

BUFFER_SIZES = [0, 64, 300, 4096, 10 * 2**20]


@pytest.fixture(params=["auto", "hccl", "hccl in chunks", "copy"])
def cases(request, monkeypatch):
    """Sources of random choices. A failure's traceback shows the seed."""
    if "chunks" in request.param:
        monkeypatch.setattr(transports, "_MAX_COUNT", 100)
    with comm.transport(request.param.split()[0]):
        yield [Cases(f"{request.node.name} {seed}") for seed in range(30)]


def summable_dtype(case):
    while True:
        with contextlib.suppress(RuntimeError):
            transports.hccl_sum_type(dtype := case.dtype())
            return dtype


def test_broadcast(cases):
    for case in cases:
        values, devices = case.values(case.shape(), case.dtype()), case.devices(repeats=True)
        home = case.choice([*devices, *ALL, "cpu"])
        source = case.place(values, home)
        for copy, device in zip(comm.broadcast(source, devices), devices, strict=True):
            assert_holds(copy, values, device)
            assert (copy is source) == (device == home)

        out = [case.blank(values.shape, values.dtype, device) for device in devices]
        for result, given, device in zip(
            comm.broadcast(source, out=out), out, devices, strict=True
        ):
            assert result is given
            assert_holds(given, values, device)


def mixed_values(case, dtype):
    shapes, dtypes = [case.shape() for _ in range(3)], [dtype(case) for _ in range(2)]
    return [
        case.values(case.choice(shapes), case.choice(dtypes)) for _ in range(case.randint(0, 7))
    ]


def test_broadcast_coalesced(cases):
    for case in cases:
        values, devices = mixed_values(case, Cases.dtype), case.devices(repeats=True)
        home = case.choice([devices[0], devices[0], "cpu"])
        sources = [case.place(tensor, home) for tensor in values]
        rows = comm.broadcast_coalesced(sources, devices, case.choice(BUFFER_SIZES))
        for row, device in zip(rows, devices, strict=True):
            for copy, expected in zip(row, values, strict=True):
                assert_holds(copy, expected, device)
        assert home == "cpu" or list(map(id, rows[0])) == list(map(id, sources))


def test_scatter(cases):
    for case in cases:
        shape, devices = case.shape(least_rank=1), case.devices(repeats=True)
        dim = case.randrange(-len(shape), len(shape))
        if case.random() < 0.3:
            dim, devices, shape[0] = 0, ALL, 8
        values, home = case.values(shape, case.dtype()), case.choice([*ALL, "cpu"])
        source = case.place(values, home)
        pieces = comm.scatter(source, devices, dim=dim)
        chunks = values.chunk(len(devices), dim)
        for piece, chunk, device in zip(pieces, chunks, devices[: len(chunks)], strict=True):
            assert_holds(piece, chunk, device)

        cuts = sorted(case.randint(0, shape[dim]) for _ in devices[1:])
        chunks = values.tensor_split(cuts, dim)
        streams = [case.choice([None, torch.npu.Stream(device)]) for device in devices]
        sizes = [chunk.size(dim) for chunk in chunks]
        out = [case.blank(c.shape, c.dtype, d) for c, d in zip(chunks, devices, strict=True)]
        comm.scatter(source, dim=dim, out=out)
        pieces = comm.scatter(source, devices, sizes, dim, streams[: case.randint(0, 5)])
        for *results, chunk, device in zip(pieces, out, chunks, devices, strict=True):
            torch.npu.synchronize(device)
            for result in results:
                assert_holds(result, chunk, device)


def test_gather(cases):
    for case in cases:
        shape, dtype, devices = case.shape(least_rank=1), case.dtype(), case.devices(repeats=True)
        dim, chunks = case.randrange(-len(shape), len(shape)), []
        for _ in devices:
            shape[dim] = case.randint(0, 4)
            chunks.append(case.values(shape, dtype))
        pieces = list(map(case.place, chunks, devices))
        expected, destination = torch.cat(chunks, dim), case.choice([*ALL, "cpu"])
        assert_holds(comm.gather(pieces, dim, destination), expected, destination)

        out = case.blank(expected.shape, dtype, destination)
        assert comm.gather(pieces, dim, out=out) is out
        assert_holds(out, expected, destination)


def total(tensors):
    return sum(tensors[1:], tensors[0])


def test_reduce_add(cases):
    for case in cases:
        shape, dtype, devices = case.shape(), summable_dtype(case), case.devices(repeats=True)
        values, destination = [case.values(shape, dtype) for _ in devices], case.choice(devices)
        inputs = list(map(case.place, values, devices))
        assert_holds(comm.reduce_add(inputs, destination), total(values), destination)
        for tensor, before, device in zip(inputs, values, devices, strict=True):
            assert_holds(tensor, before, device)


def test_reduce_add_coalesced(cases):
    for case in cases:
        examples, devices = mixed_values(case, summable_dtype), case.devices(repeats=True)
        values = [[case.values(t.shape, t.dtype) for t in examples] for _ in devices]
        rows = [[case.place(t, d) for t in row] for row, d in zip(values, devices, strict=True)]
        destination = case.choice(devices)
        sums = comm.reduce_add_coalesced(rows, destination, case.choice(BUFFER_SIZES))
        for result, column in zip(sums, zip(*values, strict=True), strict=True):
            assert_holds(result, total(column), destination)


def test_plan(cases):
    for case in cases[:15]:
        examples, devices = mixed_values(case, summable_dtype), case.devices()
        placed = [case.place(tensor, devices[0]) for tensor in examples]
        plan = comm.Plan(placed, devices, case.choice(BUFFER_SIZES))
        for count in (len(devices), case.randint(1, len(devices))):
            values = [[case.values(t.shape, t.dtype) for t in examples] for _ in range(count)]
            rows = plan.broadcast([case.place(t, devices[0]) for t in values[0]], count)
            for row, device in zip(rows, devices[:count], strict=True):
                for copy, expected in zip(row, values[0], strict=True):
                    assert_holds(copy, expected, device)

            values = [[case.choice([t, t, None]) for t in row] for row in values]
            sums = plan.reduce_add(
                [None if t is None else case.place(t, device) for t in row]
                for row, device in zip(values, devices, strict=False)
            )
            for result, column in zip(sums, zip(*values, strict=True), strict=True):
                if present := [tensor for tensor in column if tensor is not None]:
                    assert_holds(result, total(present), devices[0])
                else:
                    assert result is None
