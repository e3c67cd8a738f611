"""One config file, and what each rank must see under it, whichever launcher started the rank."""

import ctypes

import torch

from npu_strategy import memory
from npu_strategy._sim.libraries import load_simulator

_MIB = 2**20
_FILE = "runtime: sim\ndevices: [3, 1]\nallocator: {kind: arena, limit: 64MiB}\n"
# By rank: the device, its physical id, the MiB reserved, and whether 40 MiB and 80 MiB fit.
EXPECTED = [["npu:0", 1, 64, True, False], ["npu:1", 3, 64, True, False]]


def write_config(directory):
    (path := directory / "job.yaml").write_text(_FILE)
    return path


def observe(device):
    physical = ctypes.c_int32(-1)
    assert load_simulator().aclrtGetLogicDevIdByUserDevId(device.index, ctypes.byref(physical)) == 0
    reserved = memory.stats(device)["reserved_bytes.all.current"] / _MIB
    return [str(device), physical.value, reserved, _fits(40, device), _fits(80, device)]


def _fits(mebibytes, device):
    try:
        torch.empty(mebibytes * _MIB, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        return False
    return True
