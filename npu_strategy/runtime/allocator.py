"""Applies the configuration's ``allocator`` section when the device starts."""

import torch

from npu_strategy.config.allocator import Allocator
from npu_strategy.errors import ConfigError


def apply(allocator: Allocator) -> None:
    if allocator.kind != "caching":
        raise ConfigError(f"allocator kind {allocator.kind!r} is not available; use 'caching'.")
    if allocator.limit is not None:
        npu = torch.get_device_module("npu")
        for device in range(npu.device_count()):
            capacity = npu.get_device_properties(device).total_memory
            npu.set_per_process_memory_fraction(allocator.limit.bytes(capacity) / capacity, device)
