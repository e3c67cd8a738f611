import ctypes
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from tests.sim.hccl.ranks import PRODUCT, SUM, TYPES, CannError, call, run

pytestmark = pytest.mark.no_device
FLOAT = TYPES["float32"]
PARA, PTR, INTERNAL, NOT_SUPPORT, TIMEOUT, REMOTE, OOM = 1, 2, 4, 5, 9, 21, 24


def fails(code, pattern, function, *arguments):
    with pytest.raises(CannError, match=pattern) as caught:
        function(*arguments)
    assert code is None or caught.value.code == code


def all_reduce(rank, data, count=8):
    rank.hccl("AllReduce", data, data, count, FLOAT, SUM)
    rank.synchronize()


def async_error(rank):
    error = ctypes.c_int()
    call("HcclGetCommAsyncError", rank.comm, ctypes.byref(error))
    return error.value


def warmed_up(rank):
    rank.connect()
    data = rank.upload(np.ones(64, "f"))
    all_reduce(rank, data)
    rank.meet()
    return data


def bad_arguments(rank):
    data = warmed_up(rank)
    host = np.ones(8, "f")
    call("aclrtSetDevice", 3)
    elsewhere = rank.upload(host)
    fails(PARA, "belongs to device", all_reduce, rank, data)
    call("aclrtSetDevice", rank.index)
    for code, pattern, function, *arguments in [
        (PTR, "sendBuf is NULL", "AllReduce", None, data, 8, FLOAT, SUM),
        (PARA, "not device memory", "Broadcast", host.ctypes.data, 8, FLOAT, 0),
        (PARA, "is on device 3", "Broadcast", elsewhere, 8, FLOAT, 0),
        (PARA, "overrun", "Broadcast", data, 1000, FLOAT, 0),
        (PARA, "exceeds", "Broadcast", data, 2**35, FLOAT, 0),
        (PARA, "no rank 2", "Broadcast", data, 8, FLOAT, 2),
        (PARA, "aligned", "AllReduce", data + 1, data + 1, 8, FLOAT, SUM),
        (PARA, "overlap", "AllReduce", data, data + 4, 8, FLOAT, SUM),
        (PARA, "in place", "AlltoAll", data, 4, FLOAT, data, 4, FLOAT),
        (PARA, "its own peer", "Send", data, 4, FLOAT, rank.index),
        (NOT_SUPPORT, "reduce uint8", "AllReduce", data, data, 8, TYPES["uint8"], SUM),
        (NOT_SUPPORT, "reduce float64", "AllReduce", data, data, 8, TYPES["float64"], SUM),
        (NOT_SUPPORT, "no product", "AllReduce", data, data, 8, TYPES["bfloat16"], PRODUCT),
        (NOT_SUPPORT, "not a reduction", "AllReduce", data, data, 8, FLOAT, 4),
        (NOT_SUPPORT, "not a data type", "Broadcast", data, 8, 13, 0),
    ]:
        fails(code, pattern, rank.hccl, function, *arguments)
    fails(PTR, "stream is NULL", call, "HcclBarrier", rank.comm, None)
    call("HcclBroadcast", None, 0, FLOAT, 0, None, None)
    all_reduce(rank, data)
    assert rank.download(data, 1) == 4


def test_bad_arguments_are_refused_and_leave_the_communicator_usable():
    run(bad_arguments)


def first_generation(rank):
    data = warmed_up(rank)
    fails(NOT_SUPPORT, "transfer bfloat16", rank.hccl, "Broadcast", data, 8, TYPES["bfloat16"], 0)
    comms = (ctypes.c_void_p * 3)()
    fails(INTERNAL, "2 or 4", call, "HcclCommInitAll", 3, (ctypes.c_int32 * 3)(0, 1, 2), comms)


def test_the_first_generation_has_no_bfloat16_and_no_groups_of_three():
    run(first_generation, NPU_SIM_CHIP="Ascend910A")


