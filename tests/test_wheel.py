import os
import sys
import sysconfig
import venv

import pytest

from tests.support.process import ROOT, run

pytestmark = [pytest.mark.full, pytest.mark.no_device, pytest.mark.timeout(1800)]


def test_a_wheel_made_from_the_sdist_runs_the_demo_outside_the_checkout(tmp_path):
    make_sdist = "import sys, setuptools.build_meta as meta; meta.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", make_sdist, tmp_path, cwd=ROOT, config=None)
    (sdist,) = tmp_path.glob("*.tar.gz")
    pip = (sys.executable, "-m", "pip")
    offline = ("--no-deps", "--no-build-isolation", "--no-index")
    run(*pip, "wheel", *offline, sdist, cwd=tmp_path, config=None, timeout=1200)
    (wheel,) = tmp_path.glob("*.whl")

    venv.create(home := tmp_path / "environment")
    python = home / "bin/python"
    run(*pip, "--python", python, "install", *offline, wheel, config=None, PYTHONPATH=None)
    # The dependencies come from here. Python reads no .pth files in a directory added this way.
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    outside = {"cwd": tmp_path, "PYTHONPATH": None, "PATH": f"{home}/bin:{os.environ['PATH']}"}
    where = run(python, "-c", "import npu_strategy; print(npu_strategy.__file__)", **outside)
    assert where.stdout.startswith(str(packages))
    assert {"py.typed", "_C.pyi"} <= {file.name for file in (packages / "npu_strategy").iterdir()}
    demo = run("npu-strategy", "run", "-c", "sim", ROOT / "examples/digits.py", **outside)
    assert "simulated" in demo.stdout
