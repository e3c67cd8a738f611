"""What every kind of allocator promises. test_kinds.py runs it again under the other kinds."""

import ctypes
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.cuda import _memory_viz

from npu_strategy import ConfigError, _runtime, comm, memory
from tests.memory.support import KIND, MIB, block, current, needs_owned_pools, settle
from tests.support import simulator
from tests.support.ordering import fresh_values, held_stream, late_copy, read_on


@pytest.fixture(autouse=True)
def _from_a_clean_state():
    block(1)
    settle()
    yield
    memory.set_limit("100%", 1)


def test_this_is_the_chosen_kind():
    backend = {"caching": "native", "plugin": "pluggable"}.get(KIND, KIND)
    assert torch.npu.get_allocator_backend() == backend


def test_blocks_are_aligned_and_keep_their_tails_and_contents():
    chance, live = random.Random(0), []
    for serial in range(150):
        if live and chance.random() < 0.4:
            live.pop(chance.randrange(len(live)))
        size = chance.choice([1, 480, 481, 512, 4096, 70_000, MIB - 32, MIB + 1])
        live.append((block(size).fill_(serial), serial))
    live.sort(key=lambda entry: entry[0].data_ptr())
    for (tensor, _), (following, _) in zip(live, live[1:], strict=False):  # noqa: RUF007
        assert tensor.data_ptr() + tensor.nbytes + 32 <= following.data_ptr()
    for tensor, serial in live:
        assert (tensor.device.type, tensor.data_ptr() % 64) == ("npu", 0)
        assert tensor.cpu().eq(serial).all()


def test_statistics_and_peaks():
    memory.reset_peaks(1)
    before, elsewhere = memory.stats(1), memory.stats(2)
    allocated = before["allocated_bytes.all.current"]
    tensor = block(1000)
    block(3 * MIB)
    stats = memory.stats("npu:1")
    assert stats["allocated_bytes.all.current"] == allocated + 1536 == torch.npu.memory_allocated(1)
    assert stats["allocation.small_pool.current"] == before["allocation.small_pool.current"] + 1
    assert stats["allocated_bytes.all.peak"] > allocated + 3 * MIB + 1536
    assert stats["allocated_bytes.all.peak"] == torch.npu.max_memory_allocated(1)
    assert stats["reserved_bytes.all.current"] >= stats["allocated_bytes.all.current"]
    assert stats == dict(torch.npu.memory_stats(1))
    assert memory.stats(2) == elsewhere
    assert torch.npu.memory_summary(1)

    del tensor
    memory.reset_peaks(1)
    assert memory.stats(1)["allocated_bytes.all.peak"] == allocated
    torch.npu.reset_accumulated_memory_stats(1)
    assert memory.stats(1)["allocation.all.freed"] == 0


def test_everything_is_returned():
    before = current("reserved_bytes"), current("active_bytes"), simulator.census()["allocations"]
    tensors = [block(size) for size in (10, 2 * MIB, 30 * MIB)]
    del tensors
    settle()
    after = current("reserved_bytes"), current("active_bytes"), simulator.census()["allocations"]
    assert after == before


def limit_to(spare):
    memory.set_limit(current("allocated_bytes" if KIND == "arena" else "reserved_bytes") + spare, 1)


def test_a_limit_gives_out_of_memory_with_the_sizes_after_one_retry():
    limit_to(40 * MIB)
    before, kept = memory.stats(1), block(30 * MIB)
    with pytest.raises(
        torch.OutOfMemoryError, match=r"NPU out of memory.*allocate 2\d.00 MiB.*allowed"
    ):
        block(24 * MIB)
    after = memory.stats(1)
    assert after["num_ooms"] == before["num_ooms"] + 1
    assert after["num_alloc_retries"] == before["num_alloc_retries"] + 1
    assert block(30 * MIB, device=2).device.index == 2
    del kept
    assert block(36 * MIB).nbytes == 36 * MIB
    assert torch.npu.current_device() == 0


def test_more_than_the_device_has_is_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError, match=r"allocate 64.00 GiB.*8.00 GiB total"):
        block(64 << 30)
    assert block(MIB).nbytes == MIB


