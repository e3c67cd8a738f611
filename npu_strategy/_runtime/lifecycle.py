"""The life of a process that uses NPUs, from its configuration to its exit.

The phase advances only when a step has succeeded, so a call that failed can be made again.
"""

from __future__ import annotations

import atexit
import contextlib
import enum
import functools
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from npu_strategy import _env, _triggers
from npu_strategy._backend import Backend, Installation, check_tuning, npu, torch_npu
from npu_strategy._runtime.chooser import USE_THE_SIMULATOR, check, choose
from npu_strategy.errors import ConfigError, NPUUnavailableError

if TYPE_CHECKING:
    from npu_strategy._config import Config, Source


class Phase(enum.IntEnum):
    NEW = enum.auto()
    #: The backend is chosen, and torch may be imported. Probing for NPUs goes no further.
    PREPARED = enum.auto()
    #: ``torch.npu`` exists, and starting it will start the core and the chosen allocator too.
    REGISTERED = enum.auto()
    #: torch is patched.
    ATTACHED = enum.auto()


class Exit(enum.IntEnum):
    """The steps of the exit, in order. Each may still need what a later one releases."""

    AUTOGRAD_THREADS = enum.auto()
    QUEUED_WORK = enum.auto()
    PROCESS_GROUP = enum.auto()
    SHARED_MEMORY = enum.auto()
    COMMUNICATORS = enum.auto()
    EVENTS = enum.auto()


@dataclass
class _State:
    phase: Phase = Phase.NEW
    backend: Backend | None = None
    #: The user's line that started the device. That is no phase, since torch decides when it is.
    started_by: str | None = None


_state = _State()
_exit_steps: dict[Exit, Callable[[], object]] = {}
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
    from npu_strategy import _config

    with _lock:
        wanted = _config.preview(source).config
        if reason := _reason_it_is_too_late():
            if wanted == _config.current():
                return _config.current()
            raise ConfigError(
                f"It is too late to change the NPU configuration: {reason}. Call "
                "npu_strategy.configure() earlier, or set NPU_STRATEGY_CONFIG."
            )
        _check_runtime_can_change_to(wanted.runtime)
        check(choose(wanted.runtime))
        check_tuning(wanted.allocator.tuning())
        _check_as_cuda(wanted)
        _config.activate(source)
    if _state.phase == Phase.ATTACHED:
        _follow_settings()
    elif "torch" in sys.modules:
        attach(late=True)
    return _config.current()


def is_asked_for() -> bool:
    """Whether this job has named a configuration, or has used an NPU through this package."""
    return bool(_env.config_name()) or _state.phase > Phase.PREPARED


def is_started() -> bool:
    return _state.phase > Phase.PREPARED and npu().is_initialized()


def prepare() -> Backend:
    """Return the backend. The first call chooses it, checks it and loads its libraries."""
    _advance(Phase.PREPARED, _choose_backend)
    assert _state.backend is not None
    return _state.backend


@functools.cache
def load_core() -> None:
    """Let the core reach CANN. This alone neither attaches the process nor starts a device."""
    from npu_strategy import _C

    acl, hccl = prepare().libraries()
    try:
        _C.load(str(acl), str(hccl), "libascend_hal.so")
    except _C.CannError as error:
        raise NPUUnavailableError(str(error)) from None


def attach(*, late: bool = False) -> None:
    """Make ``torch.npu`` exist, and join the core and our patches to it. This starts no device."""
    if _state.phase < Phase.ATTACHED:
        _import_torch()
        _advance(Phase.REGISTERED, lambda: _register(late))
        _advance(Phase.ATTACHED, _finish_attaching)


def is_available() -> bool:
    """Whether an NPU can be used. Asking attaches, and may raise, only under a named config."""
    if _env.config_name() and not _env.is_on(_env.DISABLE):
        attach()
    elif Installation.find().torch_npu is None:
        return False
    try:
        _import_torch()
        _check_devices()
    except (NPUUnavailableError, ImportError):
        return False
    return True


def require() -> None:
    """Attach, and raise :class:`NPUUnavailableError` unless this process can use an NPU."""
    attach()
    _check_devices()


def start() -> None:
    """Initialise the device, unless that has been done."""
    attach()
    if _state.started_by is None or not sys.modules["npu_strategy._C"].started():
        _check_devices()
        try:
            npu().init()
        except Exception as error:
            # torch_npu buries what _on_device_start raises under an error of its own.
            if isinstance(error.__context__, ConfigError):
                raise error.__context__ from None
            raise


def devices_with_memory() -> list[int]:
    """The devices on which torch has allocated memory at some time. Asking opens none."""
    return list(filter(_has_had_memory, range(npu().device_count())))


def _has_had_memory(device: int) -> bool:
    from npu_strategy._backend import allocator, torch_npu

    if allocator.is_foreign_plugin():  # Then any device that is open may have had some.
        return bool(torch_npu()._C._npu_hasPrimaryContext(device))
    # torch_npu's statistics also hold its settings, which are not zero on an unused device.
    statistics = npu().memory_stats(device).items()
    return any(value for name, value in statistics if name.startswith("reserved_bytes."))


def at_exit(step: Exit, action: Callable[[], object]) -> None:
    """Make `action` that step of the exit. It runs only in a process that has attached."""
    _exit_steps[step] = action


def _advance(phase: Phase, step: Callable[[], object]) -> None:
    """Run the step that leads to `phase`, unless the process has reached that already."""
    with _lock:
        if _state.phase < phase:
            step()
            _state.phase = phase


