"""The race detector and the counters of csrc/sim/torch/checks."""

import ctypes
import os
import site
import sys
import sysconfig
from functools import cache
from typing import NamedTuple

from npu_strategy import _build
from npu_strategy._backend.parts import torch_part
from npu_strategy._sim.libraries import SIMULATOR

# Nobody would change a line of these to mend a finding.
_FRAMEWORKS = ("torch", "torch_npu", "npu_strategy")


class Place(NamedTuple):
    """The user's line, and the innermost line of a library that it called."""

    file: str | None
    line: int
    library_file: str | None
    library_line: int


class Row(NamedTuple):
    kind: str
    name: str
    place: int
    written: int
    is_index: int
    earlier_name: str
    earlier_place: int
    earlier_written: int
    earlier_is_index: int
    times: int
    size: int


def part() -> _build.Part:
    sources = ("sim/torch/checks/all.cpp",)
    return torch_part("checks", "the race detector", sources, links=(SIMULATOR,))


@cache
def _library() -> ctypes.PyDLL:
    library = ctypes.PyDLL(str(_build.build(part())))
    library.npu_checks_start.restype = ctypes.c_void_p
    library.npu_checks_report.restype = ctypes.py_object
    return library


def follow_operators() -> None:
    frameworks = [
        path for name in _FRAMEWORKS for path in getattr(sys.modules.get(name), "__path__", ())
    ]
    stdlib = sysconfig.get_path("stdlib")
    libraries = [stdlib, *site.getsitepackages(), site.getusersitepackages()]
    _library().npu_checks_follow(_directories(frameworks), _directories(libraries))


def start(kernels: ctypes.CDLL) -> None:
    kernels.npu_strategy_observe(ctypes.c_void_p(_library().npu_checks_start()))


def stop() -> None:
    """Keep other threads from asking for the GIL while Python shuts down."""
    _library().npu_checks_stop()


def set_step(step: int) -> None:
    _library().npu_checks_set_step(ctypes.c_uint64(step))


def place() -> int:
    """Where this thread is, as an index into the places of `report`."""
    return int(_library().npu_checks_place())


def report() -> tuple[list[Row], dict[int, int], list[Place]]:
    """The counts, the peak memory of each physical device, and the places."""
    rows, peaks, places = _library().npu_checks_report()
    return list(map(Row._make, rows)), dict(peaks), list(map(Place._make, places))


def _directories(paths: list[str]) -> "ctypes.Array[ctypes.c_char_p]":
    names = [os.fsencode(f"{path}/") for path in paths]
    return (ctypes.c_char_p * (len(names) + 1))(*names)
