"""Keeps torch_npu from checking CANN's installation, which the simulator does not use.

As it is imported, it would warn in every process that `ASCEND_HOME_PATH` is not set. This stays for
as long as the simulator is no installed toolkit: torch_npu is not at fault.
"""

import functools

from npu_strategy._applier import Patch, Stock, Table
from npu_strategy._backend import Installation

_CHECK = "_cann_package_check"
# The function is in the first of these up to torch-npu 2.10, and in the second from 2.13.
_MODULES = ("utils.npu_intercept", "_init.registry.registry_manager")


@functools.cache
def skip() -> None:
    """Patch the check where the installed torch_npu defines it. Call this before its import."""
    if (package := Installation.find().torch_npu) is None:
        return
    for module in _MODULES:
        source = package.directory / f"{module.replace('.', '/')}.py"
        if source.exists() and f"def {_CHECK}(".encode() in source.read_bytes():
            Table("torch_npu", [Patch(f"torch_npu.{module}", _CHECK, _do_not_check)]).apply()


def _do_not_check(stock: Stock) -> None:
    pass
