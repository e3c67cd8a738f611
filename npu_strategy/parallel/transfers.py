"""Differentiable scatter and gather between the first device and all the others.

Every device takes part in every transfer, if need be with no bytes. A subset of the devices would
need a communicator of its own, or copies that make the host wait.
"""

import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from npu_strategy import comm
from npu_strategy.parallel.crossing import Gradients, cross
from npu_strategy.parallel.torch_internals import DisableTorchDispatch

# A copy that got behind another thread's collective on one stream, and ahead of it on another,
# would deadlock both.
_ONE_AT_A_TIME = threading.RLock()


class Cut(NamedTuple):
    """How a tensor is divided: `axis` is `blocks` equal runs, and each run is cut into `sizes`.

    With sizes `(2, 1)` and one block, rows 0 and 1 are on the first device and row 2 on the second.
    With two blocks, the first also has rows 3 and 4, and the second row 5. Several blocks arise
    when `[time, batch]` is flattened, or two batches are concatenated.
    """

    devices: tuple[int, ...]
    axis: int
    sizes: tuple[int, ...]
    """One for each device. A device with size 0 has no piece."""
    blocks: int = 1
    is_forced: bool = False
    """A function could not use the cut that came before, so others should follow this one."""
    is_sharded: bool = False
    """The cut comes from a sharded weight, so the tensor should stay in pieces between steps."""

    @property
    def length(self) -> int:
        """The length of the split axis in the whole tensor."""
        return sum(self.sizes) * self.blocks

    @property
    def ranks(self) -> list[int]:
        """The positions in `devices` of those that have a piece."""
        return [rank for rank, size in enumerate(self.sizes) if size]

    @property
    def holders(self) -> Sequence[int]:
        """The devices that have a piece."""
        return [self.devices[rank] for rank in self.ranks] if 0 in self.sizes else self.devices

    def is_like(self, other: "Cut") -> bool:
        """Say whether both cuts put the same rows on the same devices."""
        same_rows = self.sizes == other.sizes and self.blocks == other.blocks
        return same_rows and self.axis == other.axis and self.devices == other.devices

    def along(self, axis: int) -> "Cut":
        """Return the same cut on another axis."""
        if axis == self.axis:
            return self
        return Cut(self.devices, axis, self.sizes, self.blocks, self.is_forced, self.is_sharded)

    def resized(self, sizes: Sequence[int], blocks: int = 1) -> "Cut":
        """Return this cut with other sizes, given for each piece and not for each device."""
        by_rank = dict(zip(self.ranks, sizes, strict=True))
        padded = tuple(by_rank.get(rank, 0) for rank in range(len(self.devices)))
        return Cut(self.devices, self.axis, padded, blocks, self.is_forced, self.is_sharded)


@functools.cache
def npu(index: int) -> torch.device:
    """Return the NPU with this index. Making a `torch.device` each time would be slow."""
    return torch.device("npu", index)


def memory_order(tensor: Tensor) -> list[int]:
    """List the axes from the outermost in memory to the innermost.

    An expanded axis keeps its place, as it does in the result of `empty_like`.
    """
    strides = tensor.stride()
    stored = [axis for axis, step in enumerate(strides) if step]
    in_turn = iter(sorted(stored, key=lambda axis: -strides[axis]))
    return [next(in_turn) if step else axis for axis, step in enumerate(strides)]


@contextmanager
def transferring() -> Iterator[None]:
    """Keep other threads' transfers, dispatch modes and autograd out of a transfer.

    Selective checkpointing counts operators in a dispatch mode, and needs the same count when it
    recomputes. The cache of copies changes how many transfers there are, so they must be hidden.
    """
    with _ONE_AT_A_TIME, DisableTorchDispatch(), torch.no_grad():
        yield


def inverse(order: Sequence[int]) -> list[int]:
    """Return the permutation that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)


def scatter(tensor: Tensor, cut: Cut) -> list[Tensor]:
    """Cut a tensor of the first device into pieces. The first piece may share its memory."""
    with transferring():
        order = [*range(tensor.ndim)] if tensor.is_contiguous() else memory_order(tensor)
        axis, back = order.index(cut.axis), inverse(order)
        blocks = tensor.permute(order).unflatten(axis, (cut.blocks, -1))
        sent = comm.scatter(blocks, cut.devices, cut.sizes, axis + 1)
        pieces = [sent[rank].flatten(axis, axis + 1).permute(back).detach() for rank in cut.ranks]
        if cut.is_sharded and cut.sizes[0]:  # As a view, it would keep all of `tensor` alive.
            pieces[0] = pieces[0].clone()

    def backward(rows: list[Gradients]) -> Gradients:
        gradients = filled([gradient for (gradient,) in rows], cut)
        return [gather(gradients, cut) if gradients else None]

    return [piece for (piece,) in cross([tensor], [[p] for p in pieces], cut.devices, backward)]


def gather(pieces: Sequence[Tensor], cut: Cut, order: Sequence[int] | None = None) -> Tensor:
    """Join pieces into a new tensor on the first device, whose axes lie in memory in `order`."""
    with transferring():
        order = order or range(pieces[0].ndim)
        axis = order.index(cut.axis)
        blocks = [piece.permute(*order).unflatten(axis, (cut.blocks, -1)) for piece in pieces]
        for rank in (rank for rank, size in enumerate(cut.sizes) if not size):
            blocks.insert(rank, _zeros(blocks[0], axis + 1, 0, cut.devices[rank]))
        joined = comm.gather(blocks, axis + 1, cut.devices[0]).contiguous()
        whole = joined.flatten(axis, axis + 1).permute(inverse(order)).detach()
    return attach(whole, pieces, cut)


def attach(whole: Tensor, pieces: Sequence[Tensor], cut: Cut) -> Tensor:
    """Make the gradient of `whole`, which has the values of `pieces`, flow to them."""

    def backward(rows: list[Gradients]) -> Gradients:
        [[gradient]] = rows
        if gradient is None:
            return [None] * len(cut.ranks)
        if gradient.is_sparse:
            raise RuntimeError(
                "npu_dp cannot cut a sparse gradient into pieces. Leave out `sparse=True`, or make"
                " the table an `nn.Embedding(sparse=True)`, which is never sharded."
            )
        return scatter(gradient, cut)

    return cross(pieces, [[whole]], cut.devices, backward)[0][0]


def filled(gradients: Gradients, cut: Cut) -> list[Tensor] | None:
    """Put zeros in place of the pieces' missing gradients. Return None if all are missing."""
    like = next((gradient for gradient in gradients if gradient is not None), None)
    if like is None:
        return None
    return [
        _zeros(like, cut.axis, cut.sizes[rank] * cut.blocks, cut.devices[rank]) if g is None else g
        for g, rank in zip(gradients, cut.ranks, strict=True)
    ]


def _zeros(like: Tensor, axis: int, length: int, device: int) -> Tensor:
    """Make zeros on `device`, shaped as `like` but for the length of one axis."""
    shape = (*like.shape[:axis], length, *like.shape[axis + 1 :])
    return torch.zeros(shape, dtype=like.dtype, device=npu(device))
