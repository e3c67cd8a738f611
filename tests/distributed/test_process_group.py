"""One contract for the built-in `hccl` backend and for torch_npu's."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from npu_strategy.parallel import entry_points
from tests.support.lanes import needs_built_in_device
from tests.support.ranks import launch
from tests.support.simulator import fault

DELAYS = {"sim": {"jitter": "500us"}}


def join(**options):
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl", **options)
    return dist.get_rank(), dist.get_world_size()


def row(rank, count=6, dtype=torch.float32):
    return (torch.arange(count) % 5 + rank).to(dtype)


def same(actual, expected):
    assert actual.device == torch.device("npu", int(os.environ["LOCAL_RANK"]))
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


def finish(work):
    if work is not None:
        work.wait()


def reductions(rank, size, count, async_op):
    rows = torch.stack([row(peer, count * size) for peer in range(size)])
    for op, expected in [
        (ReduceOp.SUM, rows.sum(0)),
        (ReduceOp.AVG, rows.sum(0) / size),
        (ReduceOp.PRODUCT, rows.prod(0)),
        (ReduceOp.MAX, rows[-1]),
        (ReduceOp.MIN, rows[0]),
    ]:
        tensor = rows[rank].npu()
        finish(dist.all_reduce(tensor, op, async_op=async_op))
        same(tensor, expected)
        tensor, part = rows[rank].npu(), torch.empty(count, device="npu")
        finish(dist.reduce_scatter_tensor(part, tensor, op, async_op=async_op))
        same(part, expected.chunk(size)[rank])
    finish(dist.reduce_scatter(part, list(tensor.chunk(size)), async_op=async_op))
    same(part, rows.sum(0).chunk(size)[rank])
    finish(dist.reduce(tensor, 1, async_op=async_op))
    if rank == 1:
        same(tensor, rows.sum(0))


def movements(rank, size, count, async_op):
    rows = torch.stack([row(peer, count * size) for peer in range(size)])
    own, columns = rows[rank].npu(), rows.view(size, size, count)[:, rank]
    tensor = own.clone()
    finish(dist.broadcast(tensor, 1, async_op=async_op))
    same(tensor, rows[1])
    whole = torch.empty(rows.numel(), device="npu")
    finish(dist.all_gather_into_tensor(whole, own, async_op=async_op))
    same(whole, rows.flatten())
    parts = [torch.empty_like(own) for _ in range(size)]
    finish(dist.all_gather(parts, own, async_op=async_op))
    same(torch.stack(parts), rows)
    parts = [torch.empty_like(own) for _ in range(size)]
    finish(dist.gather(own, parts if rank == 0 else None, async_op=async_op))
    if rank == 0:
        same(torch.stack(parts), rows)
    finish(dist.scatter(tensor, parts if rank == 0 else None, async_op=async_op))
    same(tensor, rows[rank])
    finish(dist.all_to_all_single(tensor, own, async_op=async_op))
    same(tensor, columns.flatten())
    parts = [torch.empty(count, device="npu") for _ in range(size)]
    finish(dist.all_to_all(parts, list(own.chunk(size)), async_op=async_op))
    same(torch.stack(parts), columns)


def uneven(rank, size):
    parts = [torch.empty(peer + 1, device="npu") for peer in range(size)]
    dist.all_gather(parts, row(rank, rank + 1).npu())
    same(torch.cat(parts), torch.cat([row(peer, peer + 1) for peer in range(size)]))
    sent = [peer + 1 for peer in range(size)]
    out = torch.empty(size * (rank + 1), 2, device="npu")
    dist.all_to_all_single(
        out, torch.full((sum(sent), 2), 1.0 * rank).npu(), [rank + 1] * size, sent
    )
    same(out[:, 0], torch.arange(1.0 * size).repeat_interleave(rank + 1))
    objects = [None] * size
    dist.all_gather_object(objects, "x" * rank)
    assert objects == ["x" * peer for peer in range(size)]


def dtypes(rank, size):
    for dtype in (torch.half, torch.bfloat16, torch.int8, torch.uint8, torch.long, torch.bool):
        tensor = row(rank, dtype=dtype).npu()
        dist.all_reduce(tensor)
        same(tensor, sum(row(peer, dtype=dtype).float() for peer in range(size)).to(dtype))
        tensor = row(rank, dtype=dtype).npu()
        dist.broadcast(tensor, 0)
        same(tensor, row(0, dtype=dtype))


def messages(rank, size):
    received = torch.empty(6, device="npu")
    after, before = (rank + 1) % size, (rank - 1) % size
    batch = [
        dist.P2POp(dist.isend, row(rank).npu(), after),
        dist.P2POp(dist.irecv, received, before),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(received, row(before))
    if rank == 1:
        dist.send(row(7).npu(), 0)
    elif rank == 0:
        dist.recv(received, 1)
        same(received, row(7))


def subgroup(rank, size):
    group = dist.new_group([0, size - 1])
    if rank in (0, size - 1):
        tensor = row(rank).npu()
        dist.all_reduce(tensor, group=group)
        same(tensor, row(0) + row(size - 1))


def refusals(rank, size):
    for tensor, op in [
        (row(0, dtype=torch.float64).npu(), ReduceOp.SUM),
        (row(0, dtype=torch.int32).npu(), ReduceOp.BAND),
        (torch.ones(3, 4, device="npu")[:, ::2], ReduceOp.SUM),
        (row(0), ReduceOp.SUM),
    ]:
        with pytest.raises(RuntimeError):
            dist.all_reduce(tensor, op)


def everything():
    rank, size = join()
    for count, async_op in [(3, False), (3, True), (5000, False), (5000, True)]:
        reductions(rank, size, count, async_op)
        movements(rank, size, count, async_op)
    for case in (uneven, dtypes, messages, subgroup, refusals):
        case(rank, size)
    dist.barrier()
    backend = dist.get_backend()
    dist.destroy_process_group()
    return backend, size


@pytest.mark.parametrize("size", [2, 4])
def test_collectives_are_exact_under_random_delays(size):
    assert launch(everything, size=size, config=DELAYS) == [("hccl", size)] * size


def everything_after_a_step():
    entry_points.install()
    return everything()


@pytest.mark.full
def test_collectives_are_exact_once_npu_dp_watches_their_writes():
    assert launch(everything_after_a_step) == [("hccl", 2)] * 2


@needs_built_in_device
def test_collectives_are_exact_between_hosts():
    assert launch(everything, size=4, hosts=2) == [("hccl", 4)] * 4


def ordering():
    rank, _ = join()
    tensor = torch.zeros(6, device="npu")
    dist.all_reduce(tensor)
    source, result = row(rank).pin_memory(), torch.zeros(6).pin_memory()
    stream, store = torch.npu.Stream(), dist.distributed_c10d._get_default_store()
    torch.npu.synchronize()
    with torch.npu.stream(stream):
        with fault("aclrtMemcpyAsync", delay=0.2):
            tensor.copy_(source, non_blocking=True)
            assert stream.npu_stream
        if rank == 1:
            store.wait(["queued"])
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            assert not work.is_completed()
            store.set("queued", "")
        work.wait()
        result.copy_(tensor, non_blocking=True)
    stream.synchronize()
    assert work.is_completed()
    assert torch.equal(result, row(0) + row(1))
    future = dist.all_reduce(tensor, async_op=True).get_future()
    same(future.then(lambda done: done.value()[0] + 1).wait(), 2 * result + 1)


def test_a_collective_is_asynchronous_and_ordered_with_its_stream():
    launch(ordering)


def misbehave(how):
    rank, _ = join()
    tensor = torch.ones(8, device="npu")
    dist.all_reduce(tensor)
    torch.npu.synchronize()
    if how == "killed":
        store = dist.distributed_c10d._get_default_store()
        store.set(f"ready {rank}", "")
        store.wait(["ready 0", "ready 1", "ready 2"])
    if rank == 1 and how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 1 and how == "frozen":
        return None
    with pytest.raises(RuntimeError) as caught:  # noqa: PT012
        dist.all_reduce(tensor[: 8 - rank] if how == "disagrees" else tensor)
        tensor.cpu()
    return str(caught.value)


def reports_when(how, **options):
    # Or else torch_npu's watchdog would abort the ranks before they could report.
    outcomes = launch(misbehave, how, check=False, HCCL_ASYNC_ERROR_HANDLING=0, **options)
    return [outcome.value and outcome.value + outcome.output for outcome in outcomes]


def test_a_killed_rank_is_named_without_waiting_for_a_timeout():
    first, _, third = reports_when("killed", size=3, HCCL_EXEC_TIMEOUT=0)
    assert "rank 1 (process" in first
    assert "rank 1 (process" in third


def test_a_frozen_rank_is_named_at_the_configured_timeout():
    first, _ = reports_when("frozen", config={"hccl": {"exec_timeout": "3s"}})
    assert "rank 1 did not arrive within 3 s" in first


@needs_built_in_device
def test_between_hosts_a_killed_rank_is_named_and_the_configured_timeout_holds():
    options = {"size": 3, "hosts": 3, "config": {"hccl": {"exec_timeout": "3s"}}}
    assert any(
        "rank 1 ended" in report for report in filter(None, reports_when("killed", **options))
    )
    first, _ = reports_when("frozen", **options | {"size": 2, "hosts": 2})
    assert "did not arrive within 3 s" in first


def test_ranks_that_disagree_see_both_calls():
    for report in reports_when("disagrees"):
        assert "HcclAllReduce(8 x float32, sum)" in report
        assert "HcclAllReduce(7 x float32, sum)" in report


def barrier_before_any_tensor():
    dist.init_process_group("hccl")
    dist.barrier()
    return torch.ones(1, device="npu").device.type


def test_a_barrier_may_come_before_any_other_use_of_the_device():
    assert launch(barrier_before_any_tensor, size=1) == ["npu"]
