"""Installs as users do, dependencies and build isolation included. It downloads several GB."""

import re
import shutil
from importlib import metadata

import pytest

from tests.install.support import Environment, make_sdist, make_wheel
from tests.support.process import ROOT

pytestmark = [pytest.mark.release, pytest.mark.no_device, pytest.mark.timeout(3600)]

BASE = ("torch==2.13.0", "scikit-learn")
FRAMEWORK_TESTS = (
    "config/test_files.py",
    "lightning/test_connector.py",
    "lightning/test_checkpoints.py",
    "accelerate/test_training.py",
    "distributed/test_fabric.py",
)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return make_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path / "environment")
    shutil.rmtree(tmp_path / "environment")


def test_from_the_sdist(environment, tmp_path):
    environment.install(*BASE, make_sdist(tmp_path))
    environment.check_the_demo()


def test_from_a_git_url(environment):
    environment.install(*BASE, f"git+{ROOT.as_uri()}")
    environment.check_the_demo()


def test_from_the_wheel_and_after_an_upgrade_to_a_cuda_build_of_torch(environment, wheel):
    environment.install(*BASE, wheel)
    assert not (environment.packages / "lightning").exists()
    environment.check_the_demo()
    environment.install("torch==2.14.1", "lightning")
    environment.run("python", "-c", "import torch; assert torch.version.cuda")
    environment.check_the_demo()
    environment.run("npu-strategy", "selftest", "-c", "sim")
    environment.run("npu-strategy", "build", "--fusion")


def test_with_the_oldest_declared_dependencies(environment, wheel):
    """All but torch, whose oldest release has no CPU build on PyPI."""
    (shipped,) = metadata.distributions(path=[str(wheel)])
    declared = [line for line in shipped.requires if "extra" not in line]
    floors = filter(None, (re.match(r"(?!torch>)([\w-]+).*>=([\d.]+)", line) for line in declared))
    oldest = {floor[1]: floor[2] for floor in floors}
    oldest["lightning"] = oldest["pytorch-lightning"]
    environment.install(*BASE, wheel, *(f"{name}=={floor}" for name, floor in oldest.items()))
    environment.check_the_demo()

    environment.install(
        "pytest", "pytest-timeout", "hypothesis", "jsonschema", "jsonargparse[signatures]"
    )
    for name in ("tests", "configs", "examples"):
        shutil.copytree(ROOT / name, environment.home / name)
    shutil.copy(ROOT / "pyproject.toml", environment.home)
    environment.run("pytest", *(f"tests/{name}" for name in FRAMEWORK_TESTS))
