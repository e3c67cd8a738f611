"""Each way in which a machine is not ready gets its own message. No torch is imported here."""

import os
import sys

import pytest

from npu_strategy._backend.installation import Installation, Package
from tests.support.process import ROOT, last_json, run, run_python

pytestmark = pytest.mark.no_device

REQUIRE = """
import json, sys
from npu_strategy import NPUUnavailableError, _runtime
try:
    _runtime.require()
except NPUUnavailableError as error:
    assert "torch" not in sys.modules
    print(json.dumps(str(error)))
"""
FIND = """
import json
from npu_strategy import _runtime
cann = _runtime.find_cann()
print(json.dumps([str(cann.acl), cann.version, cann.on_library_path]))
"""
LOADS_ITS_PLUG_IN = """
try:
    import torch_npu
except ImportError as error:
    raise RuntimeError("Failed to load the backend extension") from error
"""


@pytest.fixture
def machine(tmp_path):
    """Variables for a process that sees these versions of torch and torch_npu."""

    def describe(torch="2.13.0+cpu", torch_npu="2.13.0", cuda=None):
        packages = tmp_path / "packages"
        for name, version in (("torch", torch), ("torch_npu", torch_npu)):
            if version:
                (packages / name).mkdir(parents=True)
                (packages / name / "__init__.py").write_text("raise SystemExit('imported')")
                (metadata := packages / f"{name}-{version}.dist-info").mkdir()
                (metadata / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (packages / "torch/version.py").write_text(f"cuda: Optional[str] = {cuda!r}\n")
        path = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
        return {"PYTHONPATH": path, "HOME": tmp_path, "LD_LIBRARY_PATH": None}

    return describe


def problems(config=None, **variables):
    message = last_json(run_python(REQUIRE, config=config, **variables))
    return [line for line in message.splitlines() if line.startswith("- ")], message


def test_no_cann_says_where_it_looked_and_offers_the_simulator(machine):
    (problem,), message = problems(**machine())
    assert all(place in problem for place in ("libacl_rt.so", "ASCEND_HOME_PATH", "/usr/local"))
    assert "NPU_STRATEGY_CONFIG=sim" in message


def test_cann_too_old(machine, install_cann):
    (problem,), _ = problems(ASCEND_HOME_PATH=install_cann("8.0.RC3"), **machine())
    assert "CANN 8.0.RC3" in problem
    assert "8.2 or newer" in problem


def test_no_torch_npu(machine, install_cann):
    (problem,), _ = problems(ASCEND_HOME_PATH=install_cann(), **machine(torch_npu=None))
    assert "pip install 'torch-npu==2.13.*'" in problem


@pytest.mark.parametrize("config", [None, "sim"])
@pytest.mark.parametrize(
    ("versions", "said"),
    [
        ({"torch_npu": "2.7.1.post3"}, "torch-npu 2.7.1.post3 does not match torch 2.13.0+cpu"),
        ({"torch": "2.13.0", "cuda": "13.0"}, "CUDA build"),
    ],
)
def test_torch_and_torch_npu_must_fit(machine, install_cann, config, versions, said):
    (problem,), _ = problems(config, ASCEND_HOME_PATH=install_cann(), **machine(**versions))
    assert said in problem


def test_a_named_config_stops_the_import_of_torch_before_it_can_abort(machine):
    result = run_python("import torch", check=False, **machine(torch="2.13.0", cuda="13.0"))
    assert "NPUUnavailableError" in result.stderr
    assert "CUDA build" in result.stderr


def test_the_built_in_device_says_which_torch_it_needs(machine):
    (problem,), _ = problems("sim", **machine(torch="2.7.1", torch_npu=None))
    assert "needs torch 2.13 or newer" in problem


def test_cann_is_found_however_it_was_installed(machine, install_cann):
    variables = machine()
    default = install_cann("8.2.RC1", home="Ascend/ascend-toolkit/latest")
    named, sourced = install_cann("8.3.RC1", home="named"), install_cann("9.0.0", home="sourced")
    (sourced / "lib64/libascendcl.so").unlink()

    def found(**more):
        return last_json(run_python(FIND, config=None, **(variables | more)))

    assert found() == [f"{default}/lib64/libascendcl.so", "8.2.RC1", False]
    assert found(ASCEND_HOME_PATH=named) == [f"{named}/lib64/libascendcl.so", "8.3.RC1", False]
    both = found(ASCEND_HOME_PATH=named, LD_LIBRARY_PATH=f":/nowhere:{sourced}/lib64")
    assert both == [f"{sourced}/lib64/libacl_rt.so", "9.0.0", True]


def test_a_cann_that_does_not_load_names_its_set_up_script(machine, install_cann):
    home = install_cann()
    (home / "lib64/libnpusim.so").unlink()
    _, message = problems(ASCEND_HOME_PATH=home, **machine())
    assert f"source {home}/set_env.sh" in message


def test_a_tuning_key_that_torch_npu_lacks_is_refused_before_it_is_loaded(machine, tmp_path):
    variables = machine(torch="2.10.0", torch_npu="2.10.0.post4")
    (library := tmp_path / "packages/torch_npu/lib/libtorch_npu.so").parent.mkdir()
    library.write_bytes(b"\0max_split_size_mb\0segment_size_mb\0")
    settings = "runtime: sim\nallocator: {max_split_size_mb: 64, large_segment_size_mb: 32}"
    (config := tmp_path / "job.yaml").write_text(settings)
    for arguments, named in (
        (("-c", "import torch"), config),
        (("-c", "import npu_strategy, sys; npu_strategy.configure(sys.argv[1])", config), None),
        (("-m", "npu_strategy", "check", config), None),
    ):
        result = run(sys.executable, *arguments, config=named, check=False, **variables)
        assert "torch-npu 2.10.0.post4 does not know large_segment_size_mb." in result.stderr


CPU_TORCH = "pip install 'torch=={}+cpu' --index-url https://download.pytorch.org/whl/cpu"
FRESH = [CPU_TORCH.format("2.13.0"), "pip install 'torch-npu==2.13.*' 'torch==2.13.0+cpu'"]


@pytest.mark.parametrize(
    ("torch", "cuda", "torch_npu", "commands"),
    [
        (None, None, None, FRESH),
        ("2.13.0", "13.0", None, FRESH),
        ("2.16.0+cpu", None, None, FRESH),
        ("2.16.0", "13.0", "2.6.0", FRESH),
        ("2.10.0", None, None, ["pip install 'torch-npu==2.10.*' 'torch==2.10.0'"]),
        ("2.16.0", "13.0", "2.7.1.post3", [CPU_TORCH.format("2.7.1")]),
        (None, None, "2.9.0rc1", [CPU_TORCH.format("2.9.0")]),
    ],
)
def test_remedies_give_a_cpu_build_and_keep_what_works(tmp_path, torch, cuda, torch_npu, commands):
    (tmp_path / "version.py").write_text(f"cuda: Optional[str] = {cuda!r}\n")
    packages = (version and Package(version, tmp_path) for version in (torch, torch_npu))
    assert Installation(*packages).how_to_mend().split("`")[1::2] == commands


def test_the_manual_gives_the_same_commands():
    assert "\n".join(FRESH) in (ROOT / "docs/ascend.md").read_text()


def test_a_torch_npu_that_fails_without_cann_says_what_to_set(machine, install_cann, tmp_path):
    variables = machine()
    (tmp_path / "packages/torch_npu/__init__.py").write_text("raise ImportError('no libhccl.so')")

    def error(**more):
        return run_python("import torch_npu", config=None, check=False, **variables | more).stderr

    said = error()
    assert "ImportError: no libhccl.so\n" in said
    assert "NPU_STRATEGY_CONFIG=sim" in said
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD=0" in said
    (tmp_path / "packages/torch/__init__.py").write_text(LOADS_ITS_PLUG_IN)
    said = run_python("import torch", config=None, check=False, **variables).stderr
    assert said.partition("RuntimeError: Failed")[2].count("NPU_STRATEGY_CONFIG=sim") == 1
    home = install_cann()
    assert f"source {home}/set_env.sh" in error(ASCEND_HOME_PATH=home)
    assert error(LD_LIBRARY_PATH=home / "lib64").endswith("ImportError: no libhccl.so\n")
