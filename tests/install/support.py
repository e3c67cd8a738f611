import os
import re
import shutil
import sys
import venv
from importlib import metadata

from tests.support.process import ROOT, run


def make_sdist(directory):
    build = "import sys, setuptools.build_meta as meta; meta.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", build, directory, cwd=ROOT, config=None)
    (sdist,) = directory.glob("*.tar.gz")
    return sdist


def make_wheel(directory, *options):
    command = (sys.executable, "-m", "pip", "wheel", "--no-deps", *options, make_sdist(directory))
    run(*command, cwd=directory, config=None, timeout=1800)
    (wheel,) = directory.glob("*.whl")
    return wheel


class Environment:
    """A virtual environment that knows nothing of the checkout."""

    def __init__(self, home):
        venv.create(home)
        self.home = home
        (self.packages,) = home.glob("lib/python*/site-packages")

    def install(self, *arguments):
        pip = (sys.executable, "-m", "pip", "--python", self.home / "bin/python")
        self.run(*pip, "install", "--no-compile", *arguments)

    def run(self, *command, **variables):
        outside = {"PYTHONPATH": None, "PATH": f"{self.home}/bin:{os.environ['PATH']}"}
        return run(
            *command, cwd=self.home, timeout=1800, **{"config": None, **outside, **variables}
        )

    def versions(self):
        return {
            each.name: each.version for each in metadata.distributions(path=[str(self.packages)])
        }

    def copy_the_tests(self):
        for name in ("tests", "configs", "examples"):
            shutil.copytree(ROOT / name, self.home / name)
        shutil.copy(ROOT / "pyproject.toml", self.home)

    def check_the_demo(self):
        where = self.run("python", "-c", "import npu_strategy; print(npu_strategy.__file__)")
        assert where.stdout.startswith(str(self.packages))
        said = self.run("python", ROOT / "examples/digits.py", config="sim").stdout
        assert "Ran on: simulated" in said
        assert "npu:3" in said
        assert float(re.search(r"Held-out accuracy: ([\d.]+)%", said)[1]) >= 95
