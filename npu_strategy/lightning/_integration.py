"""The patches to Lightning in a job that has asked for NPUs. Its runs on the CPU pass through them.

Registering an accelerator is not enough: the connector would give it the CPU as its device, and
CUDA's autocast.

Each patch can go when Lightning asks the accelerator in that place. The connectors, and the helpers
that know only CUDA, are in these files:
https://github.com/Lightning-AI/pytorch-lightning/blob/master/src/lightning/pytorch/trainer/connectors/accelerator_connector.py
https://github.com/Lightning-AI/pytorch-lightning/blob/master/src/lightning/fabric/connector.py
https://github.com/Lightning-AI/pytorch-lightning/blob/master/src/lightning/fabric/utilities/seed.py
https://github.com/Lightning-AI/pytorch-lightning/blob/master/src/lightning/pytorch/utilities/memory.py
https://github.com/Lightning-AI/pytorch-lightning/blob/master/src/lightning/pytorch/callbacks/throughput_monitor.py
https://github.com/Lightning-AI/pytorch-lightning/blob/master/src/lightning/pytorch/trainer/setup.py
"""

import functools
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from npu_strategy import _runtime
from npu_strategy._applier import Patch, Stock, Table
from npu_strategy._patches import cuda_amp, subclasses, transfer_to_npu
from npu_strategy._patches.lightning_entry import Namespace, derives_from_ours
from npu_strategy._runtime import cluster, npu
from npu_strategy.lightning._common import loader_position


