"""Installs as users do, dependencies and build isolation included. It downloads several GB."""

import re
import sys
from importlib import metadata

import pytest

from tests.install.support import make_sdist
from tests.support.process import ROOT, last_json, run

pytestmark = [pytest.mark.release, pytest.mark.no_device, pytest.mark.timeout(3600)]

BASE = ("torch==2.13.0", "scikit-learn")
FRAMEWORK_TESTS = (
    *("accelerate", "config", "lightning", "patches", "released", "data/test_frameworks.py"),
    *(f"distributed/test_{name}.py" for name in ("fabric", "features", "trainer")),
)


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
    environment.install(*BASE, *(f"{name}=={floor}" for name, floor in oldest.items()))
    before = environment.versions()
    environment.install(wheel)
    assert environment.versions().items() >= before.items(), "installing us changed a version"
    environment.check_the_demo()

    pinned = (ROOT / "requirements-dev.txt").read_text().splitlines()
    tools = ("pytest", "hypothesis", "jsonschema", "jsonargparse", "torchdata", "transformers")
    environment.install(*(line for line in pinned if line.startswith(tools)))
    assert environment.versions()["accelerate"] == before["accelerate"]
    environment.copy_the_tests()
    environment.run("pytest", *(f"tests/{name}" for name in FRAMEWORK_TESTS))


@pytest.mark.parametrize("version", ["2.1.4", "2.2.5"])
def test_beside_a_lightning_that_is_too_old(version, tmp_path):
    packages = (f"{name}=={version}" for name in ("lightning", "pytorch-lightning"))
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, *packages)
    for job, library in (("lightning_job", "pytorch_lightning"), ("unified_job", "lightning")):
        command = (sys.executable, "-m", "tests.patches.damage", job, "[{}]")
        [outcome] = last_json(run(*command, config=None, cwd=ROOT, PYTHONPATH=tmp_path))
        assert outcome["cpu"] == ["ran on cpu"] * 3
        assert all(f"{library} {version}: it needs 2.4 or newer" in said for said in outcome["npu"])
