"""Builds stress.cpp with the core and the simulator under each sanitizer, and runs it."""

import platform

import pytest

from tests.support.process import ROOT, run

pytestmark = [pytest.mark.full, pytest.mark.no_device]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_the_stress_run_is_clean(sanitizers):
    directory = ROOT / "build" / f"stress-{sanitizers.partition(',')[0]}"
    options = ["-GNinja", "-DNPU_PYTHON=OFF", "-DNPU_STRESS=ON", f"-DNPU_SANITIZE={sanitizers}"]
    run("cmake", "-S", ROOT / "csrc", "-B", directory, *options, config=None)
    run("cmake", "--build", directory, "--target", "npu_stress", config=None, timeout=1000)

    # Older sanitizer runtimes cannot cope with the address randomisation of newer kernels.
    fixed_layout = ["setarch", platform.machine(), "-R"]
    if run(*fixed_layout, "true", config=None, check=False).returncode != 0:
        fixed_layout = []
    for kind in ("caching", "direct", "arena", "plugin"):
        result = run(*fixed_layout, directory / "npu_stress", kind, 60, config=None)
        assert (result.stdout, result.stderr) == ("clean\n", "")