@dataclass
class Integration:
    """Puts our classes for one of Lightning's four packages to use."""

    namespace: Namespace
    #: The module that holds them.
    ours: ModuleType

    def register(self) -> None:
        """Add our names to Lightning's registries, except those that somebody else has taken."""
        if "npu" not in self.namespace.accelerators:
            self.namespace.accelerators.register("npu", self.ours.NPUAccelerator, "Ascend NPUs")
        self._offer("npu_dp", self.ours.NPUDataParallelStrategy)
        self._offer("npu_dp_sharded", self.ours.NPUDataParallelStrategy, shard=True)
        self._offer("npu_deepspeed", self.ours.NPUDeepSpeedStrategy)
        self._offer("npu_fsdp", self.ours.NPUFSDPStrategy)
        for suffix, method in (("", "popen"), ("_spawn", "spawn"), ("_notebook", "fork")):
            ddp = functools.partial(self._offer, start_method=method)
            ddp(f"npu_ddp{suffix}", self.ours.NPUDDPStrategy)
            name = f"npu_ddp{suffix}_find_unused_parameters_true"
            ddp(name, self.ours.NPUDDPStrategy, find_unused_parameters=True)

    def _offer(self, name: str, strategy: type, **arguments: Any) -> None:
        if name not in self.namespace.strategies:
            summary = (strategy.__doc__ or "").partition("\n")[0]
            self.namespace.strategies.register(name, strategy, summary, **arguments)

    @property
    def _replacements(self) -> dict[type, type]:
        """For each stock strategy that NPUs support, our subclass that takes its place."""
        stock = sys.modules[f"{self.namespace.name}.strategies"]
        replacements = {
            stock.DDPStrategy: self.ours.NPUDDPStrategy,
            stock.DeepSpeedStrategy: self.ours.NPUDeepSpeedStrategy,
            stock.FSDPStrategy: self.ours.NPUFSDPStrategy,
            stock.ModelParallelStrategy: self.ours.NPUModelParallelStrategy,
            stock.SingleDeviceStrategy: self.ours.SingleNPUStrategy,
        }
        if not self.namespace.for_trainer:
            replacements[stock.DataParallelStrategy] = self.ours.NPUDataParallelStrategy
        return replacements

    @functools.cached_property
    def table(self) -> Table:
        """The patches to this package: five steps of its connector, in order, and some helpers."""
        connector = "_AcceleratorConnector" if self.namespace.for_trainer else "_Connector"
        patches = [
            Patch(self._module, f"{connector}.{method}", wrapper)
            for method, wrapper in (
                ("_check_config_and_set_final_flags", self._read_flags),
                ("_set_parallel_devices_and_init_accelerator", self._choose_accelerator),
                ("_choose_strategy", self._choose_strategy),
                ("_check_strategy_and_fallback", self._replace_strategy),
                ("_check_and_init_precision", self._choose_precision),
            )
        ]
        helpers = _HELPERS + (_TRAINER_HELPERS if self.namespace.for_trainer else _FABRIC_HELPERS)
        patches += [Patch(f"{self.namespace.name}.{module}", *rest) for module, *rest in helpers]
        return Table(self.namespace.library, patches)

    @property
    def _module(self) -> str:
        """The name of the module that holds this package's connector."""
        name = "trainer.connectors.accelerator_" if self.namespace.for_trainer else ""
        return f"{self.namespace.name}.{name}connector"

    @property
    def _stock(self) -> ModuleType:
        """The connector's module, which also holds the stock classes that it chooses from."""
        return sys.modules[self._module]

    def _strategy_class(self, flag: Any) -> tuple[Any, dict[str, Any]]:
        """Return the class of a strategy's name or instance, and a name's arguments."""
        if not isinstance(flag, str):
            return type(flag), {}
        if flag not in (registry := self.namespace.strategies):
            return None, {}
        return registry[flag]["strategy"], registry[flag]["init_params"]

    def _asks_for_npu(self, connector: Any) -> bool:
        return self.namespace.is_ours(connector._accelerator_flag)

    def _read_flags(self, stock: Stock, connector: Any, *args: Any, **flags: Any) -> None:
        """Make `auto` or a GPU "npu" where it means that, and refuse our strategies elsewhere."""
        stock(connector, *args, **flags)
        strategy, _ = self._strategy_class(connector._strategy_flag)
        needs_npu = self.namespace.is_ours(connector._strategy_flag)
        if connector._accelerator_flag == "auto" and (needs_npu or self.namespace.auto_means_npu()):
            connector._accelerator_flag = "npu"
        if self.namespace.gpu_means_npu(connector._accelerator_flag):
            connector._accelerator_flag = "npu"
            _move_off_cuda(connector)
        if needs_npu and not self._asks_for_npu(connector):
            raise ValueError(
                f"{strategy.__name__} runs on NPUs, but `accelerator` is"
                f" {connector._accelerator_flag!r}. Pass `accelerator='npu'`."
            )

    def _choose_accelerator(self, stock: Stock, connector: Any) -> None:
        """Attach the process before Lightning counts the devices and looks for other hosts."""
        if self._asks_for_npu(connector):
            _runtime.require()
            # A plug-in of the user's, such as Kubeflow's, has its own idea of what a node is.
            plugin = connector._cluster_environment_flag
            if plugin is None or isinstance(plugin, self._stock.LightningEnvironment):
                cluster.tell_lightning(connector._num_nodes_flag)
            # As with GPUs, a notebook is not made to start processes unless it asks to.
            left_open = connector._devices_flag == connector._strategy_flag == "auto"
            if left_open and self._stock._IS_INTERACTIVE:
                connector._devices_flag = 1
        stock(connector)

    def _choose_strategy(self, stock: Stock, connector: Any) -> Any:
        """Resolve `strategy="auto"` on one NPU, for which Lightning would take the CPU."""
        devices = connector._parallel_devices
        if self._asks_for_npu(connector) and len(devices) == connector._num_nodes_flag == 1:
            return self.ours.SingleNPUStrategy(devices[0])
        return stock(connector)

    def _replace_strategy(self, stock: Stock, connector: Any) -> None:
        if self._asks_for_npu(connector):
            connector._strategy_flag = self._for_npu(connector._strategy_flag, connector)
        stock(connector)

    def _for_npu(self, flag: Any, connector: Any) -> Any:
        """Return what takes the place of a strategy's name or instance on NPUs.

        A stock strategy becomes our subclass of it, and a user's subclass is combined with that. An
        instance changes its class, so that the user's reference to it stays good. A strategy that
        derives only from the abstract classes is left as it is.
        """
        chosen, arguments = self._strategy_class(flag)
        if not isinstance(chosen, type):
            return flag
        stock = sys.modules[f"{self.namespace.name}.strategies"]
        prefix = f"{self.namespace.name}."
        base = next((c for c in chosen.__mro__ if c.__module__.startswith(prefix)), stock.Strategy)
        is_self_made = base in (stock.Strategy, stock.ParallelStrategy)
        if is_self_made or derives_from_ours(chosen):
            return flag
        if (ours := self._replacements.get(base)) is None:
            names = sorted(n for n in connector._registered_strategies if n.startswith("npu_"))
            raise ValueError(
                f"{base.__name__} does not run on NPUs. Use `devices=1`, or one of these as"
                f" `strategy`: {', '.join(names)}."
            )
        if chosen is not base:
            ours = subclasses.combine(chosen, ours)
        if not isinstance(flag, str):
            flag.__class__ = ours
            return flag
        is_single = ours is self.ours.SingleNPUStrategy
        return ours(connector._parallel_devices[0]) if is_single else ours(**arguments)

    def _choose_precision(self, stock: Stock, connector: Any) -> Any:
        """Return a plug-in that autocasts on the NPU, where the stock one would on CUDA."""
        if not self._asks_for_npu(connector):
            return stock(connector)
        if self.namespace.for_trainer:
            name, plugin = connector._precision_flag, connector._precision_plugin_flag
        else:
            name, plugin = connector._precision_input, connector._precision_instance
        _check_precision(name, plugin, self._stock)
        if plugin is None and isinstance(connector.strategy, self.ours.NPUFSDPStrategy):
            plugin = self.ours.NPUFSDPPrecision(name)
        is_model_parallel = isinstance(connector.strategy, self.ours.NPUModelParallelStrategy)
        if plugin is None and is_model_parallel and name == "16-mixed":
            raise ValueError(
                "ModelParallelStrategy has no gradient scaler, so it cannot use"
                " `precision='16-mixed'`. Use 'bf16-mixed'."
            )
        casts_by_itself = isinstance(connector.strategy, self._stock.DeepSpeedStrategy)
        if plugin is None and name in ("16-mixed", "bf16-mixed") and not casts_by_itself:
            plugin = self.ours.NPUMixedPrecision(name)
        self._stock.rank_zero_info(f"NPU available: True, used: True, {_runtime.describe()}")
        return stock(connector) if plugin is None else plugin


