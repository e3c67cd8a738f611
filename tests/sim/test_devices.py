import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.no_device

OUT = ctypes.byref(ctypes.c_uint64())


def test_init_comes_first_and_once(cold):
    assert cold.aclrtGetDevice(OUT) == 107002
    assert cold.aclrtSetDevice(0) == 100001
    assert (cold.aclInit(None), cold.aclInit(None)) == (0, 100002)
    assert (cold.aclFinalize(), cold.aclFinalize()) == (0, 100037)
    assert cold.aclrtMalloc(OUT, 64, 0) == 100001


def test_the_device_belongs_to_the_thread(acl):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(acl.aclrtMalloc, OUT, 64, 0).result() == 107002
        assert thread.submit(acl.aclrtSetDevice, 2).result() == 0
        assert thread.submit(acl.get, "aclrtGetDevice").result() == 2
    assert acl.get("aclrtGetDevice") == 0
    assert (acl.aclrtSetDevice(4), acl.aclrtSetDevice(-1)) == (107001, 107001)


def test_asking_does_not_give_a_thread_the_default_device(cold, tmp_path):
    (config := tmp_path / "acl.json").write_text('{"defaultDevice": {"default_device": "1"}}')
    assert cold.aclInit(bytes(config)) == 0
    assert (cold.get("aclrtGetDevice"), cold.aclrtGetCurrentContext(OUT)) == (1, 107002)
    assert (cold.aclrtMalloc(OUT, 64, 0), cold.aclrtGetCurrentContext(OUT)) == (0, 0)


def test_the_last_reset_destroys_the_streams(acl):
    stream = acl.stream()
    assert (acl.aclrtSetDevice(0), acl.aclrtResetDevice(0)) == (0, 0)
    assert acl.aclrtSynchronizeStream(stream) == 0
    assert acl.aclrtResetDevice(0) == 0
    assert acl.aclrtSynchronizeStream(stream) == 107017
    assert acl.aclrtResetDevice(0) != 0


@pytest.mark.parametrize(
    ("mask", "visible"),
    [
        ("1,2,3", [1, 2, 3]),
        ("0,1,", [0, 1]),
        ("1, 2,3", [1]),
        ("0,,1", [0]),
        ("0-3", [0]),
        ("1,3,8", [1, 3]),
        *((mask, None) for mask in ("1,0", "0,0", "", "-1", " 1", "8", "9" * 30)),
    ],
)
def test_the_mask_is_read_as_cann_reads_it(cold, monkeypatch, mask, visible):
    monkeypatch.setenv("NPU_SIM_DEVICES", "8")
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", mask)
    if visible is None:
        assert cold.aclrtGetDeviceCount(OUT) == 207004
        return
    indices = range(cold.get("aclrtGetDeviceCount"))
    assert [cold.get("aclrtGetLogicDevIdByUserDevId", i, at=1) for i in indices] == visible


def test_a_uuid_follows_the_device_and_not_its_index(cold, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1,3")
    uuid = (ctypes.c_uint8 * 16)()
    assert (cold.aclInit(None), cold.aclrtDeviceGetUuid(1, uuid), uuid[15]) == (0, 0, 3)
    assert cold.aclrtDeviceGetUuid(2, uuid) == 107001


def test_the_driver_counts_without_fixing_the_mask(cold, monkeypatch):
    assert cold.get("drvGetDevNum") == 4
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1,2")
    assert cold.get("aclrtGetDeviceCount") == 2
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1")
    assert cold.get("aclrtGetDeviceCount") == 2


@pytest.mark.parametrize(
    ("variable", "value", "said"),
    [
        ("NPU_SIM_DEVICES", "33", "from 1 to 32"),
        ("NPU_SIM_MEMORY", "8GiB", "whole number"),
        ("NPU_SIM_CHIP", "H100", "Ascend910B2"),
        ("NPU_SIM_FAULTS", "aclrtMaloc:1:1:1:0", "no such ACL or HCCL function"),
        ("NPU_SIM_FAULTS", "aclrtMalloc:1", "FUNCTION:NTH"),
    ],
)
def test_bad_settings_are_named(cold, monkeypatch, variable, value, said):
    monkeypatch.setenv(variable, value)
    assert cold.aclInit(None) == 100000
    assert said in cold.error()


def test_a_fault_hits_exactly_the_calls_asked_for(cold, monkeypatch):
    monkeypatch.setenv("NPU_SIM_FAULTS", "aclrtGetDeviceCount:2:2:507899:0")
    assert [cold.aclrtGetDeviceCount(OUT) for _ in range(4)] == [0, 507899, 507899, 0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_every_call_fails_in_a_forked_child(acl):
    if (child := os.fork()) == 0:
        os._exit(int(acl.aclrtGetDevice(OUT) != 0 and "spawn" in acl.error()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_an_unimplemented_function_fails_by_name(acl):
    assert acl.aclmdlInitDump() == 207000
    assert "aclmdlInitDump" in acl.error()


def test_a_device_has_a_primary_context_once_it_is_set(acl):
    def is_active(device):
        return acl.get("aclrtGetPrimaryCtxState", device, None, kind=ctypes.c_int32, at=2)

    assert (is_active(0), is_active(1)) == (1, 0)
