"""Counts the bytes that arrive on a device from another, for our collectives and for a peer's.

Both are counted as the least that the collective must deliver among `n` devices, whatever its
algorithm. For a tensor of `s` bytes that is `(n - 1) s` for a broadcast, a reduction, an all-gather
or a reduce-scatter, and twice that for an all-reduce.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from npu_strategy.comm import transports

# For each of torch's collectives: the argument that is the whole tensor, and how often it travels.
_COLLECTIVES = {
    "allreduce_": (0, 2),
    "broadcast_": (0, 1),
    "allgather_": (0, 1),
    "_allgather_base_": (0, 1),
    "reduce_scatter_": (1, 1),
    "_reduce_scatter_base_": (1, 1),
}


@contextmanager
def moved_by_comm() -> Iterator[list[int]]:
    """Yield a list that gets the bytes of each transfer that `npu_strategy.comm` makes."""
    sizes: list[int] = []
    stock = transports.new_batch
    with mock.patch.object(transports, "new_batch", lambda on: _CountedBatch(stock(on), sizes)):
        yield sizes


@contextmanager
def moved_by_all_ranks(ranks: int | None = None) -> Iterator[list[int]]:
    """Yield a list that gets the bytes of each collective that this rank calls.

    They are counted for a group of `ranks`, which is by default the whole job.
    """
    with _CountedCollectives(ranks or dist.get_world_size()) as counter:
        yield counter.sizes


class _CountedBatch:
    """Stands in for a batch of transfers, and notes the size of each one that is added."""

    def __init__(self, batch: Any, sizes: list[int]) -> None:
        self._batch, self._sizes = batch, sizes
        self._count = len(batch.devices)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)

    def _add(self, name: str, size: int, *arguments: Any) -> None:
        self._sizes.append(size * (self._count - 1))
        getattr(self._batch, name)(*arguments)

    def broadcast(self, *arguments: Any) -> None:
        self._add("broadcast", arguments[2], *arguments)

    def scatter(self, *arguments: Any) -> None:
        self._add("scatter", arguments[3], *arguments)

    def sum(self, *arguments: Any) -> None:
        self._add("sum", arguments[3], *arguments)

    def all_gather(self, *arguments: Any) -> None:
        self._add("all_gather", arguments[2] * self._count, *arguments)

    def reduce_scatter(self, *arguments: Any) -> None:
        self._add("reduce_scatter", arguments[2] * self._count, *arguments)

    def transfer(self, source: int, start: int, target: int, to: int, size: int) -> None:
        self._sizes.append(size if source != target else 0)
        self._batch.transfer(source, start, target, to, size)


class _CountedCollectives(TorchDispatchMode):
    """Notes the size of each collective that one rank calls. An unknown one raises `KeyError`."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self._ranks = ranks
        self.sizes: list[int] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            position, times = _COLLECTIVES[func.overloadpacket.__name__]
            size = sum(tensor.nbytes for tensor in tree_leaves(args[position]))
            self.sizes.append(times * size * (self._ranks - 1))
        return func(*args, **(kwargs or {}))
