"""Runs the install commands that docs/ascend.md and `doctor` give."""

import re
import shlex
import sys
from importlib import metadata

import pytest

from npu_strategy._backend.installation import Package
from tests.support.process import ROOT, run

pytestmark = [pytest.mark.release, pytest.mark.no_device, pytest.mark.timeout(3600)]

SECTION = (ROOT / "docs/ascend.md").read_text().partition("## Install")[2].partition("\n## ")[0]
FRESH_HOST, THIS_PACKAGE = (
    [line for line in block.splitlines() if line.startswith("pip ")]
    for block in re.findall(r"```sh\n(.*?)```", SECTION, re.DOTALL)
)
(FROM_PYPI_ON_AARCH64,) = re.findall(r"`(pip install torch==[^`]+)`", SECTION)
AARCH64_PYTHON = ROOT / ".venv/aarch64/bin/python"


@pytest.fixture
def host(environment):
    environment.run("python", "-m", "ensurepip", "--default-pip")
    return environment


def enter(host, command, **options):
    """Run a command in a shell. Where pip has been given that build of torch, it is taken there."""
    offline = re.sub(r" --index-url \S+", "", command)
    if offline != command and host.run("bash", "-c", offline, check=False).returncode == 0:
        return None
    return host.run("bash", "-c", command, PIP_NO_COMPILE=0, **options)


def install_this_package(host, wheel, **options):
    """The wheel stands for the clone, whose build test_matrix.py covers."""
    commands = " && ".join(THIS_PACKAGE)
    assert commands.endswith(" .")
    return enter(host, commands.removesuffix(".") + shlex.quote(str(wheel)), **options)


def assert_is_a_cpu_build_with_its_torch_npu(directory):
    versions = {each.name: each.version for each in metadata.distributions(path=[str(directory)])}
    torch = Package(versions["torch"], directory / "torch")
    assert torch.toolkit() is None
    assert not [name for name in versions if name.startswith(("nvidia", "cuda", "triton"))]
    (torch_npu,) = metadata.distributions(name="torch_npu", path=[str(directory)])
    assert Package(torch_npu.version, directory / "torch_npu").series == torch.series


def test_a_fresh_host_and_then_beside_its_torch_npu(host, wheel):
    for command in FRESH_HOST:
        enter(host, command)
    assert_is_a_cpu_build_with_its_torch_npu(host.packages)
    before = host.versions()
    install_this_package(host, wheel)
    complete = host.versions()
    assert complete.items() > before.items(), "installing us has changed a version"
    host.run("npu-strategy", "doctor", "--config", "sim")

    failed = host.run("python", "-c", "import torch", check=False)
    assert "NPU_STRATEGY_CONFIG=sim" in failed.stderr

    host.run("pip", "uninstall", "--yes", "torch-npu")
    report = host.run("npu-strategy", "doctor", "--json", check=False).stdout
    (remedy,) = re.findall(r"`(pip [^`]+)`", report)
    assert remedy == FRESH_HOST[-1]
    enter(host, remedy)
    assert host.versions() == complete


def test_a_torch_that_is_too_old_is_left_alone(host, wheel):
    # pip reads only the metadata, and PyPI has no CPU build of this torch for x86-64.
    for name, version in (("torch", "2.6.0+cpu"), ("torch_npu", "2.6.0")):
        (directory := host.packages / f"{name}-{version}.dist-info").mkdir()
        fields = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        (directory / "METADATA").write_text(fields)
    before = host.versions()
    refused = install_this_package(host, wheel, check=False)
    assert refused.returncode != 0
    assert "torch>=2.7.1" in refused.stdout + refused.stderr
    assert host.versions() == before


@pytest.mark.skipif(not AARCH64_PYTHON.exists(), reason="`make test-aarch64` has not made a Python")
def test_pypi_alone_serves_an_aarch64_host(tmp_path):
    """pip runs under qemu-user, since its `--platform` would judge requirements by this machine."""
    pip = (sys.executable, "-m", "pip", "--python", AARCH64_PYTHON)
    arguments = (*shlex.split(FROM_PYPI_ON_AARCH64)[1:], "--no-compile", "--target", tmp_path)
    run(*pip, *arguments, config=None, timeout=3000)
    assert list(tmp_path.glob("torch_npu/_C.*aarch64*.so"))
    assert_is_a_cpu_build_with_its_torch_npu(tmp_path)
