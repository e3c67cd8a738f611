"""The steps from a configuration to a running device. Each happens once, and implies the earlier.

``prepare`` comes before torch is imported, ``attach`` gives the process its ``torch.npu``, and
``start`` initialises the device.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import threading
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import TYPE_CHECKING

from npu_strategy import _hook
from npu_strategy.errors import ConfigError, NPUUnavailableError
from npu_strategy.runtime import libraries
from npu_strategy.runtime.diagnosis import USE_THE_SIMULATOR, Findings, Lane, diagnose

if TYPE_CHECKING:
    from npu_strategy._build import Part
    from npu_strategy.config import Config, Source


@dataclass
class _State:
    findings: Findings | None = None
    attached: bool = False
    started_by: str | None = None


_state = _State()
_lock = threading.RLock()


def configure(source: Source) -> Config:
    """Apply a configuration to this process and to every process that it starts.

    Args:
        source: The path of a YAML file, the name of a preset such as ``"sim"``, or a mapping.

    Returns:
        The settings in force.

    Raises:
        ConfigError: The settings are invalid, or the device has already started with others.
        NPUUnavailableError: This machine lacks something that the chosen runtime needs.
    """
    from npu_strategy.config import activate
    from npu_strategy.config.activation import preview

    with _lock:
        if reason := _reason_it_is_too_late():
            if preview(source).config == config():
                return config()
            raise ConfigError(
                f"It is too late to change the NPU configuration: {reason}. Call "
                "npu_strategy.configure() earlier, or set NPU_STRATEGY_CONFIG."
            )
        wanted = preview(source).config
        _check_runtime_can_change_to(wanted.runtime)
        _usable(diagnose(wanted.runtime))
        activate(source)
    _hook.install()
    if "torch" in sys.modules:
        attach(late=True)
    return config()


def config() -> Config:
    """The settings in force: the named configuration, or the defaults."""
    from npu_strategy.config import Config, active

    return active() or Config()


def lane() -> Lane:
    return prepare().lane


def parts() -> list[Part]:
    """What this environment compiles on first use of the simulator."""
    from npu_strategy.runtime import device_parts

    built_in = _usable(diagnose("sim")).lane is Lane.BUILT_IN
    if built_in:
        return [device_parts.builtin_device()]
    shim = [] if config().allocator.kind == "caching" else [device_parts.allocator_shim()]
    return [device_parts.vendor_kernels(), *shim]


def prepare() -> Findings:
    """Check the installation, and load what torch_npu links against."""
    with _lock:
        if _state.findings is None:
            findings = _usable(diagnose(config().runtime))
            if findings.lane is not Lane.ASCEND:
                from npu_strategy._build import build

                # Now, because a failure in the middle of `import torch` cannot be retried.
                for part in parts():
                    build(part)
                libraries.load_simulator()
            elif findings.cann and not findings.cann.on_library_path:
                findings.cann.preload()
            _state.findings = findings
        return _state.findings


def attach(just_imported: str | None = None, *, late: bool = False) -> None:
    """Make ``torch.npu`` exist and fill the native table. Starts no device."""
    if _state.attached:
        return
    findings = prepare()
    if just_imported == "torch" and findings.installation.torch_npu and "torch_npu" in sys.modules:
        return  # It is still importing torch. We are called again when it has finished.
    # Outside our lock: a thread that is importing these holds their locks and will want ours.
    import torch

    if findings.lane is not Lane.BUILT_IN:
        import torch_npu  # noqa: F401
    with _lock:
        if _state.attached:
            return
        _load_table(findings)
        if findings.lane is Lane.BUILT_IN:
            from npu_strategy.runtime import builtin

            builtin.register(after_other_work=late)
        elif findings.lane is Lane.VENDOR:
            from npu_strategy.runtime import vendor

            vendor.install_simulated_kernels()
        _state.attached = True
    torch.get_device_module("npu")._lazy_call(_on_device_start)
    from npu_strategy.runtime import allocator

    allocator.prepare(config().allocator)
    _hook.attached()


def require() -> None:
    """Raise :class:`NPUUnavailableError` unless this process can use an NPU. Starts none."""
    attach()
    npu = sys.modules["torch"].npu
    # torch_npu notices only the forks that multiprocessing makes.
    if npu._is_in_bad_fork() or sys.modules["npu_strategy._C"].in_bad_fork():
        raise NPUUnavailableError(
            "This process was forked after its parent had started the NPU, and CANN does not "
            "survive a fork. Use the 'spawn' start method, or fork before using the device."
        )
    if npu.device_count() == 0:
        raise NPUUnavailableError(_explain_no_devices())


def start() -> None:
    """Initialise the device, unless that has been done."""
    if _state.started_by is None or not sys.modules["npu_strategy._C"].started():
        require()
        try:
            sys.modules["torch"].npu.init()
        except Exception as error:
            # torch_npu buries what _on_device_start raises under an error of its own.
            if isinstance(error.__context__, ConfigError):
                raise error.__context__ from None
            raise


def torch_npu_stand_in() -> ModuleSpec | None:
    """What ``import torch_npu`` finds in the built-in lane."""
    if config().runtime != "sim":
        return None
    return importlib.util.spec_from_file_location(
        "torch_npu", Path(__file__).parent / "builtin" / "torch_npu_stand_in.py"
    )


def _usable(findings: Findings) -> Findings:
    if findings.problems:
        raise NPUUnavailableError(findings.explain())
    return findings


def _load_table(findings: Findings) -> None:
    from npu_strategy import _C
    from npu_strategy.runtime.cann import Cann

    toolkit = findings.cann or Cann(libraries.SIMULATOR_DIRECTORY / "libacl_rt.so", True)
    try:
        _C.load(str(toolkit.acl), str(toolkit.hccl), "libascend_hal.so")
    except _C.CannError as error:
        raise NPUUnavailableError(str(error)) from None


def _on_device_start() -> None:
    from npu_strategy import _C
    from npu_strategy.runtime import allocator

    _C.start()
    allocator.apply(config())
    _state.started_by = _users_line()


def _users_line() -> str:
    """The innermost call that is in neither torch nor this package."""
    frame = sys._getframe()
    skipped = ("torch", "torch_npu", "npu_strategy", "importlib", "contextlib")
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in skipped:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def _reason_it_is_too_late() -> str | None:
    if _state.started_by:
        return f"the device was started by {_state.started_by}"
    torch_npu = sys.modules.get("torch_npu")
    if torch_npu and torch_npu.npu.is_initialized():
        return "earlier code has started the device through torch_npu"
    simulated = _state.findings and _state.findings.lane is not Lane.ASCEND
    if simulated and libraries.load_simulator().npusimSettingsRead():
        return "a query such as torch.npu.is_available() has made the runtime read its settings"
    return None


def _check_runtime_can_change_to(runtime: str) -> None:
    if _state.findings:
        loaded = "ascend" if _state.findings.lane is Lane.ASCEND else "sim"
    else:
        loaded = "ascend" if "torch_npu" in sys.modules else runtime
    if loaded != runtime:
        raise ConfigError(
            f"It is too late to choose runtime {runtime!r}: importing torch has loaded {loaded!r}. "
            "Call npu_strategy.configure() before that import, or set NPU_STRATEGY_CONFIG."
        )


def _explain_no_devices() -> str:
    if (mask := os.environ.get("ASCEND_RT_VISIBLE_DEVICES")) is not None:
        return (
            f"No NPU is visible with ASCEND_RT_VISIBLE_DEVICES={mask!r}. It must list ids of this "
            "machine's devices in ascending order, without spaces."
        )
    return (
        "No NPU is visible, although CANN and torch_npu are installed. Check `npu-smi info` and, "
        f"in a container, that /dev/davinci* and the driver are mounted. {USE_THE_SIMULATOR}"
    )
