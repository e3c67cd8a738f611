"""Every patch to Lightning. Each leaves a run that is not on NPUs as it was.

Registering an accelerator is not enough: the connector would give it the CPU as its device, and
CUDA's autocast. The Trainer's connector and Fabric's differ only in a few names.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from npu_strategy import runtime
from npu_strategy._wrapping import wrap
from npu_strategy.lightning._accelerator import empty_cache, npu

_FABRIC_OF = {"pytorch_lightning": "lightning_fabric", "lightning.pytorch": "lightning.fabric"}


@dataclass(frozen=True)
class Integration:
    """Our classes for one of Lightning's four packages."""

    namespace: str
    accelerator: type
    mixed_precision: type
    single_device: type
    replacements: Mapping[type, type]
    """For each stock strategy that NPUs support, our subclass that takes its place."""

    def install(self) -> None:
        """Wrap the methods of the connector that decide where and how a run computes."""
        for name, wrapper in {
            "_set_parallel_devices_and_init_accelerator": self._choose_accelerator,
            "_choose_strategy": self._choose_strategy,
            "_check_strategy_and_fallback": self._replace_strategy,
            "_check_and_init_precision": self._choose_precision,
            "_check_config_and_set_final_flags": self._read_flags,
        }.items():
            wrap(self._connector_class, name, wrapper)

    @property
    def _for_trainer(self) -> bool:
        return self.namespace in _FABRIC_OF

    @property
    def _stock(self) -> ModuleType:
        """The connector's module, which also holds the stock classes that it chooses from."""
        name = "trainer.connectors.accelerator_connector" if self._for_trainer else "connector"
        return sys.modules[f"{self.namespace}.{name}"]

    @property
    def _connector_class(self) -> Any:
        return getattr(self._stock, "_AcceleratorConnector" if self._for_trainer else "_Connector")

    def _strategy_class(self, flag: Any) -> tuple[Any, dict[str, Any]]:
        """The class that a strategy's name or instance stands for, and a name's arguments."""
        if not isinstance(flag, str):
            return type(flag), {}
        name = "StrategyRegistry" if self._for_trainer else "STRATEGY_REGISTRY"
        registry = getattr(self._stock, name)
        if flag not in registry:
            return None, {}
        return registry[flag]["strategy"], registry[flag]["init_params"]

    def _asks_for_npu(self, connector: Any) -> bool:
        flag = connector._accelerator_flag
        if flag == "npu":
            # A project may have registered an accelerator of its own under this name.
            name = "AcceleratorRegistry" if self._for_trainer else "ACCELERATOR_REGISTRY"
            return getattr(self._stock, name)["npu"]["accelerator"] is self.accelerator
        return isinstance(flag, self.accelerator)

    def _read_flags(self, stock: Callable[..., None], connector: Any, **flags: Any) -> None:
        stock(connector, **flags)
        strategy, _ = self._strategy_class(connector._strategy_flag)
        needs_npu = any(
            base.__module__.startswith("npu_strategy.") for base in getattr(strategy, "__mro__", ())
        )
        if connector._accelerator_flag == "auto" and (needs_npu or runtime.is_available()):
            connector._accelerator_flag = "npu"
        if needs_npu and not self._asks_for_npu(connector):
            raise ValueError(
                f"{strategy.__name__} runs on NPUs, but `accelerator` is"
                f" {connector._accelerator_flag!r}. Pass `accelerator='npu'`."
            )

    def _choose_accelerator(self, stock: Callable[[Any], None], connector: Any) -> None:
        if not self._asks_for_npu(connector):
            stock(connector)
            return
        runtime.require()
        # As with GPUs, a notebook is not made to start processes unless it asks to.
        left_open = connector._devices_flag == connector._strategy_flag == "auto"
        if left_open and self._stock._IS_INTERACTIVE:
            connector._devices_flag = 1
        stock(connector)
        patch_utilities(self.namespace)

    def _choose_strategy(self, stock: Callable[[Any], Any], connector: Any) -> Any:
        devices = connector._parallel_devices
        if self._asks_for_npu(connector) and len(devices) == connector._num_nodes_flag == 1:
            return self.single_device(devices[0])
        return stock(connector)

    def _replace_strategy(self, stock: Callable[[Any], None], connector: Any) -> None:
        if self._asks_for_npu(connector):
            connector._strategy_flag = self._for_npu(connector._strategy_flag, connector)
        stock(connector)

    def _for_npu(self, flag: Any, connector: Any) -> Any:
        chosen, arguments = self._strategy_class(flag)
        if not isinstance(chosen, type):
            return flag
        ours = self.replacements.get(chosen)
        if ours is self.single_device and isinstance(flag, str):
            return self.single_device(connector._parallel_devices[0])
        if ours is not None and isinstance(flag, str):
            return ours(**arguments)
        if ours is not None:
            flag.__class__ = ours
            return flag
        if issubclass(chosen, self._stock.DeepSpeedStrategy):
            raise ValueError(
                "DeepSpeedStrategy does not run on NPUs: Lightning ties it to CUDA. To shard the"
                " model and the optimizer, use `strategy='npu_fsdp'`."
            )
        if chosen.__module__.startswith(f"{self.namespace}."):
            names = sorted(n for n in connector._registered_strategies if n.startswith("npu_"))
            raise ValueError(
                f"{chosen.__name__} does not run on NPUs. Use `devices=1`, or one of these as"
                f" `strategy`: {', '.join(names)}."
            )
        for base, ours in self.replacements.items():
            if issubclass(chosen, base) and not issubclass(chosen, ours):
                raise ValueError(
                    f"{chosen.__name__} derives from {base.__name__}, which does not support NPUs."
                    f" Derive it from {ours.__module__.rpartition('.')[0]}.{ours.__name__}."
                )
        return flag

    def _choose_precision(self, stock: Callable[[Any], Any], connector: Any) -> Any:
        if not self._asks_for_npu(connector):
            return stock(connector)
        if self._for_trainer:
            name, plugin = connector._precision_flag, connector._precision_plugin_flag
        else:
            name, plugin = connector._precision_input, connector._precision_instance
        _check_precision(name, plugin, self._stock)
        if plugin is None and hasattr(connector.strategy, "_npu_precision"):
            plugin = connector.strategy._npu_precision(name)
        if plugin is None and name in ("16-mixed", "bf16-mixed"):
            plugin = self.mixed_precision(name)
        self._stock.rank_zero_info(f"NPU available: True, used: True, {runtime.describe()}")
        return stock(connector) if plugin is None else plugin


