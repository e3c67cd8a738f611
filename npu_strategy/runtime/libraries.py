"""Where our own native libraries are, and loading the simulator's."""

import ctypes
from functools import cache
from pathlib import Path

_DIRECTORY = Path(__file__).parent.parent / "_lib"
CORE = _DIRECTORY / "libnpucore.so"
SIMULATOR_DIRECTORY = _DIRECTORY / "sim"
SIMULATOR = SIMULATOR_DIRECTORY / "libnpusim.so"


@cache
def load_simulator() -> ctypes.CDLL:
    """Load the simulator under each of CANN's file names, so that the loader looks no further."""
    simulator = ctypes.CDLL(str(SIMULATOR))
    for library in sorted(SIMULATOR_DIRECTORY.glob("*.so")):
        ctypes.CDLL(str(library))
    simulator.npusimSettingsRead.restype = ctypes.c_bool
    simulator.npusimLastError.restype = ctypes.c_char_p
    return simulator
