"""`npu_strategy.DataParallel`."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from npu_strategy import _runtime as runtime
from npu_strategy.parallel._engine import Engine, LossReduction, SplitBatch, forward_call

M = TypeVar("M", bound=nn.Module)


class DataParallel(nn.Module, Generic[M]):
    """Splits each call of `module` over NPUs, and returns what one device would have.

    Args:
        module: It is moved to the first device, where the outputs and gradients arrive.
        device_ids: The NPUs to use. All of them by default.
        loss_reduction: How a scalar loss that `module` returns was reduced, where that cannot be
            read from it: "mean", "sum", or a function that weighs a shard's `(args, kwargs)`.
        split_batch: Replaces the splitting along dimension 0. It gets `(args, kwargs)` and the
            number of devices, and returns up to that many `((args, kwargs), samples)`.
        verify: Compare the first call that has gradients with one device, and raise if it differs.
    """

    def __init__(
        self,
        module: M,
        device_ids: Sequence[int | str | torch.device] | None = None,
        *,
        loss_reduction: LossReduction = None,
        split_batch: SplitBatch = None,
        verify: bool = False,
    ) -> None:
        super().__init__()
        runtime.require()
        self.device_ids = _indices(device_ids)
        self._options: dict[str, Any] = {
            "loss_reduction": loss_reduction,
            "split_batch": split_batch,
            "verify": verify,
        }
        self._engine = self._make_engine()
        self.module = module.to(self._engine.devices[0])

    def _make_engine(self, **options: Any) -> Engine:
        devices = [torch.device("npu", index) for index in self.device_ids]
        return Engine(devices, **self._options, **options)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = forward_call(self.module, "__call__", args, kwargs, move_from_host=True)
        return self._engine.run(call)

    def close(self) -> None:
        """End the threads and free the other devices' weights, as collecting this object does."""
        self._engine.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._engine = self._make_engine()


def _indices(device_ids: Sequence[int | str | torch.device] | None) -> list[int]:
    available = list(range(runtime.device_count()))
    if device_ids is None:
        return available
    indices = []
    for entry in device_ids:
        device = None if isinstance(entry, int) else torch.device(entry)
        index = entry if device is None else device.index if device.type == "npu" else None
        if not isinstance(index, int) or index not in available:
            raise ValueError(f"{entry!r} in `device_ids` is not one of the NPUs {available}.")
        indices.append(index)
    if not indices or len(set(indices)) != len(indices):
        raise ValueError(f"`device_ids={list(device_ids)}` must name at least one NPU, each once.")
    return indices
