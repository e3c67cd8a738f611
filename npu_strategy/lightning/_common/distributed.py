"""What the strategies of one process per NPU have in common, in the Trainer and in Fabric."""

import sys
import warnings
from abc import ABC
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from npu_strategy import _runtime, lightning
from npu_strategy._patches import transfer_to_npu
from npu_strategy._runtime import distributed
from npu_strategy.errors import NPUUnavailableError


# An ABC, as Lightning's strategies are, so that a stock instance can be given our class.
class OverHccl(ABC):
    """Comes before a stock multi-process strategy, and makes its process group HCCL's."""

    _namespace: str
    _process_group_backend: str | None
    _timeout: timedelta | None
    root_device: Any

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A spawned rank unpickles its strategy, and constructs no Trainer that would do this.
        lightning.enable(self._namespace)
        getattr(super(), "__setstate__", vars(self).update)(state)

    def setup_environment(self) -> None:
        one_host = getattr(self, "num_nodes", 1) == 1
        distributed.set_hccl_defaults(self._timeout, one_host=one_host)
        if not dist.is_initialized():
            distributed.announce_group(one_host=one_host, device=self.root_device.index)
            _runtime.at_exit(_runtime.Exit.PROCESS_GROUP, _destroy_group)
        super().setup_environment()  # type: ignore[misc]
        _unbind_group()

    def teardown(self) -> None:
        super().teardown()  # type: ignore[misc]
        distributed.unset_hccl_defaults()

    def _setup_distributed(self) -> None:
        # The model-parallel strategies build a mesh before `setup_environment` returns.
        super()._setup_distributed()  # type: ignore[misc]
        _unbind_group()

    def _get_process_group_backend(self) -> str:
        backend = transfer_to_npu.translate(self._process_group_backend or "hccl")
        if "hccl" not in backend:
            raise ValueError(
                f"`process_group_backend={backend!r}` cannot reach NPUs. Leave it out, or use"
                " 'npu:hccl,cpu:gloo' to have collectives on CPU tensors too."
            )
        return backend


def _unbind_group() -> None:
    """Unbind the default process group from the device that Lightning has bound it to.

    A device mesh makes its groups by splitting one that is bound, and HCCL cannot split. This can
    go when the mesh first checks that the backend can:
    https://github.com/pytorch/pytorch/blob/main/torch/distributed/device_mesh.py
    """
    dist.distributed_c10d._get_default_group().bound_device_id = None
    # The accelerator has made the rank's device current, which is all that this asks for.
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")


def _destroy_group() -> None:
    """Destroy the process group at the exit, unless the process has crashed."""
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


@contextmanager
def mesh_on_npus(arguments: dict[str, Any]) -> Iterator[None]:
    """Hide a `device_mesh` shape from Lightning during the block, and then build it on NPUs.

    Lightning would build it on CUDA. This can go when it uses the strategy's own device:
    https://github.com/Lightning-AI/pytorch-lightning/blob/master/src/lightning/pytorch/strategies/fsdp.py
    """
    if not isinstance(shape := arguments.get("device_mesh"), tuple):
        yield
        return
    del arguments["device_mesh"]
    try:
        yield
    finally:
        arguments["device_mesh"] = shape
    arguments["device_mesh"] = dist.device_mesh.init_device_mesh("npu", shape)


def require_deepspeed_on_npus() -> None:
    """Raise unless DeepSpeed has picked the NPU. It picks on import, and moves the model there."""
    from deepspeed.accelerator import get_accelerator

    if (chosen := get_accelerator().device_name()) != "npu":
        raise NPUUnavailableError(
            f"DeepSpeed has chosen {chosen!r} as its device. Set DS_ACCELERATOR=npu, and on the"
            " simulator import it after `npu_strategy.configure`, or set NPU_STRATEGY_CONFIG."
        )
