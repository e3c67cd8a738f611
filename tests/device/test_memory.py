import gc

import pytest
import torch

NPU = torch.device("npu:3")
MIB = 1 << 20


@pytest.fixture(autouse=True)
def _empty():
    gc.collect()
    torch.npu.init()
    torch.npu.empty_cache()


def test_statistics_cover_operator_outputs():
    values = torch.ones(1000, device=NPU)
    torch.npu.reset_peak_memory_stats(NPU)
    before = torch.npu.memory_allocated(NPU)
    doubled = values * 2
    assert torch.npu.memory_allocated(NPU) - before == 4096
    del doubled
    assert torch.npu.memory_allocated(NPU) == before
    assert torch.npu.max_memory_allocated(NPU) == before + 4096


def test_freed_memory_is_cached_until_the_cache_is_emptied():
    reserved, (free, total) = torch.npu.memory_reserved(NPU), torch.npu.mem_get_info(NPU)
    address = torch.empty(30 * MIB, dtype=torch.uint8, device=NPU).data_ptr()
    assert torch.empty(30 * MIB, dtype=torch.uint8, device=NPU).data_ptr() == address
    assert torch.npu.memory_reserved(NPU) == reserved + 32 * MIB
    assert torch.npu.mem_get_info(NPU) == (free - 32 * MIB, total)
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved(NPU) == reserved
    assert total == torch.npu.get_device_properties(NPU).total_memory == 8 << 30


def test_running_out_is_torch_s_error_also_inside_an_operator():
    column = torch.ones(1 << 16, 1, device=NPU)
    for allocate in (lambda: torch.empty(1 << 32, device=NPU), lambda: column * column.t()):
        with pytest.raises(torch.OutOfMemoryError, match=r"NPU out of memory.*16\.00 GiB"):
            allocate()
    assert column.sum().item() == 1 << 16


def test_a_storage_can_be_emptied_and_regrown():
    with torch.npu.device(NPU):
        values = torch.arange(4.0, device=NPU)
        storage = values.untyped_storage().resize_(64)
        assert values.tolist() == [0, 1, 2, 3]
        storage.resize_(0).resize_(16)
        assert (values.fill_(2).tolist(), storage.device) == ([2] * 4, NPU)


def test_a_loader_pins_its_batches():
    loader = torch.utils.data.DataLoader(torch.arange(4.0), batch_size=2, pin_memory=True)
    assert [batch.is_pinned() for batch in loader] == [True, True]
    assert not torch.ones(2).is_pinned()
    if hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache()


@pytest.mark.skipif(
    not hasattr(torch.npu.memory, "_set_allocator_settings"), reason="this torch_npu cannot"
)
def test_allocator_settings_are_checked():
    torch.npu.memory._set_allocator_settings("expandable_segments:False")
    for refused in ("garbage_collection_threshold:0.5", "expandable_segments:maybe"):
        with pytest.raises((ValueError, RuntimeError)):
            torch.npu.memory._set_allocator_settings(refused)


def test_each_device_has_a_uuid_of_its_own():
    uuids = [torch.npu.get_device_properties(device).uuid for device in range(4)]
    assert str(uuids[1]) == "73696d75-6c61-7465-6420-4e5055000001"
    assert [uuid.bytes[-1] for uuid in uuids] == [0, 1, 2, 3]
