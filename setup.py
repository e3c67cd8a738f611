"""Builds the parts that need no torch with CMake, and packs the others and the benchmarks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Distribution, Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    def run(self):
        if self.inplace:
            package, build = ROOT / "npu_strategy", ROOT / "build" / "native"
        else:
            package, build = Path(self.build_lib, "npu_strategy").resolve(), Path(self.build_temp)
            shutil.copytree(ROOT / "csrc", package / "_csrc", dirs_exist_ok=True)
            shutil.copytree(
                ROOT / "benchmarks",
                package / "cli" / "bench" / "benchmarks",
                ignore=shutil.ignore_patterns("__pycache__"),
                dirs_exist_ok=True,
            )
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "NPU_PACKAGE_DIR": package,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        defines = [f"-D{name}={value}" for name, value in options.items()]
        subprocess.run(["cmake", "-GNinja", "-S", ROOT / "csrc", "-B", build, *defines], check=True)
        jobs = len(os.sched_getaffinity(0))
        subprocess.run(["cmake", "--build", build, "--parallel", str(jobs)], check=True)


class DistributionWithData(Distribution):
    # An editable install asks under this name whether there are data files.
    has_data = Distribution.has_data_files


setup(
    distclass=DistributionWithData,
    ext_modules=[Extension("npu_strategy._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    # A wheel's "platlib" data lands in site-packages, for editable installs as well.
    data_files=[("../platlib", ["npu_strategy.pth"])],
)
