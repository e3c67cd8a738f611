"""Each setting takes the spellings that people use, and says what is wrong with the rest."""

from datetime import timedelta
from functools import reduce

import pytest
from pydantic import ValidationError

from npu_strategy._config import Config, load
from npu_strategy._config.allocator import Limit
from npu_strategy.errors import ConfigError
from tests.config.support import refusal

pytestmark = pytest.mark.no_device

GIB = 1 << 30


def file_with(key, written):
    *sections, last = key.split(".")
    nested = "".join(f"{section}:\n  " for section in sections)
    return f"runtime: sim\n{nested}{last}: {written}\n"


@pytest.mark.parametrize(
    ("key", "expected", "spellings"),
    [
        ("devices", (1, 3), ["[3, 1]", '"3,1"', "3, 1", "1 3", "[npu:1, NPU:3]", '"[1, 3]"']),
        ("devices", (1, 3), ["['1', '3']", "1\uff0c3", "1;3", "\n- 3\n- 1", "npu:3,npu:1"]),
        ("devices", (0, 1, 2, 3), ["0-3", "[0-3]", "0 - 3", "0\u20133", "0-1, 2,3", "npu:0-3"]),
        ("devices", (1,), ["[1]", "npu:1", "'1,'", "[01]"]),
        ("devices", 2, ["2", '"2"', "02"]),
        ("devices", "all", ["all", "ALL", "auto", "-1", "", "~", "null"]),
        ("sim.memory", 8 * GIB, ["8GiB", "8 GB", "8g", "8Gi", "8192 MiB", "8_589_934_592"]),
        ("sim.memory", GIB // 2, ["0.5GiB", ".5 gb", "\u201c512MB\u201d"]),
        ("allocator.limit", Limit(fraction=0.8), ["80%", "80 %", "0.8", "'.8'", "80\uff05"]),
        ("allocator.limit", Limit(fraction=1), ["1", "1.0", "100%"]),
        ("allocator.limit", Limit(size=6 * GIB), ["6GiB", "6442450944"]),
        ("allocator.max_split_size_mb", 512, ["512", "512MB", "0.5GiB"]),
        ("allocator.page_size", "1g", ["1g", "1GiB"]),
        (
            "allocator.roundup_power2_divisions",
            "[256:1,>:8]",
            ["'[256:1, >:8]'", "{256: 1, '>': 8}"],
        ),
        ("hccl.exec_timeout", 1800, ["30min", "30 Minutes", "1800", "1800s", "0.5h", "29m 60s"]),
        ("hccl.exec_timeout", 0, ["0", "never"]),
        ("hccl.deterministic", False, ["no", "No", "off", "FALSE", "'no'", "0"]),
        ("hccl.deterministic", "strict", ["Strict"]),
        ("hccl.host_ports", "60000,60050-60100", ["60050 - 60100, 60000", "[60000, 60050-60100]"]),
        ("hccl.host_ports", "auto", ["AUTO"]),
        ("hccl.interface", "=eth0,enp1", ["=eth0, enp1", "['=eth0', enp1]"]),
        ("sim.seed", 1000, ["1000", "+1_000", "01000", "1000.0", "1000.", "1e3", "\uff11000"]),
        ("sim.seed", 2**63 - 1, ["9223372036854775807"]),
        ("allocator.pinned_mem_register", True, ["On", "YES", "1", "' true '"]),
        ("sim.jitter", 0.0002, ["200us", "200 \u00b5s", "0.2ms", "2e-4"]),
        ("sim.chip", "Ascend910B4-1", ["ascend910b4-1", "910B4_1", "Ascend 910B4-1"]),
        ("sim.chip", "Ascend950DT_95A1", ["ASCEND950DT_95A1", "950dt_95a1"]),
        ("accelerate.mixed_precision", "no", ["no", "'no'", "NO", "false"]),
        ("accelerate.distributed_type", "MULTI_NPU", ["multi_npu", "Multi-NPU"]),
    ],
)
def test_spellings_mean_the_same(write, key, expected, spellings):
    for written in spellings:
        config = load(write(file_with(key, written)))
        assert reduce(getattr, key.split("."), config) == expected, written


@pytest.mark.parametrize(
    ("key", "written", "cause"),
    [
        ("devices", "[1, 0-2]", "device 1 is listed more than once"),
        ("devices", "0", "for device 0 write [0]"),
        ("devices", "[]", "names no device"),
        ("devices", "3-1", "write 1-3"),
        ("devices", "[0, -1]", "'-1' is not a device"),
        ("devices", "cuda:0", "'cuda:0' is not a device"),
        ("devices", "0.1", "'0.1' is not a device"),
        ("devices", "0-999999999", "ids end at 31"),
        ("devices", "33", "from 1 to 32"),
        ("sim.memory", "8192", "add a unit"),
        ("sim.memory", "8 GiBs", "unknown unit"),
        ("sim.memory", "1,5GB", "decimal point"),
        ("sim.memory", "-1GB", "expected a size"),
        ("sim.chip", "Ascend901B2", "did you mean 'Ascend910B2'?"),
        ("sim.devices", "33", "less than or equal to 32"),
        ("sim.devices", "1.5", "valid integer"),
        ("sim.devices", "many", "expected a whole number"),
        ("sim.seed", "1e999999999", "expected a whole number"),
        ("allocator.pinned_mem_register", "maybe", "valid boolean"),
        ("sim.jitter", "500", "not between 0 and 10 seconds"),
        ("allocator.limit", "80", "80GiB or 80%"),
        ("allocator.limit", "120%", "up to 1"),
        ("allocator.limit", "0", "above 0"),
        ("allocator.limit", "9GiB", "more than sim.memory, 8GiB"),
        ("allocator.kind", "cacheing", "did you mean 'caching'?"),
        ("allocator.kind", "arena", "an arena needs its size"),
        ("allocator.kind", "plugin", "also needs: library, alloc, free"),
        ("allocator.library", "a.so", "is for kind 'plugin'"),
        ("allocator.library", "${NOT_SET}/a.so", "$NOT_SET, which is not set"),
        ("allocator.alloc", "a; b", "name of a C function"),
        ("allocator.max_split_size_mb", "20", "from 21"),
        ("allocator.roundup_power2_divisions", "3", "power of two"),
        ("allocator.per_process_memory_fraction", "0.5", "use 'limit'"),
        ("hccl.connect_timeout", "30s", "not between 120 and 7200 seconds"),
        ("hccl.exec_timeout", "1:30", "expected a duration"),
        ("hccl.exec_timeout", "1500ms", "finer than 1s"),
        ("hccl.host_ports", "60000-60010,60005", "port 60005 is listed twice"),
        ("hccl.host_ports", "70000", "up to 65535"),
        ("hccl.address", "10.0.0", "IPv4 or IPv6"),
        ("accelerate.gpu_ids", "all", "top-level key 'devices'"),
        ("version", "2", "reads version 1"),
    ],
)
def test_bad_values_give_file_line_and_cause(write, key, written, cause):
    message = refusal(write(file_with(key, written)))
    assert message.startswith(f"job.yaml:{2 + key.count('.')}: {key}: ")
    assert cause in message


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("allocator: {expandable_segments: on, max_split_size_mb: 64}", "with expandable_segments"),
        ("allocator: {expandable_segments: on, garbage_collection_threshold: .5}", "combined"),
        ("allocator: {pinned_mem_register: on, pin_memory_expandable_segments: on}", "combined"),
        ("allocator: {max_split_size_mb: 32, large_segment_size_mb: 64}", "at least"),
        ("allocator: {kind: direct, expandable_segments: on}", "is for kind 'caching'"),
        ("hccl: {interface: eth0, address: 192.0.2.1}", "ignores it when address is set"),
        ("hccl: {base_port: 50000, host_ports: auto}", "ignores it when host_ports is set"),
        ("sim: {devices: 2}", "add 'runtime: sim'"),
        ("runtime: sim, sim: {faults: [{function: aclrtMalloc}]}", "give it a code or a delay"),
        ("runtime: sim, sim: {faults: [{function: aclrtMaloc, code: 1}]}", "check its spelling"),
        ("runtime: sim, sim: {faults: [{function: malloc, code: 1}]}", "no ACL or HCCL function"),
        ("runtime: sim, sim: {faults: [{code: 1}]}", "sim.faults.0.function: is required"),
        ("runtime: sim, sim: {chip: 910A}, accelerate: {mixed_precision: bf16}", "no bfloat16"),
    ],
)
def test_options_that_conflict(settings, cause):
    assert cause in refusal(f"{{{settings}}}")