def _check_precision(name: str, plugin: Any, stock: ModuleType) -> None:
    if name == "64-true" or isinstance(plugin, stock.DoublePrecision):
        raise ValueError(
            "Ascend NPUs have no float64, so `precision='64-true'` would compute in float32."
            " Use '32-true', or `accelerator='cpu'`."
        )
    if name.startswith("transformer-engine") or isinstance(
        plugin, stock.TransformerEnginePrecision
    ):
        raise ValueError("Transformer Engine needs an NVIDIA GPU. Use `precision='bf16-mixed'`.")
    device = plugin.device if isinstance(plugin, stock.MixedPrecision) else "npu"
    forward_context = getattr(type(plugin), "forward_context", None)
    if forward_context is stock.FSDPPrecision.forward_context and "mixed" in plugin.precision:
        device = "cuda"
    if device != "npu":
        raise ValueError(
            f"The precision plug-in autocasts on {device!r}, so NPUs would compute in"
            f" float32. Leave it out and pass `precision={plugin.precision!r}`."
        )


@functools.cache
def patch_utilities(namespace: str) -> None:
    """Extend the helpers that know only CUDA, in each module that imported them by name."""
    for module, restore in (
        ("utilities.seed", _set_rng_states),
        ("strategies.launchers.multiprocessing", _inherit_rng_states),
    ):
        wrap(sys.modules[f"{namespace}.{module}"], "_collect_rng_states", _collect_rng_states)
        wrap(sys.modules[f"{namespace}.{module}"], "_set_rng_states", restore)
    if namespace in _FABRIC_OF:
        tuner = sys.modules[f"{namespace}.tuner.batch_size_scaling"]
        wrap(tuner, "is_oom_error", _is_oom_error)
        wrap(tuner, "garbage_collection_cuda", _collect_garbage)
        callbacks = sys.modules[f"{namespace}.callbacks"]
        wrap(callbacks.ThroughputMonitor, "_update", _time_finished_work)
        wrap(callbacks.ThroughputMonitor, "setup", _accept_peak_flops)


def _collect_rng_states(stock: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
    states = stock(*args, **kwargs)
    if npu().is_initialized():
        states["torch.npu"] = npu().get_rng_state_all()
    return states


def _set_rng_states(stock: Callable[[dict[str, Any]], None], states: dict[str, Any]) -> None:
    stock(states)
    if "torch.npu" in states:
        npu().set_rng_state_all(states["torch.npu"])


def _inherit_rng_states(stock: Callable[[dict[str, Any]], None], states: dict[str, Any]) -> None:
    """In a spawned rank. A parent that never started an NPU has only the seed to pass on."""
    _set_rng_states(stock, states)
    if "torch.npu" not in states:
        npu().manual_seed_all(torch.initial_seed())


def _is_oom_error(stock: Callable[[BaseException], bool], error: BaseException) -> bool:
    # Older releases of torch_npu raise a plain RuntimeError.
    by_text = isinstance(error, RuntimeError) and "NPU out of memory" in str(error)
    return by_text or isinstance(error, torch.OutOfMemoryError) or stock(error)


def _collect_garbage(stock: Callable[[], None]) -> None:
    stock()
    empty_cache()


def _time_finished_work(stock: Callable[..., None], monitor: Any, trainer: Any, *rest: Any) -> None:
    if trainer.strategy.root_device.type == "npu":
        npu().synchronize()
    stock(monitor, trainer, *rest)


def _accept_peak_flops(
    stock: Callable[..., None], monitor: Any, trainer: Any, *rest: Any, **named: Any
) -> None:
    """Lightning looks a chip's peak up in a table of GPUs, and lets nobody pass one instead."""
    given = monitor.kwargs
    if trainer.strategy.root_device.type != "npu" or "available_flops" not in given:
        stock(monitor, trainer, *rest, **named)
        return
    monitor.kwargs = {key: value for key, value in given.items() if key != "available_flops"}
    try:
        stock(monitor, trainer, *rest, **named)
    finally:
        monitor.kwargs = given
    for meter in (monitor, *monitor._throughputs.values()):
        meter.available_flops = given["available_flops"]
