"""Chooses the allocator, and puts it in place when the device starts."""

import ctypes
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path

from npu_strategy import _C, _build
from npu_strategy._backend.installation import npu, torch_npu
from npu_strategy._backend.parts import allocator_shim
from npu_strategy._backend.tuning import check_tuning
from npu_strategy._config import ALLOC_CONF, Allocator, Config, alloc_conf_entries, alloc_conf_text
from npu_strategy.errors import ConfigError

_DEFAULT_HCCL_BUFFER_MIB = 200


@dataclass
class Plugin:
    """The addresses of a user's functions. 0 is a hook that it does not have."""

    alloc: int
    free: int
    init: int = 0
    reset: int = 0
    memory_fraction: int = 0
    base_alloc: int = 0
    reset_peak: int = 0

    @classmethod
    def load(cls, library: str | Path, **symbols: str) -> "Plugin":
        """Raises OSError for the library and AttributeError for a symbol."""
        loaded = ctypes.CDLL(os.fspath(library))
        return cls(
            **{
                role: ctypes.cast(loaded[symbol], ctypes.c_void_p).value or 0
                for role, symbol in symbols.items()
            }
        )


@dataclass
class _State:
    # What the program has chosen, which takes the place of the configuration's section.
    chosen: tuple[Allocator, Plugin | None] | None = None
    # What ALLOC_CONF held before the chosen tuning keys were added to it.
    own_alloc_conf: str | None = None
    core_in_charge: bool = False
    # The section whose limit torch_npu's own allocator gets, and the devices that have it.
    limiting: Allocator | None = None
    limited: set[int] = field(default_factory=set)
    # The device that the program chose last, if any. Choosing one may be what starts torch_npu.
    selected: int = -1


_state = _State()


def plugin_of(section: Allocator) -> Plugin | None:
    """Load the plug-in that the section names, if any, and return its functions."""
    if section.library is None:
        return None
    symbols = {role.name: name for role in fields(Plugin) if (name := getattr(section, role.name))}
    try:
        return Plugin.load(section.library, **symbols)
    except OSError as error:
        raise ConfigError(
            f"Cannot load the allocator plug-in: {error}. "
            "allocator.library must name a shared library, built with `cc -shared -fPIC`."
        ) from None
    except AttributeError as error:
        raise ConfigError(
            f'The allocator plug-in lacks a function: {error}. In C++, declare it extern "C".'
        ) from None


def prepare(section: Allocator) -> None:
    """Load the plug-in and build the shim now, so that a failure gives a clear error.

    Both are needed when the device starts, and torch_npu garbles an error that is raised then.
    """
    plugin_of(section)
    if section.kind != "caching" and torch_npu():
        _build.load(allocator_shim())


def choose(section: Allocator, plugin: Plugin | None = None) -> None:
    """Use `section` in this process, in place of the configuration's."""
    if npu().is_initialized():
        raise ConfigError(
            "It is too late to change the allocator: the NPU has already been used. "
            "Choose it before the first use, or in the configuration's allocator section."
        )
    check_tuning(section.tuning())
    prepare(section)
    _offer_tuning(section.tuning() if torch_npu() else {})
    _state.chosen = section, plugin or plugin_of(section)


def _offer_tuning(tuning: dict[str, str]) -> None:
    """Put the keys in the variable that torch_npu reads as it starts, in place of earlier ones.

    Its ``_set_allocator_settings`` is missing from 2.7.1, and later takes only a few keys.
    """
    if tuning and "PYTORCH_ALLOC_CONF" in os.environ:
        raise ConfigError(
            f"The allocator's settings become {ALLOC_CONF}, and torch_npu exits if "
            "PYTORCH_ALLOC_CONF is set too. Unset it, and pass its entries as settings."
        )
    if _state.own_alloc_conf:
        os.environ[ALLOC_CONF] = _state.own_alloc_conf
    elif _state.own_alloc_conf is not None:
        os.environ.pop(ALLOC_CONF, None)
    _state.own_alloc_conf = os.environ.get(ALLOC_CONF, "") if tuning else None
    if tuning:
        os.environ[ALLOC_CONF] = alloc_conf_text(alloc_conf_entries(os.environ) | tuning)


def core_in_charge() -> bool:
    """Whether tensors come from our allocators, rather than from one of torch_npu's."""
    return _state.core_in_charge


def is_foreign_plugin() -> bool:
    """Whether the job has given torch_npu a plug-in itself. Asking for its statistics then aborts.

    `getDeviceStats` returns nothing for such a plug-in. This can go once it raises instead:
    https://github.com/Ascend/pytorch/blob/9e73e708/torch_npu/csrc/npu/NPUPluggableAllocator.cpp
    """
    return not core_in_charge() and npu().get_allocator_backend() == "pluggable"


def apply(config: Config) -> None:
    """Put the chosen allocator in place. This runs as the device starts, before any allocation.

    Under torch_npu, the kind `caching` is torch_npu's own allocator, which gets only the limit. In
    every other case the core allocates.
    """
    section, plugin = _state.chosen or (config.allocator, plugin_of(config.allocator))
    if torch_npu() and section.kind == "caching":
        _offer_tuning({})  # torch_npu has read the keys, and children must not inherit them.
        _limit_torch_npus(section)
        return
    if torch_npu() and npu().get_allocator_backend() != "native":
        raise ConfigError(
            f"The allocator is to be {section.kind!r}, but torch.npu.change_current_allocator() "
            "has installed another. Use only one of the two."
        )
    limit = section.limit
    _C.configure_allocator(
        _C.AllocatorKind.__members__[section.kind],
        limit_bytes=(limit.size or 0) if limit else 0,
        limit_fraction=limit.fraction if limit else 1.0,
        headroom=_hccl_buffer_bytes(),
        plugin=plugin,
    )
    if torch_npu():
        _build.load(allocator_shim()).npu_strategy_install_allocator()
    _state.core_in_charge = True


def _limit_torch_npus(section: Allocator) -> None:
    """Give torch_npu's own allocator its limit on the devices that this process will use.

    Setting a limit opens the device, and torch_npu does not say when it first uses one. So a lone
    process sets the limit on all of them now. A rank sets its own, and any other as it selects it,
    or else every rank of a host would have a context on every device.
    """
    if section.limit is None:
        return
    _state.limiting = section
    visible, rank = range(npu().device_count()), os.environ.get("LOCAL_RANK", "")
    if _state.selected in visible:
        own = [_state.selected]
    else:
        own = [npu().current_device(), *([int(rank) % len(visible)] if rank.isdecimal() else [])]
    try:
        for device in own if rank.isdecimal() else visible:
            select_device(npu().set_device, device)
    finally:
        npu().set_device(own[0])


def select_device(set_device: Callable[[int], None], device: int) -> None:
    """Make the device current with torch_npu's function, and give it the limit the first time."""
    _state.selected = device
    set_device(device)
    if _state.limiting and _state.limiting.limit and device not in _state.limited:
        _state.limited.add(device)
        try:
            npu().current_stream()  # autograd aborts on a device that is open but has no streams
            _, capacity = npu().mem_get_info(device)
            fraction = _state.limiting.limit.bytes(capacity) / capacity
            npu().set_per_process_memory_fraction(fraction, device)
        except BaseException:
            _state.limited.discard(device)
            raise


def _hccl_buffer_bytes() -> int:
    """Return the memory that one HCCL communicator takes on each device."""
    setting = os.environ.get("HCCL_BUFFSIZE", "")
    return 2 * 2**20 * (int(setting) if setting.isdecimal() else _DEFAULT_HCCL_BUFFER_MIB)
