"""Fabric's `npu_dp`: one process that drives several NPUs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from .single_device import SavesCpuTensors as OneProcessStrategy
from .upstream import lf


class _BackwardSyncControl(lf.strategies.strategy._BackwardSyncControl):
    """Serves `Fabric.no_backward_sync`."""

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[Any]:
        from npu_strategy.parallel import DataParallel

        return module.no_sync() if enabled and isinstance(module, DataParallel) else nullcontext()


class NPUDataParallelStrategy(OneProcessStrategy, lf.strategies.DataParallelStrategy):
    """Wraps each module in `npu_strategy.DataParallel`, whose options these are."""

    global_rank = local_rank = 0
    world_size = 1
    # The connector sets `_num_nodes` on a strategy that has `num_nodes`.
    num_nodes = _num_nodes = 1
    # An instance of Lightning's own class is turned into this one without a call of `__init__`.
    _verify = _shard = False

    def __init__(self, *, verify: bool = False, shard: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._verify, self._shard = verify, shard

    def _configure_launcher(self) -> None:
        """There is nothing to launch, but this is when Fabric's arguments are all known."""
        self._backward_sync_control = _BackwardSyncControl()
        assert self.cluster_environment is not None
        if self._num_nodes > 1 or self.cluster_environment.world_size() > 1:
            raise ValueError(
                "`npu_dp` drives all its NPUs from one process. For several processes or nodes, use"
                " `strategy='npu_ddp'`."
            )

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:
        """Leave a model that will be sharded on the CPU, since it may not fit on one NPU."""
        if self._shard:
            return self.precision.module_init_context()
        return super().module_init_context(empty_init)

    def module_to_device(self, module: nn.Module) -> None:
        from npu_strategy.parallel import sharding

        if self._shard:
            sharding.shard(module, [device.index for device in self.parallel_devices or ()])
        else:
            super().module_to_device(module)

    def setup_module(self, module: nn.Module) -> Any:
        from npu_strategy.parallel import DataParallel

        return DataParallel(module, self.parallel_devices, verify=self._verify, shard=self._shard)

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return tensor

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        from npu_strategy.parallel import sharding

        state = super().get_module_state_dict(_unwrap(module))
        return sharding.on_host(state) if self._shard else state

    def load_module_state_dict(
        self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True
    ) -> None:
        super().load_module_state_dict(_unwrap(module), state_dict, strict)


def _unwrap(module: nn.Module) -> Any:
    from npu_strategy.parallel import DataParallel

    return module.module if isinstance(module, DataParallel) else module
