"""The only patches to Lightning in a job that has not asked for NPUs.

A Trainer or a Fabric that does ask gets the patches of `lightning` before it is constructed.
"""

import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from npu_strategy._patches.applier import Patch, Stock, Table


@dataclass(frozen=True)
class Namespace:
    """One of Lightning's four packages. The Trainer's and Fabric's differ in a few names."""

    name: str

    @property
    def library(self) -> str:
        return self.name.partition(".")[0]

    @property
    def for_trainer(self) -> bool:
        return "pytorch" in self.name

    @property
    def accelerators(self) -> Any:
        name = "AcceleratorRegistry" if self.for_trainer else "ACCELERATOR_REGISTRY"
        return getattr(sys.modules[f"{self.name}.accelerators"], name)

    @property
    def strategies(self) -> Any:
        name = "StrategyRegistry" if self.for_trainer else "STRATEGY_REGISTRY"
        return getattr(sys.modules[f"{self.name}.strategies"], name)

    def is_ours(self, flag: object) -> bool:
        """Whether an `accelerator` or a `strategy`, by name or as an instance, is one of ours."""
        if not isinstance(flag, str):
            return _derives_from_ours(type(flag))
        if (name := flag.lower()) != "npu" and not name.startswith("npu_"):
            return False
        # A project may have registered a class of its own under such a name.
        registry = self.accelerators if name == "npu" else self.strategies
        return name not in registry or _is_our_entry(registry[name])

    def auto_means_npu(self) -> bool:
        if importlib.util.find_spec("torch_npu") is None:
            return False
        from npu_strategy import _runtime

        # Under Huawei's shim for CUDA scripts, Lightning reaches the NPUs by itself, as GPUs.
        if "torch_npu.contrib.transfer_to_npu" in sys.modules and not _runtime.is_asked_for():
            return False
        return _runtime.is_available() and self.is_ours("npu")


def table(namespace: Namespace, enable: Callable[[], None]) -> Table:
    """`enable` readies the namespace for NPUs, or raises."""
    prefix = "PL_TRAINER_" if namespace.for_trainer else "LT_"

    def construct(stock: Stock, /, *args: Any, **kwargs: Any) -> None:
        # Lightning takes these two from the environment as well.
        preset = {key: os.environ.get(prefix + key.upper()) for key in ("accelerator", "strategy")}
        flags = preset | kwargs
        accelerator = getattr(flags["strategy"], "accelerator", None) or flags["accelerator"]
        names_us = any(map(namespace.is_ours, (accelerator, flags["strategy"], *preset.values())))
        if names_us or (accelerator in (None, "auto") and namespace.auto_means_npu()):
            enable()
        stock(*args, **kwargs)

    if namespace.for_trainer:
        return Table(namespace.library, [Patch(namespace.name, "Trainer.__init__", construct)])
    # The Trainer's registries are of Fabric's classes.
    name = namespace.name
    patches = [
        Patch(name, "Fabric.__init__", construct),
        Patch(f"{name}.accelerators.registry", "_AcceleratorRegistry.register", _give_up_name),
        Patch(f"{name}.strategies.registry", "_StrategyRegistry.register", _give_up_name),
    ]
    return Table(namespace.library, patches)


def _give_up_name(stock: Stock, registry: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
    """Let a project register its own "npu", as it could if we were absent."""
    if isinstance(name, str) and name in registry and _is_our_entry(registry[name]):
        del registry[name]
    return stock(registry, name, *args, **kwargs)


def _is_our_entry(entry: dict[str, Any]) -> bool:
    return _derives_from_ours(entry.get("accelerator") or entry.get("strategy"))


def _derives_from_ours(cls: object) -> bool:
    return any(base.__module__.startswith("npu_strategy.") for base in getattr(cls, "__mro__", ()))