def disagreement(rank):
    data = warmed_up(rank)
    both = r"(?=.*AllReduce\(8 x float32, sum\))(?=.*AllReduce\(9 x float32, sum\))"
    fails(None, both, all_reduce, rank, data, 8 + rank.index)
    fails(PARA, both, all_reduce, rank, data)

    rank.connect()
    rank.hccl(*[("Barrier",), ("Broadcast", data, 8, FLOAT, 1)][rank.index])
    fails(None, r"(?=.*Barrier\(\))(?=.*Broadcast\(8 x float32, root 1\))", rank.synchronize)

    rank.connect()
    rank.hccl("Recv" if rank.index else "Send", data, 8 + rank.index, FLOAT, 1 - rank.index)
    fails(None, r"Recv\(9 x float32, from rank 0\).*Send\(8 x", rank.synchronize)

    rank.share_root_info()
    fails(PARA, "expects . ranks, but another expects", rank.join, 2 + rank.index)
    rank.share_root_info()
    fails(PARA, "already has that rank", rank.join, 2, 0)
    call("aclrtSetDevice", 0)
    fails(PARA, "both use physical device 0", rank.connect)


def test_ranks_that_disagree_are_shown_both_calls():
    run(disagreement)


def failing_together(rank):
    data = warmed_up(rank)
    # Both ranks find the disagreement at about the same moment, and race to record it.
    for _ in range(1500):
        rank.connect()
        fails(None, r"rank . failed in HcclAllReduce", all_reduce, rank, data, 8 + rank.index)
        assert async_error(rank) == PARA
        call("HcclCommDestroy", rank.comm)


def test_ranks_that_fail_together_are_all_shown_the_first_failure():
    run(failing_together)


def killed(rank):
    data = warmed_up(rank)
    # Shared memory that has no name cannot outlive its users.
    shared = [line for line in Path("/proc/self/maps").read_text().splitlines() if " rw-s " in line]
    assert any("hccl" in line for line in shared)
    assert all(line.endswith("(deleted)") for line in shared)
    if rank.index == 0:
        # A forked child, such as a data loader's worker, must not make its parent look alive.
        if os.fork() == 0:
            rank.meet()
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    fails(None, r"rank 0 \(process \d+\) ended", all_reduce, rank, data)
    assert async_error(rank) == REMOTE
    rank.meet()


def test_a_killed_rank_is_named_without_waiting_for_a_timeout():
    run(killed, 3, HCCL_EXEC_TIMEOUT=0)


def absent(rank):
    data = warmed_up(rank)
    if rank.index == 0:
        rank.hccl("AllReduce", data, data, 8, FLOAT, SUM)  # returns: it is not the first
        fails(None, r"rank 1 did not arrive within 2 s \(HCCL_EXEC_TIMEOUT", rank.synchronize)
    rank.connect()
    if rank.index == 0:
        fails(TIMEOUT, "rank 1 did not arrive.*the first HcclBarrier", rank.hccl, "Barrier")
    rank.share_root_info()
    if rank.index == 0:
        fails(TIMEOUT, "rank 1 did not arrive.*HCCL_CONNECT_TIMEOUT", rank.join)
    rank.meet()


@pytest.mark.full
def test_a_rank_that_never_comes_is_named_at_the_timeout():
    run(absent, HCCL_EXEC_TIMEOUT=2, NPU_SIM_CONNECT_TIMEOUT_MS=2000)


def released(rank):
    rank.connect()
    if rank.index == 0:
        threading.Timer(0.5, call, ("HcclCommDestroy", rank.comm)).start()
        fails(INTERNAL, "was destroyed", rank.hccl, "Barrier")

    data = warmed_up(rank)
    if rank.index == 0:
        call("HcclCommDestroy", rank.comm)
    else:
        fails(None, "rank 0 .* destroyed its communicator", all_reduce, rank, data)

    data = warmed_up(rank)
    if rank.index == 0:
        rank.hccl("AllReduce", data, data, 8, FLOAT, SUM)
        call("aclrtDestroyStreamForce", rank.stream)
    else:
        while not async_error(rank):
            time.sleep(0.01)
        fails(None, "stream was destroyed", all_reduce, rank, data)
    rank.meet()


@pytest.mark.parametrize("layout", ["processes", "threads"])
def test_destroying_a_communicator_or_a_stream_releases_whoever_waits(layout):
    run(released, layout=layout)


def no_room(rank):
    if rank.index == 1:
        rank.upload(np.zeros(2**21, "b"))
    fails(OOM, "rank 1 cannot join: device 1 is out of memory", rank.connect)
    rank.meet()


def test_a_rank_without_room_for_the_buffers_fails_all():
    run(no_room, NPU_SIM_MEMORY=401 * 2**20)


def injected(rank):
    data = warmed_up(rank)
    fails(19, "HcclAllReduce", all_reduce, rank, data)
    all_reduce(rank, data)


def test_calls_are_subject_to_injected_faults():
    run(injected, NPU_SIM_FAULTS="HcclAllReduce:2:1:19:0")
