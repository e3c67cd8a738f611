import gc
import json
import os

import pytest
import torch

from npu_strategy import memory
from tests.support.ordering import open_devices

MIB = 2**20
ARENA_SIZE = 128 * MIB
# Set for the child processes that run the contract under the other kinds.
VARIABLE = "NPU_TEST_ALLOCATOR"
SETTINGS = json.loads(os.environ.get(VARIABLE, '{"kind": "caching"}'))
KIND = SETTINGS["kind"]


def block(size, device=1):
    return torch.empty(size, dtype=torch.uint8, device=f"npu:{device}")


def current(name, device=1):
    return memory.stats(device)[f"{name}.all.current"]


def settle():
    open_devices()
    gc.collect()
    for device in range(torch.npu.device_count()):
        torch.npu.synchronize(device)
    memory.empty_cache()


needs_owned_pools = pytest.mark.skipif(
    hasattr(torch.npu.memory, "MemPoolContext"),
    reason="this torch_npu's pools neither belong to a thread nor release their memory",
)
