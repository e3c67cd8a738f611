import ctypes
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.sim.hccl.ranks import MAX, MIN, PRODUCT, SUM, TYPES, call, run

pytestmark = pytest.mark.no_device
FLOAT = TYPES["float32"]
# On both sides of the size up to which data is copied through the shared board.
COUNTS = (1, 4096, 4097, 70_001)


def values(rank, count, dtype="float32"):
    return np.random.default_rng([rank, count]).integers(-4, 5, count).astype(dtype)


def collectives(rank):
    rank.connect()
    me, size, root = rank.index, rank.size, rank.size - 1
    for count in COUNTS:
        rows = np.stack([values(peer, count * size) for peer in range(size)])
        blocks = rows.reshape(size, size, count)
        source, result = rank.upload(rows[me]), rank.upload(np.zeros_like(rows[me]))
        expectations = [
            ("AllReduce", (count, FLOAT, SUM), blocks[:, 0].sum(0)),
            ("Reduce", (count, FLOAT, MAX, root), blocks[:, 0].max(0 if me == root else None)),
            ("ReduceScatter", (count, FLOAT, SUM), blocks[:, me].sum(0)),
            ("AllGather", (count, FLOAT), blocks[:, 0].ravel()),
            ("Scatter", (count, FLOAT, root), blocks[root, me]),
        ]
        for function, arguments, expected in expectations:
            rank.hccl(function, source, result, *arguments)
            if function != "Reduce" or me == root:
                assert_array_equal(rank.download(result, expected.size), expected, function)
        rank.hccl("AlltoAll", source, count, FLOAT, result, count, FLOAT)
        assert_array_equal(rank.download(result, count * size), blocks[:, me].ravel())

        # In place, and queued without waiting in between.
        own = source + 4 * count * me
        rank.hccl("ReduceScatter", source, own, count, FLOAT, SUM)
        rank.hccl("AllGather", own, source, count, FLOAT)
        rank.hccl("Barrier")
        rank.hccl("AllReduce", source, source, count * size, FLOAT, SUM)
        rank.hccl("Broadcast", result, count * size, FLOAT, root)
        assert_array_equal(rank.download(source, count * size), rows.sum(0) * size)
        assert_array_equal(rank.download(result, count * size), blocks[:, root].ravel())
    uneven_all_to_all(rank)
    if size > 1:
        sends(rank)


def uneven_all_to_all(rank):
    me, peers = rank.index, np.arange(rank.size, dtype=np.uint64)
    sent, received = peers * 5000, np.full(rank.size, me * 5000, np.uint64)
    starts = [np.cumsum(counts) - counts for counts in (sent, received)]
    source = rank.upload(np.append(np.repeat(10 * me + peers, sent.astype(int)), 0).astype("f"))
    result = rank.upload(np.zeros(int(received.sum()) + 1, "f"))
    outgoing = source, sent.ctypes.data, starts[0].ctypes.data, FLOAT
    incoming = result, received.ctypes.data, starts[1].ctypes.data, FLOAT
    rank.hccl("AlltoAllV", *outgoing, *incoming)
    expected = np.repeat(10 * peers + me, me * 5000)
    assert_array_equal(rank.download(result, expected.size), expected)


class Item(ctypes.Structure):
    _fields_ = (
        ("direction", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("count", ctypes.c_uint64),
        ("type", ctypes.c_int),
        ("peer", ctypes.c_uint32),
    )


def sends(rank):
    me, count = rank.index, 1000
    before, after = (me - 1) % rank.size, (me + 1) % rank.size
    source, result = rank.upload(values(me, 2 * count)), rank.upload(np.zeros(2 * count, "f"))
    # Every rank sends first, which only a batch may do.
    items = [Item(0, source + 4 * count * half, count, FLOAT, after) for half in (0, 1)]
    items += [Item(1, result + 4 * count * half, count, FLOAT, before) for half in (0, 1)]
    rank.hccl("BatchSendRecv", (Item * 4)(*items), 4)
    assert_array_equal(rank.download(result, 2 * count), values(before, 2 * count))
    if me < 2:
        rank.hccl("Recv" if me else "Send", source, 2 * count, FLOAT, 1 - me)
        assert_array_equal(rank.download(source, 2 * count), values(0, 2 * count))


@pytest.mark.parametrize(
    ("size", "layout"), [(1, "threads"), (3, "threads"), (2, "processes"), (4, "processes")]
)
def test_every_operator_gives_numpys_result_under_random_delays(size, layout):
    run(collectives, size, layout=layout, NPU_SIM_JITTER_US=300)


def test_two_jobs_share_a_host_and_its_devices():
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, [collectives] * 2))


def reductions(rank):
    rank.connect()
    functions = {SUM: np.add, PRODUCT: np.multiply, MAX: np.maximum, MIN: np.minimum}
    names = ("int8", "int16", "int32", "int64", "uint64", "float16", "float32", "float64")
    for name, op in itertools.product(names, functions):
        if (name, op) == ("int16", PRODUCT):
            continue
        # Random bits reach overflow, subnormals, infinities and NaN.
        rows = [np.frombuffer(np.random.default_rng(r).bytes(160_008), name) for r in range(2)]
        data = rank.upload(rows[rank.index])
        rank.hccl("AllReduce", data, data, rows[0].size, TYPES[name], op)
        with np.errstate(all="ignore"):
            expected = functools.reduce(functions[op], rows)
        assert_array_equal(rank.download(data, expected.size, name), expected, f"{name} {op}")

    def bfloat16(numbers):
        return (np.array(numbers, "f").view(np.uint32) >> 16).astype(np.uint16)

    data = rank.upload(bfloat16([[256, 258, 1.5], [1, 1, -4]][rank.index]))
    rank.hccl("AllReduce", data, data, 3, TYPES["bfloat16"], SUM)
    assert_array_equal(rank.download(data, 3, "uint16"), bfloat16([256, 260, -2.5]))


def test_every_type_and_operation_rounds_as_ieee_does():
    run(reductions, NPU_SIM_CHIP="Ascend950")


def init_all(rank):
    devices, comms = (ctypes.c_int32 * 3)(2, 0, 3), (ctypes.c_void_p * 3)()
    free = rank.free_memory()
    call("HcclCommInitAll", 3, devices, comms)
    assert free - rank.free_memory() == 2 * 7 * 2**20

    def drive(index):
        own = type(rank)(devices[index], 3, None, None)
        own.comm = comms[index]
        data = own.upload(values(index, 70_001))
        own.hccl("Broadcast", data, 70_001, FLOAT, 2)
        assert_array_equal(own.download(data, 70_001), values(2, 70_001))
        call("aclrtFree", data)
        call("HcclCommDestroy", own.comm)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(drive, range(3)))
    assert rank.free_memory() == free


def test_one_process_drives_a_communicator_that_holds_twice_the_buffer_size():
    run(init_all, 1, HCCL_BUFFSIZE=7)
