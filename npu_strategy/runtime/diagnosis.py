"""What this environment would run on, and what stands in the way. Imports no torch."""

import re
from dataclasses import dataclass
from enum import Enum

from npu_strategy.runtime import cann
from npu_strategy.runtime.installation import Installation, Package

# The oldest that torch-npu 2.7.1 is paired with, in its release candidate.
OLDEST_CANN = (8, 2)
# The built-in device compiles against torch's private C++ interfaces.
OLDEST_BUILT_IN_TORCH = (2, 13)

USE_THE_SIMULATOR = (
    "To run on simulated devices instead, set NPU_STRATEGY_CONFIG=sim or call "
    'npu_strategy.configure("sim") first. `npu-strategy doctor` shows the whole picture.'
)


class Lane(Enum):
    ASCEND = "torch_npu on CANN"
    VENDOR = "torch_npu on the simulator"
    BUILT_IN = "the built-in device on the simulator"


@dataclass(frozen=True)
class Problem:
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"


@dataclass(frozen=True)
class Findings:
    lane: Lane
    installation: Installation
    cann: cann.Cann | None
    problems: tuple[Problem, ...]

    def explain(self) -> str:
        lines = [f"No NPU can be used with {self.lane.value}:"]
        lines += [f"- {problem}" for problem in self.problems]
        return "\n".join([*lines, USE_THE_SIMULATOR] if self.lane is Lane.ASCEND else lines)


def diagnose(runtime: str) -> Findings:
    """Examine the installation for ``runtime``, which is ``ascend`` or ``sim``."""
    installed = Installation.find()
    problems = _package_problems(installed)
    if runtime == "sim":
        if installed.torch_npu:
            return Findings(Lane.VENDOR, installed, None, tuple(problems))
        problems += _built_in_problems(installed.torch)
        return Findings(Lane.BUILT_IN, installed, None, tuple(problems))
    toolkit = cann.find_cann()
    if installed.torch_npu is None:
        version = ".".join(map(str, installed.torch.series)) if installed.torch else "2.13"
        problems.append(
            Problem(
                "torch_npu, which has Ascend's kernels, is not installed.",
                f"Run `pip install 'torch-npu=={version}.*'`.",
            )
        )
    return Findings(Lane.ASCEND, installed, toolkit, (*_cann_problems(toolkit), *problems))


def _package_problems(installed: Installation) -> list[Problem]:
    torch, torch_npu = installed.torch, installed.torch_npu
    if torch is None:
        return [Problem("torch is not installed.", "Run `pip install torch`.")]
    problems = []
    if torch_npu and torch_npu.series != torch.series:
        problems.append(
            Problem(
                f"torch-npu {torch_npu.version} does not match torch {torch.version}.",
                "Install the same major and minor version of both.",
            )
        )
    if torch_npu and (toolkit := torch.toolkit()):
        problems.append(
            Problem(
                f"torch {torch.version} is a {toolkit} build, beside which torch_npu aborts the "
                "process.",
                "Install torch's CPU build, or uninstall torch-npu.",
            )
        )
    return problems


def _built_in_problems(torch: Package | None) -> list[Problem]:
    if torch is None or torch.series >= OLDEST_BUILT_IN_TORCH:
        return []
    oldest = ".".join(map(str, OLDEST_BUILT_IN_TORCH))
    return [
        Problem(
            f"The built-in device needs torch {oldest} or newer, and this is {torch.version}.",
            "Upgrade torch, or install the matching torch-npu, which runs on the simulator too.",
        )
    ]


def _cann_problems(toolkit: cann.Cann | None) -> list[Problem]:
    if toolkit is None:
        places = ", ".join((*cann.HOME_VARIABLES, "LD_LIBRARY_PATH", *cann.DEFAULT_HOMES))
        return [
            Problem(
                f"CANN was not found: looked for {' and '.join(cann.ACL_NAMES)} under {places}.",
                "Install the CANN toolkit, and source its set_env.sh.",
            )
        ]
    version = toolkit.version
    if version and (0,) < tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_CANN:
        return [
            Problem(
                f"CANN {version} in {toolkit.acl.parent} is too old.",
                f"Install CANN {'.'.join(map(str, OLDEST_CANN))} or newer.",
            )
        ]
    return []
