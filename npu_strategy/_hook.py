"""The import hook that a .pth file installs in every process of the environment.

It imports nothing at start-up and does nothing until torch or a framework is imported. Only a
configuration that the user named can make it fail.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.abc import Loader
    from importlib.machinery import ModuleSpec
    from types import ModuleType

CONFIG_VARIABLE = "NPU_STRATEGY_CONFIG"

# Each step is a module of ours, a function in it, and that function's arguments.
# These two tables apply only when a configuration is named.
_BEFORE_IF_CONFIGURED = {"torch": ("runtime.startup", "prepare")}
_AFTER_IF_CONFIGURED = {
    "torch": ("runtime.startup", "attach"),
    "torch_npu": ("runtime.startup", "attach"),
    "torch.distributed.fsdp.sharded_grad_scaler": ("runtime.torch_patches", "aim_sharded_scaler"),
}
_AFTER: "dict[str, tuple[str, ...]]" = {
    f"{namespace}.{connector}": ("lightning", "register", namespace)
    for namespace, connector in (
        ("pytorch_lightning", "trainer.connectors.accelerator_connector"),
        ("lightning.pytorch", "trainer.connectors.accelerator_connector"),
        ("lightning_fabric", "connector"),
        ("lightning.fabric", "connector"),
    )
}
_AFTER["npu_strategy.runtime.builtin"] = ("_stock_parallel", "install")
# Steps for a process that has just been given its `torch.npu`.
_AFTER_ATTACH = [("ipc._patches", "install")]

_AFTER |= {
    f"accelerate.{name}": ("accelerate._patches", "apply", f"accelerate.{name}")
    for name in (
        "accelerator",
        "commands.config.config_args",
        "commands.launch",
        "state",
        "utils.dataclasses",
        "utils.launch",
    )
}


def install() -> None:
    """Watch for imports, and catch up with the frameworks that are loaded already."""
    if any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Watcher())
    for name in _AFTER:
        if name in sys.modules:
            _run(_AFTER[name])


def attached() -> None:
    """Let the layers above the runtime act, now that this is an NPU run."""
    for step in _AFTER_ATTACH:
        _run(step)


def is_configured() -> bool:
    return bool(os.environ.get(CONFIG_VARIABLE, "").strip())


def _run(step: "tuple[str, ...]") -> object:
    module, function, *arguments = step
    loaded = __import__(f"npu_strategy.{module}", fromlist=[function])
    return getattr(loaded, function)(*arguments)


class _Watcher:
    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _AFTER and name not in _AFTER_IF_CONFIGURED:
            return None
        # Another hook may delegate to sys.meta_path as we do, so ask only those behind us.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _WatchedLoader(spec.loader)  # type: ignore[assignment]
                return spec
        if name == "torch_npu" and is_configured():
            from npu_strategy.runtime.startup import torch_npu_stand_in

            return torch_npu_stand_in()
        return None


class _WatchedLoader:
    """Runs our steps around a module's body. Merely looking for the module runs none."""

    def __init__(self, loader: "Loader") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        name = module.__name__
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        if name in _BEFORE_IF_CONFIGURED and is_configured():
            _run(_BEFORE_IF_CONFIGURED[name])
        self._loader.exec_module(module)
        if name in _AFTER_IF_CONFIGURED and is_configured():
            _run((*_AFTER_IF_CONFIGURED[name], name))
        if name in _AFTER:
            _run(_AFTER[name])