def _move_off_cuda(connector: Any) -> None:
    """Under `transfer_to_npu`, rename the devices that the user has given to a strategy."""

    def renamed(device: torch.device) -> torch.device:
        return torch.device(transfer_to_npu.translate(str(device)))

    # The strategy has the same list.
    connector._parallel_devices[:] = map(renamed, connector._parallel_devices)
    if hasattr(strategy := connector._strategy_flag, "_root_device"):
        strategy._root_device = renamed(strategy._root_device)


def _check_precision(name: str, plugin: Any, stock: ModuleType) -> None:
    """Refuse a precision or a plug-in that NPUs would not honour."""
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
    if device != "npu" and not (device == "cuda" and cuda_amp.is_in_force()):
        raise ValueError(
            f"The precision plug-in autocasts on {device!r}, so NPUs would compute in"
            f" float32. Leave it out and pass `precision={plugin.precision!r}`."
        )


def _collect_rng_states(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Add the NPUs' generators to the states that Lightning saves, if the device has started."""
    states = stock(*args, **kwargs)
    if _runtime.is_started():
        states["torch.npu"] = npu().get_rng_state_all()
    return states


def _set_rng_states(stock: Stock, states: dict[str, Any]) -> None:
    stock(states)
    if "torch.npu" in states:
        npu().set_rng_state_all(states["torch.npu"])


def _inherit_rng_states(stock: Stock, states: dict[str, Any]) -> None:
    """Give a spawned rank its parent's states, or its seed if the parent started no NPU."""
    _set_rng_states(stock, states)
    if "torch.npu" not in states and hasattr(torch, "npu"):
        npu().manual_seed_all(torch.initial_seed())


def _is_oom_error(stock: Stock, error: BaseException) -> bool:
    # Older releases of torch_npu raise a plain RuntimeError.
    by_text = isinstance(error, RuntimeError) and "NPU out of memory" in str(error)
    return by_text or isinstance(error, torch.OutOfMemoryError) or bool(stock(error))


def _collect_garbage(stock: Stock) -> None:
    stock()
    _runtime.empty_cache()


def _time_finished_work(stock: Stock, monitor: Any, trainer: Any, *rest: Any) -> None:
    """Wait for the NPU before `ThroughputMonitor` reads the clock, as it does for a GPU."""
    if trainer.strategy.root_device.type == "npu":
        npu().synchronize()
    stock(monitor, trainer, *rest)


def _accept_peak_flops(stock: Stock, monitor: Any, trainer: Any, *rest: Any, **named: Any) -> None:
    """Let `ThroughputMonitor` take `available_flops` on NPUs.

    Lightning looks a chip's peak up in a table of GPUs, and lets nobody pass one instead.
    """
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


def _log_other_devices(stock: Stock, trainer: Any) -> None:
    """Keep Lightning from warning of an unused GPU that is the NPU under `transfer_to_npu`."""
    if not (transfer_to_npu.is_imported() and derives_from_ours(type(trainer.accelerator))):
        stock(trainer)


def _check_chip_first(stock: Stock, fabric: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuse a precision that the chip lacks, before Fabric sets up a model."""
    if fabric.device.type == "npu":
        _runtime.check_precision(fabric.strategy.precision.precision, fabric.device)
    return stock(fabric, *args, **kwargs)


# The helpers that know only CUDA, in each module that has imported them by name.
_LAUNCHER = "strategies.launchers.multiprocessing"
_DATA = "trainer.connectors.data_connector"
_HELPERS: list[Any] = [
    ("utilities.seed", "_collect_rng_states", _collect_rng_states),
    ("utilities.seed", "_set_rng_states", _set_rng_states),
    (_LAUNCHER, "_collect_rng_states", _collect_rng_states),
    (_LAUNCHER, "_set_rng_states", _inherit_rng_states),
]
_FABRIC_HELPERS: list[Any] = [
    ("fabric", "Fabric.setup", _check_chip_first),
    ("fabric", "Fabric.setup_module", _check_chip_first),
]
_TRAINER_HELPERS: list[Any] = [
    ("utilities", "CombinedLoader.__iter__", loader_position.note_state_before_pass),
    (_DATA, "DistributedSamplerWrapper.__iter__", loader_position.note_state_before_order),
    ("loops.fetchers", "_DataFetcher.__next__", loader_position.note_state_before_fetch),
    ("trainer.setup", "_log_device_info", _log_other_devices),
    ("tuner.batch_size_scaling", "is_oom_error", _is_oom_error),
    ("tuner.batch_size_scaling", "garbage_collection_cuda", _collect_garbage),
    ("callbacks", "ThroughputMonitor._update", _time_finished_work),
    ("callbacks", "ThroughputMonitor.setup", _accept_peak_flops),
]