def test_the_retry_waits_for_what_another_stream_has_freed():
    limit_to(40 * MIB)
    values, stream = fresh_values(), torch.npu.Stream(1)
    with torch.npu.stream(stream):
        late_copy(block(30 * MIB)[: values.nbytes].view(values.dtype), values, stream)
    tensor = block(30 * MIB).fill_(0)
    stream.synchronize()
    assert not tensor.any()


def overwritten_while_queued(protect):
    """Whether another stream's read of a freed tensor sees what its memory is used for next."""
    values, other, seen = fresh_values(), fresh_values(), torch.zeros(1024).pin_memory()
    tensor = values.to("npu:1")
    with held_stream(1) as held:
        late_copy(seen, tensor, held, delay=0)
        protect(tensor, held)
        del tensor
        successors = [other.to("npu:1") for _ in range(8)]
    del successors
    return not torch.equal(seen, values)


def test_a_free_waits_for_the_work_on_its_own_stream():
    values, other, seen = fresh_values(), fresh_values(), torch.zeros(1024).pin_memory()
    with held_stream(1) as held, torch.npu.stream(held):
        seen.copy_(values.to("npu:1", non_blocking=True), non_blocking=True)
        successors = [other.to("npu:1", non_blocking=True) for _ in range(8)]
    assert torch.equal(seen, values)
    assert torch.equal(successors[0].cpu(), other)


def test_a_free_waits_for_work_that_has_not_reached_its_stream():
    values = fresh_values()
    seen = [torch.zeros(1024).pin_memory() for _ in range(200)]
    for host in seen:
        host.copy_(values.to("npu:1", non_blocking=True), non_blocking=True)
    torch.npu.synchronize(1)
    assert all(torch.equal(host, values) for host in seen)


def test_record_stream_protects_a_block():
    assert not overwritten_while_queued(memory.record_stream)


@pytest.mark.skipif(KIND in ("direct", "plugin"), reason="the use after free would stop the device")
def test_without_record_stream_the_block_is_overwritten():
    assert overwritten_while_queued(lambda tensor, stream: None)


@pytest.mark.parametrize("erased", [False, True])
def test_erase_stream_lets_a_block_go_early(erased):
    before, tensor = current("active"), block(100)
    with held_stream(1) as held:
        generic = torch.Stream(held.stream_id, held.device_index, held.device_type)
        memory.record_stream(tensor, generic)
        if erased:
            memory.erase_stream(tensor, generic)
        del tensor
        assert current("active") == before + (not erased)


def test_a_foreign_pointer_is_refused():
    address = torch.npu.caching_allocator_alloc(4096, 1)
    for foreign in (address + 512, 0x1000):
        with pytest.raises(RuntimeError, match=r"not that of a live block|invalid device pointer"):
            torch.npu.caching_allocator_delete(foreign)
    before = current("allocation")
    torch.npu.caching_allocator_delete(address)
    assert current("allocation") == before - 1


def test_a_snapshot_accounts_for_every_byte():
    tensors = [block(size) for size in (100, 5000, 2 * MIB, 7)]
    del tensors[1]
    torch.npu.synchronize(1)
    segments = [segment for segment in memory.snapshot()["segments"] if segment["device"] == 1]
    assert sum(segment["total_size"] for segment in segments) == current("reserved_bytes")
    assert sum(segment["allocated_size"] for segment in segments) == current("allocated_bytes")
    found = {}
    for segment in segments:
        address = segment["address"]
        for entry in segment["blocks"]:
            found[address] = entry["state"], entry["requested_size"]
            address += entry["size"]
        assert address == segment["address"] + segment["total_size"]
    for tensor in tensors:
        assert found[tensor.data_ptr()] == ("active_allocated", tensor.nbytes)


