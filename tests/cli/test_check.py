import json
import os
import pty
import subprocess
from pathlib import Path

import pytest

from npu_strategy._backend import Installation
from npu_strategy._config import load
from npu_strategy._sim.libraries import SIMULATOR_DIRECTORY
from tests.cli.support import COMMAND, npu_strategy
from tests.config.support import CONFIGS, EXAMPLES

pytestmark = pytest.mark.no_device


def test_json_gives_settings_devices_and_environment(cli):
    os.environ.update(ASCEND_RT_VISIBLE_DEVICES="2,4,5,7", NPU_SIM_DEVICES="8")
    before = dict(os.environ)
    status, out, _ = cli("check", CONFIGS / "sim.yaml", "--json", "--set", "allocator.limit=50%")
    report = json.loads(out)
    assert status == 0
    assert report["settings"]["allocator"] == {"kind": "caching", "limit": 0.5}
    assert report["devices"] == {"npu:0": 4, "npu:1": 7}
    assert report["environment"]["ASCEND_RT_VISIBLE_DEVICES"] == "4,7"
    assert report["overridden_by"] == {
        "sim.devices": "NPU_SIM_DEVICES",
        "allocator.limit": "--set allocator.limit",
    }
    assert os.environ == before


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_every_example_checks_without_a_device(cli, example):
    assert cli("check", example)[::2] == (0, "")
    assert load(json.loads(cli("check", example, "--json")[1])["settings"]) == load(example)


def test_tables_in_a_pipe_are_plain_and_unwrapped(cli):
    library = "/[bold]" + "long/" * 40 + "a.so"
    _, out, _ = cli("check", CONFIGS / "plugin.yaml", "--set", f"allocator.library={library}")
    assert ["allocator.library", library] in [line.split()[:2] for line in out.splitlines()]
    assert "allocator.library does not exist here" in out
    _, out, _ = cli("check", CONFIGS / "sim.yaml")
    assert "  npu:1  simulated device 3\n" in out
    assert "  ASCEND_RT_VISIBLE_DEVICES  1,3\n" in out
    assert "\x1b" not in out
    _, out, _ = cli("check", CONFIGS / "direct.yaml")
    assert ["allocator.kind", "direct"] in [line.split() for line in out.splitlines()]


def test_tables_in_a_terminal_have_colour():
    reader, terminal = pty.openpty()
    environ = os.environ | {"TERM": "xterm"}
    subprocess.run([*COMMAND, "check", "sim"], stdout=terminal, env=environ, check=True, timeout=60)
    assert b"\x1b[" in os.read(reader, 4096)
    os.close(reader)
    os.close(terminal)


def test_the_environment_names_the_default(cli):
    os.environ["NPU_STRATEGY_CONFIG"] = "sim"
    assert json.loads(cli("check", "--json", "--devices", "2-3")[1])["devices"]["npu:0"] == 2
    assert json.loads(cli("check", "--json", "{}")[1])["devices"] is None


def test_the_driver_is_asked_how_many_devices_there_are():
    # The simulator's libascend_hal.so stands in for the driver's.
    driver = os.environ | {"LD_LIBRARY_PATH": str(SIMULATOR_DIRECTORY), "NPU_SIM_DEVICES": "3"}
    report = json.loads(npu_strategy("check", "--json", "{}", env=driver).stdout)
    assert report["devices"] == {"npu:0": 0, "npu:1": 1, "npu:2": 2}
    refused = npu_strategy("check", "{devices: [3]}", env=driver)
    assert "device 3 is absent: this machine has 3" in refused.stderr


def test_set_takes_lists_sections_and_nothing(cli):
    sets = ["devices=[0, 2]", "sim.faults={function: aclInit, code: 1}", "allocator.limit="]
    _, out, _ = cli("check", CONFIGS / "sim.yaml", "--json", *(f"--set={text}" for text in sets))
    report = json.loads(out)
    assert report["settings"]["allocator"] == {"kind": "caching"}
    assert report["environment"]["NPU_SIM_FAULTS"] == "aclInit:1:1:1:0"
    assert list(report["devices"].values()) == [0, 2]


