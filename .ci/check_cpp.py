"""Runs clang-tidy on every C++ file, with the flags that it is built with.

Arguments, if any, keep only the files whose paths contain one of them.
"""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from npu_strategy._backend.parts import allocator_shim
from npu_strategy._build.compiler import compile_flags
from npu_strategy._build.part import SOURCE_ROOT
from npu_strategy._sim import libraries
from npu_strategy._sim.preflight import dry_run, native
from npu_strategy.fusion import vm

DATABASE = Path(__file__).parents[1] / "build/native/compile_commands.json"
STRESS = Path(__file__).parents[1] / "tests/stress.cpp"


def translation_units() -> dict[Path, list[str]]:
    units = {}
    simulated = (libraries.builtin_device(), libraries.process_group(), libraries.vendor_kernels())
    checks = (
        native.part(),
        native.vendor_part(),
        *dry_run.parts(vendor=True),
        *dry_run.parts(vendor=False),
        libraries.shapes_only(vendor=True),
        libraries.shapes_only(vendor=False),
    )
    for part in (*simulated, *checks, libraries.recorder(), allocator_shim(), vm.part()):
        units |= {SOURCE_ROOT / source: compile_flags(part) for source in part.sources}
    for entry in json.loads(DATABASE.read_text()):
        words = shlex.split(entry["command"])
        first = next(index for index, word in enumerate(words) if word.startswith(("-D", "-I")))
        units[Path(entry["file"])] = words[first : words.index("-o")]
    units.setdefault(STRESS, ["-std=c++20", "-Wall", "-Wextra", f"-I{SOURCE_ROOT}"])
    return units


def passes(source: Path, flags: list[str]) -> bool:
    command = ["clang-tidy", "--quiet", source, "--", *flags, "-Wno-unknown-warning-option"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def paths_in(unit: Path) -> str:
    """Return a unit's path. A unity file, which only includes others, also gives theirs."""
    return f"{unit} {unit.read_text()}" if unit.parent.name == "Unity" else str(unit)


def main() -> int:
    units = {
        source: flags
        for source, flags in translation_units().items()
        if any(word in paths_in(source) for word in sys.argv[1:] or [""])
    }
    if not units:
        sys.exit(f"No C++ file has any of {sys.argv[1:]} in its path.")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(passes, units, units.values())).count(False)
    print(f"clang-tidy: {failures} of {len(units)} files have findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
