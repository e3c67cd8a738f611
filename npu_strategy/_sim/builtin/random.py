"""``torch.npu.random``: a generator per device. Seeding does not start the device."""

from collections.abc import Iterable

import torch
from torch.types import Device

from npu_strategy._sim.builtin import lazy
from npu_strategy._sim.builtin.devices import device_count, index_of

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


def generator_of(device: Device = None) -> torch.Generator:
    lazy.init()
    generator: torch.Generator = torch.ops.npu_strategy.default_generator(index_of(device))
    return generator


def default_generators() -> tuple[torch.Generator, ...]:
    return tuple(map(generator_of, range(device_count())))


def get_rng_state(device: Device = "npu") -> torch.Tensor:
    return generator_of(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [generator.get_state() for generator in default_generators()]


def set_rng_state(new_state: torch.Tensor, device: Device = "npu") -> None:
    state = new_state.clone(memory_format=torch.contiguous_format)
    lazy.call_at_start(lambda: generator_of(device).set_state(state))


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for device, state in enumerate(new_states):
        set_rng_state(state, device)


def manual_seed(seed: int) -> None:
    value = int(seed)
    lazy.call_at_start(lambda: generator_of().manual_seed(value))


def manual_seed_all(seed: int) -> None:
    value = int(seed)
    lazy.call_at_start(lambda: [generator.manual_seed(value) for generator in default_generators()])


def seed() -> None:
    lazy.call_at_start(lambda: generator_of().seed())


def seed_all() -> None:
    manual_seed_all(torch.Generator().seed())


def initial_seed() -> int:
    return generator_of().initial_seed()