def _choose_backend() -> None:
    from npu_strategy import _config

    backend = choose(_config.current().runtime)
    check(backend)
    check_tuning(_config.current().allocator.tuning())
    _check_as_cuda(_config.current())
    backend.prepare()
    _state.backend = backend


def _import_torch() -> None:
    """Prepare the backend, and import torch and any torch_npu.

    Call this without our lock, which a thread that holds torch's import lock will want.
    """
    prepare()
    import torch  # noqa: F401

    if Installation.find().torch_npu:
        import torch_npu  # noqa: F401


def _register(late: bool) -> None:
    """Load the core, make ``torch.npu`` exist, and arrange the exit."""
    load_core()
    backend = prepare()
    backend.attach(_on_device_start, late=late)
    at_exit(Exit.AUTOGRAD_THREADS, _wait_for_autograd)
    at_exit(Exit.QUEUED_WORK, backend.finish)
    # torch_npu has registered its handler by now, so ours runs before that one finalises CANN.
    atexit.register(_exit)


def _finish_attaching() -> None:
    """Check the configured allocator, and make the patches: ours, and then the backend's."""
    from npu_strategy import _config
    from npu_strategy._backend import allocator

    allocator.prepare(_config.current().allocator)
    for step in _triggers.on_attach:
        step()
    prepare().patch_libraries()
    _follow_settings()


def _follow_settings() -> None:
    for step in _triggers.on_settings:
        step()


def _check_as_cuda(wanted: Config) -> None:
    """Raise if `as_cuda` cannot be turned on, or cannot be turned off again."""
    from npu_strategy import _config

    installed = Installation.find()
    if wanted.as_cuda and installed.torch_npu is None:
        raise NPUUnavailableError(
            "`as_cuda` needs torch-npu, which also runs on the simulator. "
            + installed.how_to_mend()
        )
    if _state.phase == Phase.ATTACHED and _config.current().as_cuda and not wanted.as_cuda:
        raise ConfigError("It is too late to turn `as_cuda` off: torch.cuda has been replaced.")


def _on_device_start() -> None:
    """Start the core and install the allocator. ``torch.npu`` calls this as it starts."""
    from npu_strategy import _C, _config
    from npu_strategy._backend import allocator

    _C.start()
    if _config.current().devices != "all" and not _C.follows_mask():
        raise ConfigError(
            f"CANN had read {_env.MASK} before `devices` was configured, so the job would run on "
            "other NPUs. A backward pass, even on the CPU, is enough for that. Call "
            "npu_strategy.configure() earlier, or set NPU_STRATEGY_CONFIG."
        )
    allocator.apply(_config.current())
    _state.started_by = _users_line()


def _exit() -> None:
    """Run the steps of the exit, in the order of `Exit`."""
    # The stack runs its callbacks last to first, and goes on after one has raised.
    with contextlib.ExitStack() as stack:
        for step in sorted(_exit_steps, reverse=True):
            stack.callback(_exit_steps[step])


def _wait_for_autograd() -> None:
    from npu_strategy import _C

    if _C.started():
        from npu_strategy._runtime import autograd_threads

        # A device that has never had memory ran no pass, and must not be opened now.
        autograd_threads.wait_until_idle(devices_with_memory())


def _check_devices() -> None:
    """Raise unless this process sees an NPU and may use it, which a forked child may not."""
    # torch_npu notices only the forks that multiprocessing makes.
    core = sys.modules.get("npu_strategy._C")
    if npu()._is_in_bad_fork() or (core and core.in_bad_fork()):
        raise NPUUnavailableError(
            "This process was forked after its parent had started the NPU, and CANN does not "
            "survive a fork. Use the 'spawn' start method, or fork before using the device. In "
            "a notebook, restart the kernel and train first, or use strategy='npu_dp', which "
            "starts no process."
        )
    if npu().device_count() == 0:
        raise NPUUnavailableError(_explain_no_devices())


def _users_line() -> str:
    """Return the file and line of the innermost call that is in neither torch nor this package."""
    frame = sys._getframe()
    skipped = ("torch", "torch_npu", "npu_strategy", "importlib", "contextlib")
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in skipped:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def _reason_it_is_too_late() -> str | None:
    """Say why the configuration can no longer change, or return None if it can."""
    if _state.started_by:
        return f"the device was started by {_state.started_by}"
    if torch_npu() and torch_npu().npu.is_initialized():
        return "earlier code has started the device through torch_npu"
    if _state.backend and _state.backend.has_read_settings():
        return "a query such as torch.npu.is_available() has made the runtime read its settings"
    return None


def _check_runtime_can_change_to(runtime: str) -> None:
    """Raise if another runtime's libraries are loaded, since they cannot be unloaded."""
    loaded = _state.backend.runtime if _state.backend else "ascend" if torch_npu() else runtime
    if loaded != runtime:
        raise ConfigError(
            f"It is too late to choose runtime {runtime!r}: importing torch has loaded {loaded!r}. "
            "Call npu_strategy.configure() before that import, or set NPU_STRATEGY_CONFIG."
        )


def _explain_no_devices() -> str:
    if (mask := os.environ.get(_env.MASK)) is not None:
        return (
            f"No NPU is visible with {_env.MASK}={mask!r}. It must list ids of this "
            "machine's devices in ascending order, without spaces."
        )
    return (
        "No NPU is visible, although CANN and torch_npu are installed. Check `npu-smi info` and, "
        f"in a container, that /dev/davinci* and the driver are mounted. {USE_THE_SIMULATOR}"
    )
