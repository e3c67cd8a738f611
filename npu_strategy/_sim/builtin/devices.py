"""Counting, choosing and describing devices."""

import ctypes
import uuid
from dataclasses import dataclass, field

import torch
from torch.types import Device

from npu_strategy import _C
from npu_strategy._config import FIRST_GENERATION
from npu_strategy._sim.builtin import lazy
from npu_strategy._sim.libraries import load_simulator


@dataclass(frozen=True)
class Uuid:
    """A device's identity, which does not depend on the mask."""

    #: A list of numbers, as in torch_npu.
    bytes: list[int]

    def __str__(self) -> str:
        return str(uuid.UUID(bytes=bytes(self.bytes)))


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    L2_cache_size: int
    uuid: Uuid = field(hash=False)


def index_of(device: Device) -> int:
    """Return a device's index. ``None`` and a bare ``"npu"`` mean the current device."""
    if isinstance(device, int):
        return device
    parsed = torch.device("npu" if device is None else device)
    if parsed.type != "npu":
        raise ValueError(f"Expected an npu device, but got: {parsed}")
    index: int | None = parsed.index
    return current_device() if index is None else index


def device_count() -> int:
    return _C.device_count()


def is_available() -> bool:
    return device_count() > 0


def current_device() -> int:
    lazy.init()
    return torch.accelerator.current_device_index()


def set_device(device: Device) -> None:
    if (index := index_of(device)) >= 0:
        _C.check_device(index)
        lazy.init()
        torch.accelerator.set_device_index(index)


class device:
    """Makes a device current for a block. A negative index changes nothing."""

    def __init__(self, device: Device) -> None:
        self.idx = index_of(device)
        self.prev_idx = -1

    def __enter__(self) -> None:
        if self.idx >= 0:
            self.prev_idx = current_device()
            set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        set_device(self.prev_idx)


class device_of(device):
    """Makes a tensor's or storage's device current, if that is an NPU."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == "npu" else -1)


def synchronize(device: Device = None) -> None:
    lazy.init()
    torch.accelerator.synchronize(index_of(device))


def get_device_properties(device_name: Device = None) -> DeviceProperties:
    index = index_of(device_name)
    lazy.init()
    chip = _C.properties(index)
    _, total = torch._C._accelerator_getMemoryInfo(index)
    return DeviceProperties(
        chip.name, total, chip.cube_cores, chip.vector_cores, chip.l2_size, _uuid_of(index)
    )


def _uuid_of(index: int) -> Uuid:
    identity, simulator = (ctypes.c_uint8 * 16)(), load_simulator()
    if simulator.aclrtDeviceGetUuid(index, identity) != 0:
        raise RuntimeError(simulator.npusimLastError().decode())
    return Uuid(list(identity))


def get_device_name(device_name: Device = None) -> str:
    return get_device_properties(device_name).name


def can_device_access_peer(device_id: Device, peer_device_id: Device) -> bool:
    lazy.init()
    return _C.can_access_peer(index_of(device_id), index_of(peer_device_id))


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return get_device_name() not in FIRST_GENERATION
