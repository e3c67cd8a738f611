"""What the strategies of one process per NPU have in common, in the Trainer and in Fabric."""

import atexit
import functools
import os
import sys
import warnings
from abc import ABC
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from npu_strategy.lightning._patches import patch_utilities
from npu_strategy.runtime.distributed import HCCL_VARIABLES, prepare_hccl

DDP_VARIANTS: dict[str, dict[str, Any]] = {
    f"npu_ddp{launch}{unused}": {"start_method": start_method, **arguments}
    for launch, start_method in (("", "popen"), ("_spawn", "spawn"), ("_notebook", "fork"))
    for unused, arguments in (
        ("", {}),
        ("_find_unused_parameters_true", {"find_unused_parameters": True}),
    )
}


# An ABC, as Lightning's strategies are, so that a stock instance can be given our class.
class OverHccl(ABC):
    """Comes before a stock multi-process strategy, and makes its process group HCCL's."""

    _namespace: str
    _process_group_backend: str | None
    _timeout: timedelta | None
    _variables_set: tuple[str, ...] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A spawned rank gets its strategy ready made, so no connector has done this there.
        patch_utilities(self._namespace)
        getattr(super(), "__setstate__", vars(self).update)(state)

    def setup_environment(self) -> None:
        self._variables_set += tuple(name for name in HCCL_VARIABLES if name not in os.environ)
        self._timeout = prepare_hccl(self._timeout, one_host=getattr(self, "num_nodes", 1) == 1)
        if not dist.is_initialized():
            _destroy_group_at_exit()
        super().setup_environment()  # type: ignore[misc]
        _unbind_group()

    def teardown(self) -> None:
        super().teardown()  # type: ignore[misc]
        # HCCL has read them by now, and a later job would take them for the user's.
        for name in vars(self).pop("_variables_set", ()):
            os.environ.pop(name, None)

    def _setup_distributed(self) -> None:
        # The model-parallel strategies go on to build a mesh before they return to the above.
        super()._setup_distributed()  # type: ignore[misc]
        _unbind_group()

    def _get_process_group_backend(self) -> str:
        backend = self._process_group_backend or "hccl"
        if "hccl" not in backend:
            raise ValueError(
                f"`process_group_backend={backend!r}` cannot reach NPUs. Leave it out, or use"
                " 'npu:hccl,cpu:gloo' to have collectives on CPU tensors too."
            )
        return backend


def _unbind_group() -> None:
    """A mesh makes its groups by splitting one that is bound to a device, and HCCL cannot split."""
    dist.distributed_c10d._get_default_group().bound_device_id = None
    # The accelerator has made the rank's device current, which is all that this asks for.
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")


@functools.cache
def _destroy_group_at_exit() -> None:
    @atexit.register
    def destroy() -> None:
        # Destroying waits for queued collectives, which after a crash may never be answered.
        if dist.is_initialized() and not hasattr(sys, "last_value"):
            dist.destroy_process_group()


def reduce_without_average(stock: Callable[..., Any], value: Any, group: Any, op: Any) -> Any:
    """Reduce in place, with a mean as a sum and a division: HCCL has no average of its own."""
    is_mean = op.lower() in ("mean", "avg") if isinstance(op, str) else op == dist.ReduceOp.AVG
    if not (is_mean and isinstance(value, torch.Tensor) and dist.is_initialized()):
        return stock(value, group, op)
    total = stock(value, group, dist.ReduceOp.SUM)
    return total.copy_(total / dist.get_world_size(group))