def test_a_trace_is_saved_for_pytorchs_viewer_even_after_an_error(tmp_path):
    def the_allocating_function():
        address = block(12345).data_ptr()
        settle()
        return address

    with pytest.raises(torch.OutOfMemoryError), memory.trace(tmp_path / "trace.pickle"):  # noqa: PT012
        address = the_allocating_function()
        block(64 << 30)
    saved = pickle.loads((tmp_path / "trace.pickle").read_bytes())
    entries = saved["device_traces"][1]
    ours = [e for e in entries if e.get("addr") == address and "segment" not in e["action"]]
    assert [entry["action"] for entry in ours] == ["alloc", "free_requested", "free_completed"]
    assert "the_allocating_function" in [frame["name"] for frame in ours[0]["frames"]]
    assert "oom" in [entry["action"] for entry in entries]
    assert "12.1KiB" in _memory_viz.trace(saved)

    with memory.trace(tmp_path / "trace.html", max_entries=5):
        for _ in range(10):
            block(1)
        assert len(memory.snapshot()["device_traces"][1]) == 5
    assert "Active Memory Timeline" in (tmp_path / "trace.html").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["trace.html", "trace.pickle"]


def inside(pool, tensor):
    return any(0 <= tensor.data_ptr() - s["address"] < s["total_size"] for s in pool.segments())


@needs_owned_pools
def test_a_pool_serves_one_block_of_code_and_keeps_its_memory():
    before, pool = current("reserved_bytes"), memory.Pool(1)
    with memory.use_pool(pool), ThreadPoolExecutor(1) as other_thread:
        first, elsewhere = block(1000), block(1000, device=2)
        assert not inside(pool, other_thread.submit(block, 1000).result())
    assert inside(pool, first)
    assert not inside(pool, elsewhere)
    address = first.data_ptr()
    del first
    memory.empty_cache()
    assert not inside(pool, block(1000))
    with memory.use_pool(pool):
        survivor = block(1000).fill_(7)
    assert survivor.data_ptr() == address

    del pool
    settle()
    assert survivor.cpu().eq(7).all()
    del survivor
    settle()
    assert current("reserved_bytes") == before


@needs_owned_pools
def test_a_pool_can_take_its_segments_from_a_plugin(plugin_library):
    live_bytes = ctypes.CDLL(str(plugin_library)).plugin_live_bytes
    before = live_bytes()
    pool = memory.Pool(1, library=plugin_library, alloc="plugin_alloc", free="plugin_free")
    with memory.use_pool(pool):
        tensor = block(1000)
    assert inside(pool, tensor)
    assert live_bytes() == before + 2 * MIB
    del tensor, pool
    settle()
    assert live_bytes() == before


def test_threads_allocate_copy_and_free_together():
    start = threading.Barrier(4)

    def work(index):
        values, stream = fresh_values(), torch.npu.Stream(index % 2)
        start.wait()
        with torch.npu.stream(stream):
            for _ in range(30):
                tensor = values.to(stream.device, non_blocking=True)
                torch.UntypedStorage(100, device=stream.device)  # allocates with the GIL held
                memory.stats(index % 2)
        return torch.equal(read_on(stream, tensor), values)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4)))


def test_training_and_collectives_work():
    torch.manual_seed(0)
    model, batch = torch.nn.Linear(8, 4), torch.randn(16, 8)
    model(batch).square().sum().backward()
    weights = comm.broadcast_coalesced([model.weight.detach(), model.bias.detach()], [0, 1])
    gradients = []
    for row, piece in zip(weights, comm.scatter(batch, [0, 1]), strict=True):
        leaves = [tensor.requires_grad_() for tensor in row]
        loss = torch.nn.functional.linear(piece, *leaves).square().sum()
        gradients.append(torch.autograd.grad(loss, leaves))
    total, _ = comm.reduce_add_coalesced(gradients, 0)
    assert total.device.type == "npu"
    torch.testing.assert_close(total.cpu(), model.weight.grad)


def test_a_late_change_of_allocator_is_refused(plugin_library):
    with pytest.raises(ConfigError, match="too late to change the allocator"):
        memory.use_allocator("direct")
    late = torch.npu.NPUPluggableAllocator(str(plugin_library), "plugin_alloc", "plugin_free")
    with pytest.raises(RuntimeError, match="already initialized"):
        torch.npu.change_current_allocator(late)


def test_a_block_of_a_side_stream_is_not_reused_early_by_another():
    stream, values = torch.npu.Stream(1), fresh_values()
    with torch.npu.stream(stream):
        late_copy(torch.empty(1024, device="npu:1"), values, stream)
    zeros = torch.zeros(1024, device="npu:1")
    _runtime.raw_stream(stream)
    stream.synchronize()
    assert not zeros.any()
