"""Plug-ins and arenas in particular. Only test_kinds.py runs this file, under those kinds."""

import ctypes
import inspect
import sys

import pytest
import torch

from npu_strategy import _C, _runtime, memory
from tests.memory.support import ARENA_SIZE, KIND, MIB, block, current, settle
from tests.support import simulator
from tests.support.lanes import needs_torch_npu


def under(*kinds):
    return pytest.mark.skipif(KIND not in kinds, reason=f"the allocator is not {kinds}")


@pytest.fixture
def plugin(plugin_library):
    """Finds a variable of the plug-in's."""
    block(1)
    settle()
    library = ctypes.CDLL(str(plugin_library))
    return lambda name, kind=ctypes.c_int: kind.in_dll(library, name)


@under("plugin")
def test_it_gets_a_padded_size_and_the_streams_own_device(plugin):
    stream = torch.npu.Stream(2)
    with torch.npu.stream(stream):
        tensor = block(512, device=2)
    assert plugin("last_size", ctypes.c_size_t).value == 1024
    assert plugin("last_device").value == 2
    assert plugin("last_stream", ctypes.c_void_p).value == _runtime.raw_stream(stream)
    del tensor
    settle()
    assert plugin("mismatched_frees").value == 0


@under("plugin")
def test_its_hooks_are_called(plugin):
    assert plugin("device_count").value == 4
    resets, peak_resets = plugin("resets").value, plugin("peak_resets").value
    memory.empty_cache()
    memory.reset_peaks(1)
    memory.set_limit("50%", 1)
    assert plugin("resets").value > resets
    assert plugin("peak_resets").value == peak_resets + 1
    assert plugin("last_fraction", ctypes.c_double).value == 0.5
    memory.set_limit("100%", 1)
    tensor = block(1)
    assert _C.segment_of(1, tensor.data_ptr() + 1) == (tensor.data_ptr(), 512 + 1)


@under("plugin")
def test_a_null_result_is_retried_once_and_then_out_of_memory(plugin):
    resets, plugin("nulls_to_return").value = plugin("resets").value, 1
    assert block(100).data_ptr() != 0
    assert plugin("resets").value == resets + 1
    plugin("nulls_to_return").value = 2
    with pytest.raises(torch.OutOfMemoryError, match="plug-in returned a null pointer"):
        block(100)


@under("plugin")
def test_an_address_that_is_in_use_is_refused(plugin):
    tensor, forced = block(4096), plugin("forced_address", ctypes.c_void_p)
    for offset in (0, 1024):
        forced.value = tensor.data_ptr() + offset
        with pytest.raises(RuntimeError, match="overlaps a block that is still in use"):
            block(100)
    forced.value = None


@under("plugin")
def test_a_misaligned_address_is_refused_and_given_back(plugin):
    before, skew = simulator.census()["allocations"], plugin("skew", ctypes.c_size_t)
    skew.value = 8
    with pytest.raises(RuntimeError, match="not 64-byte aligned"):
        block(100)
    skew.value = 0
    assert simulator.census()["allocations"] == before


@under("arena")
def test_an_arena_is_one_reservation_and_all_of_it_can_be_used():
    block(1)
    settle()
    with simulator.fault("aclrtMallocAlign32", count=0) as reservations:
        pieces = [block(MIB - 512) for _ in range(ARENA_SIZE // MIB)]
        with pytest.raises(torch.OutOfMemoryError, match=r"128.00 MiB reserved"):
            block(1)
        del pieces[::2]
        del pieces
        whole = block(ARENA_SIZE - 512)
        assert reservations() == 0
    assert _C.segment_of(1, whole.data_ptr() + MIB) == (whole.data_ptr(), ARENA_SIZE)
    assert (current("reserved_bytes"), current("segment")) == (ARENA_SIZE, 1)


@under("direct", "arena", "plugin")
@needs_torch_npu
def test_what_only_torch_npus_allocator_can_do_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="tensor sharing needs allocator kind 'caching'"):
        block(100).untyped_storage()._share_npu_()
    if "use_on_oom" in inspect.signature(torch.npu.MemPool.__init__).parameters:
        with pytest.raises(NotImplementedError, match="use_on_oom"):
            torch.npu.MemPool(use_on_oom=True)
    with pytest.raises(NotImplementedError, match="pool checkpoint"):
        sys.modules["torch_npu"]._C._npu_getCheckpointState(1, (0, 1))


@under("direct")
def test_a_pools_plugin_is_refused_where_an_older_torch_npu_would_drop_it(
    monkeypatch, plugin_library
):
    monkeypatch.setattr(torch.npu.memory, "MemPoolContext", object, raising=False)
    with pytest.raises(NotImplementedError, match="only under allocator kind 'caching'"):
        memory.Pool(library=plugin_library, alloc="plugin_alloc", free="plugin_free")
