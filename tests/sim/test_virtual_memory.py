import ctypes

import pytest

pytestmark = pytest.mark.no_device

BLOCK = 2 << 20
ON_DEVICE_0 = (ctypes.c_int32 * 8)(0, 0, 4, 0, 1)
INVALID, OUT_OF_MEMORY = 107000, 207001


def free_bytes(acl):
    return acl.get("aclrtGetMemInfo", 1, ctypes.byref(ctypes.c_uint64()), at=1)


def reserve(acl, blocks):
    return acl.get("aclrtReserveMemAddress", blocks * BLOCK, 0, None, 1)


def map_block(acl, address):
    handle = acl.get("aclrtMallocPhysical", BLOCK, ON_DEVICE_0, 0)
    assert acl.aclrtMapMem(address, BLOCK, 0, handle, 0) == 0, acl.error()
    return handle


def write(acl, address, content):
    return acl.aclrtMemcpy(address, len(content), content, len(content), 1)


def test_only_physical_memory_counts_against_the_device(acl):
    before = free_bytes(acl)
    address = reserve(acl, 1000)
    assert free_bytes(acl) == before
    handle = map_block(acl, address)
    assert free_bytes(acl) == before - BLOCK
    too_much = (ctypes.byref(ctypes.c_uint64()), before, ON_DEVICE_0, 0)
    assert acl.aclrtMallocPhysical(*too_much) == OUT_OF_MEMORY
    assert (acl.aclrtUnmapMem(address), acl.aclrtFreePhysical(handle)) == (0, 0)
    assert (acl.aclrtReleaseMemAddress(address), free_bytes(acl)) == (0, before)


def test_a_copy_spans_mapped_blocks_and_no_others(acl):
    first = reserve(acl, 3)
    second = first + BLOCK
    map_block(acl, first)
    assert write(acl, second - 2, b"abcd") == INVALID
    assert "no physical memory is mapped" in acl.error()
    map_block(acl, second)
    assert acl.read(second - 2, 4) == b"\xff" * 4
    assert (write(acl, second - 2, b"abcd"), acl.read(second - 2, 4)) == (0, b"abcd")
    assert acl.aclrtUnmapMem(first) == 0
    assert (write(acl, second - 2, b"ab"), acl.read(second, 2)) == (INVALID, b"cd")


def test_mapped_memory_is_neither_mapped_over_nor_freed(acl):
    address = reserve(acl, 1)
    handle = map_block(acl, address)
    other = acl.get("aclrtMallocPhysical", BLOCK, ON_DEVICE_0, 0)
    assert acl.aclrtMapMem(address, BLOCK, 0, other, 0) == INVALID
    assert acl.aclrtMapMem(address + BLOCK, BLOCK, 0, other, 0) == INVALID
    assert acl.aclrtFreePhysical(handle) == INVALID
    assert acl.aclrtReleaseMemAddress(address) == INVALID
    assert acl.aclrtFree(address) == INVALID
    assert write(acl, address, b"kept") == 0
