"""`npu_strategy.DataParallel`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from npu_strategy import _runtime
from npu_strategy._tree import members, rebuild
from npu_strategy.parallel import sharding
from npu_strategy.parallel.broadcasts import broadcast
from npu_strategy.parallel.engine import Engine

M = TypeVar("M", bound=nn.Module)


class DataParallel(nn.Module, Generic[M]):
    """Shares the work of each call of `module` among NPUs, and returns what one device would have.

    Args:
        module: It is moved to the first device, where the outputs and gradients arrive.
        device_ids: The NPUs to use. All of them by default.
        verify: On the first call, compare each split function with one device, and raise if it
            differs.
        shard: Keep the weights in pieces on all the devices, and with them their gradients and
            the optimizer's state. Pass a module that is on the CPU, so that it need not fit on one.
    """

    def __init__(
        self,
        module: M,
        device_ids: Sequence[int | str | torch.device] | None = None,
        *,
        verify: bool = False,
        shard: bool = False,
    ) -> None:
        super().__init__()
        _runtime.require()
        self.device_ids = _indices(device_ids)
        self._options = {"verify": verify, "shard": shard}
        self._engine = Engine(self.device_ids, verify=verify)
        self.module = sharding.shard(module, self.device_ids) if shard else module.to(self._first)
        self._must_shard = False

    @property
    def _first(self) -> torch.device:
        return torch.device("npu", self.device_ids[0])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Move the arguments to the first device, and call the module with its work shared."""
        if self._must_shard:
            sharding.shard(self.module, self.device_ids)
            self._must_shard = False
        # Dynamo 2.7 takes a moved tensor for the one that it was moved from. This can go with
        # torch 2.7.
        to = torch.compiler.disable(_to) if torch.compiler.is_dynamo_compiling() else _to
        args, kwargs = batch = to((args, kwargs), self._first)
        return self._engine.run(self.module, lambda: self.module(*args, **kwargs), batch)

    def no_sync(self) -> AbstractContextManager[None]:
        """Return a context for the forward and backward pass of each micro-batch but the last.

        The weights are then sent once for all of them, and the gradients are summed once. It
        changes no result, since reading a weight's `grad` makes the sum at once.
        """
        return self._engine.sums.accumulating()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A model that an earlier release saved has further options, which mean nothing now.
        self._engine = Engine(self.device_ids, verify=self._options["verify"])
        # Sharded weights are saved as CPU tensors, and loading them must not need an NPU.
        self._must_shard = self._options.get("shard", False)


def _to(value: Any, device: torch.device) -> Any:
    """Move a batch to `device`. An object that has a `to` moves itself, unless it is a module."""
    if isinstance(value, torch.Tensor) and value.device.type == "npu" and value.device != device:
        return broadcast([value], (value.device.index, device.index))[1][0]
    if isinstance(value, PackedSequence) or (found := members(value)) is None:
        is_movable = hasattr(value, "to") and not isinstance(value, nn.Module)
        return value.to(device) if is_movable else value
    before = dict(found)
    moved = {key: _to(member, device) for key, member in before.items()}
    return value if all(moved[key] is before[key] for key in moved) else rebuild(value, moved)


def _indices(device_ids: Sequence[int | str | torch.device] | None) -> list[int]:
    """Return the indices of the NPUs that `device_ids` names, or raise if one is no NPU."""
    available = list(range(_runtime.device_count()))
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
