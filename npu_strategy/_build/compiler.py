"""Runs the C++ compiler, through ninja."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import ninja

from npu_strategy._build.part import COMMON_FLAGS, SOURCE_ROOT, Part
from npu_strategy.errors import BuildError

_OUTPUT = "part.so"
_PROGRESS = re.compile(r"\[\d+/\d+\] ")
_LOG_LINES_SHOWN = 40
_MISSING_HEADER = re.compile(r"fatal error: '?([\w/.+-]+\.h\w*)(?:: No such file|' file not found)")
_CAUSES = {
    r"-std=c\+\+20|fatal error: '?\w+[:']": (
        "The compiler is too old. It needs C++20: g++ 10 or newer, which CXX can name."
    ),
    "No space left|quota exceeded": (
        "The disk is full. Free some space, or point NPU_STRATEGY_CACHE and TMPDIR elsewhere."
    ),
    "Killed|out of memory|memory exhausted": (
        "The compiler ran out of memory. One runs on each core, so give it fewer with `taskset`."
    ),
}


def compile_part(part: Part, directory: Path) -> Path:
    """Compile and link in an empty directory, and return the library."""
    (directory / "build.ninja").write_text(_ninja_file(part, _find_compiler(part)))
    print(f"npu_strategy: building {part.title}. This happens once.", file=sys.stderr)
    log = _run_ninja(directory)
    if log is not None:
        raise BuildError(f"Could not build {part.title}. {_explain(part, log)}")
    return directory / _OUTPUT


def _explain(part: Part, log: list[str]) -> str:
    """Return the cause, if the compiler's output shows one, and the output from its first error."""
    # Each failure begins with its command, whose flags could pass for a message.
    said = [line for line in log if "-fvisibility=hidden" not in line]
    text = "".join(said)
    if missing := _MISSING_HEADER.search(text):
        places = ", ".join(map(str, part.include_dirs)) or "the compiler's own directories"
        cause = f"The header {missing[1]} is not in {places}. Reinstall the package that has it."
    else:
        causes = (cause for sign, cause in _CAUSES.items() if re.search(sign, text))
        cause = next(causes, "This may be a release of torch or torch-npu that we do not support.")
    first = next((at for at, line in enumerate(said) if "error" in line), 0)
    return f"{cause} The compiler said:\n{''.join(said[first:][:_LOG_LINES_SHOWN])}"


def compile_flags(part: Part) -> list[str]:
    system_dirs = [*part.include_dirs, _python_headers(part)]
    system_flags = [flag for path in system_dirs for flag in ("-isystem", str(path))]
    return [*COMMON_FLAGS, *part.flags, f"-I{SOURCE_ROOT}", *system_flags]


def _find_compiler(part: Part) -> list[str]:
    """Return the compiler's command: the words of `CXX`, or the first compiler on the path."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    raise BuildError(
        f"Cannot build {part.title}: found no C++ compiler "
        f"(looked for {', '.join(command[0] for command in candidates)}). "
        "Install one (`apt install g++` or `dnf install gcc-c++`), or point CXX at it."
    )


def _python_headers(part: Part) -> Path:
    directory = Path(sysconfig.get_path("include"))
    if not (directory / "Python.h").exists():
        raise BuildError(
            f"Cannot build {part.title}: there is no Python.h in {directory}. Install Python's "
            "headers (`apt install python3-dev` or `dnf install python3-devel`)."
        )
    return directory


def _ninja_file(part: Part, compiler: list[str]) -> str:
    """Return a ninja file that compiles each source of the part and links them."""

    def words(arguments: Iterable[object]) -> str:
        return shlex.join(map(str, arguments)).replace("$", "$$")

    objects = [f"{index}.o" for index in range(len(part.sources))]
    lines = [
        "rule run",
        "  command = $arguments",
        "  description = $step",
        f"build {_OUTPUT}: run {' '.join(objects)}",
        f"  arguments = {words([*compiler, '-shared', *objects, *part.libraries, '-o', _OUTPUT])}",
        "  step = linking",
    ]
    flags = compile_flags(part)
    for source, target in zip(part.sources, objects, strict=True):
        lines += [
            f"build {target}: run",
            f"  arguments = {words([*compiler, *flags, '-c', SOURCE_ROOT / source, '-o', target])}",
            f"  step = {words([source])}",
        ]
    return "\n".join(lines) + "\n"


def _run_ninja(directory: Path) -> list[str] | None:
    """Show progress as it comes. Return the compiler's output if the build failed."""
    bundled = Path(ninja.BIN_DIR, "ninja")
    program = bundled if ninja.BIN_DIR and bundled.exists() else "ninja"
    log = []
    with subprocess.Popen(
        [program, "-j", str(len(os.sched_getaffinity(0)))],
        cwd=directory,
        env={**os.environ, "NINJA_STATUS": "[%f/%t] "},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        try:
            for line in process.stdout or ():
                if _PROGRESS.match(line):
                    print(f"npu_strategy:   {line}", end="", file=sys.stderr, flush=True)
                else:
                    log.append(line)
        except BaseException:
            process.terminate()
            raise
    return log if process.returncode else None