def test_mappings_take_python_values():
    config = load({"devices": range(2), "hccl": {"exec_timeout": timedelta(minutes=5)}})
    assert (config.devices, config.hccl.exec_timeout) == ((0, 1), 300)
    assert load({"allocator": "direct", "comm": "copy"}).comm.transport == "copy"
    assert "'true' is not a device" in refusal({"devices": True})
    assert "given twice" in refusal({"devices": 1, "Devices": 2})


def test_accelerate_settings_keep_their_types(write):
    text = """
    accelerate:
      num_processes: 8
      dynamo_config: {dynamo_backend: NO, dynamo_use_dynamic: no}
      FSDP_Config: {fsdp_version: 2, fsdp_offload_params: False, name: '2', clip: 1e-2}
    """
    assert load(write(text)).accelerate.settings() == {
        "num_processes": 8,
        "dynamo_config": {"dynamo_backend": "NO", "dynamo_use_dynamic": False},
        "fsdp_config": {"fsdp_version": 2, "fsdp_offload_params": False, "name": "2", "clip": 0.01},
    }


def test_limit_in_bytes():
    assert Limit(fraction=0.29).bytes(100) == 29
    assert Limit(size=GIB).bytes(8 * GIB) == GIB
    with pytest.raises(ConfigError, match="is 48GiB, but the device has 32GiB"):
        Limit(size=48 * GIB).bytes(32 * GIB)


def test_defaults_are_real_npus_and_frozen():
    config = Config()
    assert (config.runtime, config.devices, config.allocator.kind) == ("ascend", "all", "caching")
    assert config.sim == load("sim").sim
    with pytest.raises(ValidationError, match="frozen"):
        config.runtime = "sim"