def test_setting_the_allocators_kind_keeps_its_limit(cli):
    _, out, _ = cli("check", CONFIGS / "arena.yaml", "--json", "--set", "allocator=direct")
    assert json.loads(out)["settings"]["allocator"] == {"kind": "direct", "limit": 24 << 30}


def test_a_variable_that_an_argument_unsets_is_shown(cli):
    os.environ["HCCL_IF_IP"] = "192.0.2.1"
    words = ("check", "{}", "--set", "hccl.interface=eth0")
    environment = json.loads(cli(*words, "--json")[1])["environment"]
    assert environment == {"HCCL_SOCKET_IFNAME": "eth0", "HCCL_IF_IP": None}
    assert "(unset)" in cli(*words)[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["bad.yaml"], "bad.yaml:2: alocator: unknown key; did you mean 'allocator'?"),
        (["missing.yaml"], "missing.yaml: no such file or preset"),
        ([], "nothing to check"),
        ([""], "the name of the config is empty"),
        (["sim", "--devices", "2,4"], "--devices: devices: device 4 is absent"),
        (["sim", "--devices", ""], "--devices is empty"),
        (["sim", "--set", "sim.faults.0.nth=2"], "--set sim.faults.0.nth: give the faults whole"),
        (["sim", "--set", "limit"], "--set limit: expected KEY=VALUE"),
        (["sim", "--set", "sim.memroy=1G"], "--set sim.memroy: sim.memroy: unknown key; did you"),
    ],
)
def test_user_errors_are_one_line(cli, words, message):
    Path("bad.yaml").write_text("devices: 2\nalocator: arena\n")
    status, out, err = cli("check", *words)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith(f"npu-strategy: {message}")


@pytest.mark.parametrize(
    ("variables", "words", "noted"),
    [
        ({"CUDA_VISIBLE_DEVICES": "2,3"}, [], ["set ASCEND_RT_VISIBLE_DEVICES"]),
        ({"CUDA_VISIBLE_DEVICES": "2,3"}, ["--devices", "2,3"], []),
        ({"CUDA_VISIBLE_DEVICES": ""}, [], []),
        ({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"}, [], ["set PYTORCH_NPU_ALLOC_CONF"]),
        ({"HCCL_BUFFER_SIZE": "1"}, [], ["did you mean HCCL_BUFFSIZE?"]),
        ({"hccl_if_ip": "192.0.2.1"}, [], ["did you mean HCCL_IF_IP?"]),
        ({"HCCL_EXEC_TIMOUT": "1"}, [], ["did you mean HCCL_EXEC_TIMEOUT?"]),
        ({"HCCL_IFNAME": "eth0"}, [], ["did you mean HCCL_SOCKET_IFNAME?"]),
        ({"HCCL_TIMEOUT": "1800"}, [], ["HCCL_CONNECT_TIMEOUT or HCCL_EVENT_TIMEOUT or HCCL_EXEC"]),
        ({"HCCL_IB_DISABLE": "1", "HCCL_OP_COUNTER_ENABLE": "1", "HCCL_PATH": "/opt"}, [], []),
        ({"HCCL_RDMA_TC": "132", "HCCL_SOMETHING_NEW": "1"}, [], []),
    ],
)
def test_variables_that_nothing_reads_are_noted(cli, variables, words, noted):
    for name in [name for name in os.environ if name.startswith(("CUDA_", "NCCL_"))]:
        del os.environ[name]
    os.environ.update(variables)
    notes = json.loads(cli("check", "sim", "--json", *words)[1])["notes"]
    assert len(notes) == len(noted)
    for note, name, advice in zip(notes, variables, noted, strict=False):
        assert note.startswith(name)
        assert advice in note


def test_as_cuda_without_torch_npu_is_noted(cli):
    notes = json.loads(cli("check", "sim", "--json", "--set", "as_cuda=true")[1])["notes"]
    is_noted = any(note.startswith("as_cuda needs torch-npu") for note in notes)
    assert is_noted == (Installation.find().torch_npu is None)


def test_settings_print_only_what_was_set():
    assert repr(load({"hccl": {"buffer_size": 8}})) == "Config(hccl=Hccl(buffer_size=8))"
