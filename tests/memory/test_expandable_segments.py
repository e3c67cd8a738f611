"""torch_npu's expandable segments, on the simulator's virtual memory."""

import pytest
import torch
import torch.distributed as dist

from tests.support.lanes import needs_torch_npu
from tests.support.ranks import launch

pytestmark = needs_torch_npu

MIB = 2**20
CONFIG = {"allocator": {"expandable_segments": True}, "sim": {"memory": "512MiB"}}


def block(mebibytes, value):
    return torch.full([mebibytes * MIB // 4], value, dtype=torch.float32, device="npu")


def outgrow_the_holes():
    """Without expandable segments, each survivor would pin the hole beside it."""
    block(300, 0)
    hole, survivor = block(280, 1), block(20, 2)
    del hole
    larger = block(400, 3)
    found = tuple(each[:: MIB // 4].unique().tolist() for each in (survivor, larger))
    assert {segment["is_expandable"] for segment in torch.npu.memory_snapshot()} == {True}
    with pytest.raises(torch.OutOfMemoryError):
        block(200, 4)
    del survivor, larger
    torch.npu.empty_cache()
    return found, torch.npu.memory_reserved()


def test_a_freed_hole_is_given_back_for_a_larger_tensor():
    assert launch(outgrow_the_holes, hosts=0, config=CONFIG) == [(([2], [3]), 0)]


def sum_over_ranks():
    dist.init_process_group("hccl")
    torch.npu.set_device(dist.get_rank())
    values = block(30, dist.get_rank() + 1)
    dist.all_reduce(values)
    return values.min().item(), values.max().item()


def test_a_collective_reads_a_tensor_that_spans_physical_blocks():
    assert launch(sum_over_ranks, config=CONFIG) == [(3, 3)] * 2
