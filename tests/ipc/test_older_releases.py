"""What torch 2.7.1, its torch_npu or an older CANN lacks is hidden in a peer."""

import pytest
import torch
from torch.utils.data import DataLoader as StockLoader

from npu_strategy import ipc
from tests.data.support import Numbered, number_of
from tests.ipc.support import being_written, drop, make, read_behind_its_stream, values
from tests.support import simulator
from tests.support.lanes import needs_built_in_device, needs_torch_npu
from tests.support.ordering import hidden
from tests.support.peers import Peer, context
from tests.support.process import run_python

EVENT_FUNCTIONS = ["aclrtIpcGetEventHandle", "aclrtIpcOpenEventHandle"]
NOT_SUPPORTED = 207000


def hide_moving(*_):
    def missing(storage):
        raise AttributeError

    torch.UntypedStorage._swap_data_ptr_ = property(missing)


def share_while_it_is_written(lacking):
    tensor = ipc.empty(1000, device="npu:3").zero_()
    being_written(tensor, torch.npu.current_stream(3), delay=0.3)
    with (
        hidden(*EVENT_FUNCTIONS)
        if lacking == "CANN"
        else simulator.fault("aclrtCreateEventExWithFlag", code=NOT_SUPPORTED)
    ):
        return ipc.share(tensor)


@pytest.mark.parametrize("lacking", ["CANN", "the chip"])
def test_without_interprocess_events_the_producer_waits(lacking):
    with Peer() as old, hidden(*EVENT_FUNCTIONS):
        assert read_behind_its_stream(old(share_while_it_is_written, lacking).open()) == {1}


def test_without_shared_memory_in_cann_the_missing_function_is_named():
    tensor = ipc.empty(2**20, device="npu:0")
    with hidden("aclrtIpcMemGetExportKey"), pytest.raises(RuntimeError, match="GetExportKey"):
        ipc.share(tensor)


@pytest.mark.parametrize("allocator", [{"kind": "caching"}, {"kind": "arena", "limit": "64MiB"}])
def test_a_torch_that_cannot_move_a_storage_shares_whole_segments(allocator):
    with Peer(config={"allocator": allocator}) as old:
        old(hide_moving)
        received = old(make, "t")
        received.add_(1)
        torch.npu.synchronize()
        assert old(values, "t") == [1, 2, 3, 4]
        old(drop, "t")
        old(make, "in its place", 4)
        assert received.tolist() == [1, 2, 3, 4]


def load_with_old_workers():
    options = {"worker_init_fn": hide_moving, "multiprocessing_context": context}
    loader = StockLoader(Numbered(4, device="npu:0"), None, num_workers=1, **options)
    return [number_of(batch) for batch in list(loader)]


def test_it_refuses_other_blocks_except_as_a_workers_batches():
    with Peer(config={"allocator": {"kind": "direct"}}, daemon=False) as old:
        old(hide_moving)
        with pytest.raises(RuntimeError, match=r"ipc\.empty"):
            old(make, "t")
        assert old(load_with_old_workers) == [0, 1, 2, 3]


def share_a_new_tensor():
    return ipc.share(torch.ones(4, device="npu:0"))


@needs_torch_npu
@pytest.mark.parametrize("can_move", [True, False])
def test_an_expandable_segment_is_moved_or_else_left_to_torch_npu(can_move):
    with Peer(config={"allocator": {"expandable_segments": True}}) as producer:
        if not can_move:
            producer(hide_moving)
        received = producer(make, "t")
        received.add_(1)
        torch.npu.synchronize()
        assert producer(values, "t") == [1, 2, 3, 4]
        del received
        if not can_move:
            with pytest.raises(RuntimeError, match="turn `expandable_segments` off"):
                producer(share_a_new_tensor)


@needs_built_in_device
def test_is_shared_does_not_rely_on_torch_to_know_npus():
    code = """
        import torch
        torch.UntypedStorage.is_shared = lambda storage: False  # as before torch knew of NPUs
        import npu_strategy
        npu_strategy.configure("sim")
        print([torch.ones(1, device=device).is_shared() for device in ("npu:0", "cpu")])
    """
    assert run_python(code, config=None).stdout == "[True, False]\n"
