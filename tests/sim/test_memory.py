import ctypes
import os
import resource
import signal

import pytest

pytestmark = pytest.mark.no_device

OUT = ctypes.byref(ctypes.c_uint64())
TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3


def free_bytes(acl):
    return acl.get("aclrtGetMemInfo", 1, OUT, at=1)


def test_new_memory_is_garbage_and_only_64_byte_aligned(acl):
    address = acl.malloc(100)
    assert address % 128 == 64
    assert acl.read(address, 100) == b"\xff" * 100


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_host_faults_on_a_device_address(acl):
    address = acl.malloc(100)
    if (child := os.fork()) == 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        os._exit(ctypes.string_at(address, 1)[0])
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV


def test_each_device_has_a_capacity_and_padding_counts(acl):
    before = free_bytes(acl)
    address = acl.malloc(33)
    assert before - free_bytes(acl) == 96
    assert acl.aclrtMalloc(OUT, before, 0) == 207001
    assert acl.aclrtMalloc(OUT, 2**63 + 5, 0) == 207001
    assert (acl.aclrtSetDevice(1), free_bytes(acl)) == (0, before)
    assert (acl.aclrtFree(address), acl.aclrtSetDevice(0), free_bytes(acl)) == (0, 0, before)


def test_bad_allocations_and_frees_are_refused(acl):
    address, pinned = acl.malloc(64), acl.pinned(b"x")
    assert (acl.aclrtMalloc(OUT, 0, 0), acl.aclrtMallocHost(OUT, 0)) == (100000, 100000)
    assert acl.aclrtFree(None) == 100000
    assert 0 not in (acl.aclrtFree(address + 1), acl.aclrtFree(pinned), acl.aclrtFreeHost(address))
    assert acl.aclrtFree(address) == 0
    assert acl.aclrtFree(address) != 0


def test_copies_are_checked(acl):
    address, data, stream = acl.malloc(64), b"x" * 200, acl.stream()
    assert acl.aclrtMemcpy(None, 0, None, 0, 99) == 0
    assert acl.aclrtMemcpy(None, 8, data, 8, TO_DEVICE) == 100000
    assert acl.aclrtMemcpy(address, 8, data, 8, 6) == 100000
    assert acl.aclrtMemcpy(address, 4, data, 8, TO_DEVICE) == 107000
    assert acl.aclrtMemcpy(address, 200, data, 200, TO_DEVICE) == 107000
    assert "overrun" in acl.error()
    assert acl.aclrtMemcpyAsync(address, 8, data, 8, TO_HOST, stream) == 107000
    assert acl.aclrtMemcpyAsync(acl.pinned(data), 8, data, 8, 0, stream) == 207000
    acl.aclrtFree(address)
    assert acl.aclrtMemcpy(address, 8, data, 8, TO_DEVICE) == 107000
    assert "freed" in acl.error()


def test_a_synchronous_copy_overtakes_the_stream(acl):
    address, stream = acl.malloc(4), acl.stream()
    release = acl.hold(stream)
    assert acl.aclrtMemcpyAsync(address, 4, acl.pinned(b"late"), 4, TO_DEVICE, stream) == 0
    assert acl.read(address, 4) == b"\xff" * 4
    release()
    assert acl.aclrtSynchronizeStream(stream) == 0
    assert acl.read(address, 4) == b"late"


def test_a_pageable_copy_drains_the_stream_and_returns_complete(acl):
    address, stream = acl.malloc(4), acl.stream()
    acl.npusimSetFaults(b"aclrtMemsetAsync:1:1:0:50000")
    assert acl.aclrtMemsetAsync(address, 4, ord("a"), 4, stream) == 0
    assert acl.aclrtMemcpyAsync(address, 4, b"bb", 2, TO_DEVICE, stream) == 0
    assert acl.read(address, 4) == b"bbaa"


def test_a_free_does_not_wait_and_fails_the_queued_copy(acl):
    address, stream = acl.malloc(4), acl.stream()
    release = acl.hold(stream)
    acl.aclrtMemcpyAsync(address, 4, acl.pinned(b"late"), 4, TO_DEVICE, stream)
    assert acl.aclrtFree(address) == 0
    release()
    assert acl.aclrtSynchronizeStream(stream) != 0
    assert "freed before it ran" in acl.error()


def test_a_copy_between_devices_needs_access_both_ways(acl):
    first = acl.malloc(4)
    assert acl.aclrtDeviceEnablePeerAccess(0, 0) == 100000
    assert acl.aclrtDeviceEnablePeerAccess(1, 1) == 200006
    assert acl.aclrtDeviceEnablePeerAccess(1, 0) == 0
    acl.aclrtSetDevice(1)
    second = acl.malloc(4)
    assert acl.aclrtMemcpy(second, 4, first, 4, ON_DEVICE) != 0
    assert acl.aclrtDeviceEnablePeerAccess(0, 0) == 0
    assert acl.aclrtMemcpy(second, 4, first, 4, ON_DEVICE) == 0
