"""The production backend: Huawei's torch_npu on an installed CANN toolkit."""

from pathlib import Path

from npu_strategy._backend import Backend, Installation, Problem, series
from npu_strategy._runtime import cann

# The oldest that torch-npu 2.7.1 is paired with, in its release candidate.
OLDEST_CANN = "8.2"


class Ascend(Backend):
    runtime = "ascend"
    title = "torch_npu on CANN"

    def __init__(self) -> None:
        self._toolkit = cann.find_cann()

    def problems(self) -> list[Problem]:
        installed = Installation.find()
        problems = _cann_problems(self._toolkit) + installed.problems()
        if installed.torch_npu is None:
            version = ".".join(map(str, installed.torch.series)) if installed.torch else "2.13"
            cause = "torch_npu, which has Ascend's kernels, is not installed."
            problems.append(Problem(cause, f"Run `pip install 'torch-npu=={version}.*'`."))
        return problems

    def prepare(self) -> None:
        if self._toolkit and not self._toolkit.on_library_path:
            self._toolkit.preload()

    def libraries(self) -> tuple[Path, Path]:
        assert self._toolkit is not None
        return self._toolkit.acl, self._toolkit.hccl


def _cann_problems(toolkit: cann.Cann | None) -> list[Problem]:
    if toolkit is None:
        places = ", ".join((*cann.HOME_VARIABLES, "LD_LIBRARY_PATH", *cann.DEFAULT_HOMES))
        cause = f"CANN was not found: looked for {' and '.join(cann.ACL_NAMES)} under {places}."
        return [Problem(cause, "Install the CANN toolkit, and source its set_env.sh.")]
    if toolkit.version and (0,) < series(toolkit.version) < series(OLDEST_CANN):
        cause = f"CANN {toolkit.version} in {toolkit.acl.parent} is too old."
        return [Problem(cause, f"Install CANN {OLDEST_CANN} or newer.")]
    return []
