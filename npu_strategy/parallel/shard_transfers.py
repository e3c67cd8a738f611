"""A differentiable all-gather of sharded tensors, and the reduce-scatter that is its backward.

Every device sends its own rows to all the others, so nothing passes through the first.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from npu_strategy.comm.shards import all_gather_coalesced, reduce_scatter_coalesced
from npu_strategy.parallel.crossing import Gradients, cross
from npu_strategy.parallel.transfers import Cut, inverse, npu, transferring

Rows = Sequence[Sequence[Tensor]]
"""`rows[rank][position]`: one row for each device, with one tensor for each member of a group."""


class Form(NamedTuple):
    """What a collective must know of a sharded tensor, besides its values."""

    cut: Cut
    shape: torch.Size
    dtype: torch.dtype
    order: Sequence[int]
    """The whole's axes, from the outermost in memory."""

    def is_plain(self) -> bool:
        """Say whether the whole lies in memory as its pieces would, one after another."""
        is_in_order = list(self.order) == sorted(self.order)
        return is_in_order and self.cut.axis == 0 and self.cut.blocks == 1

    def to_rows(self, tensor: Tensor) -> Tensor:
        """View a piece or the whole so that the devices divide its first axis, in one block."""
        if self.is_plain():
            return tensor
        axis = self.order.index(self.cut.axis)
        blocks: Tensor = tensor.permute(*self.order).unflatten(axis, (self.cut.blocks, -1))
        return blocks.movedim(axis + 1, 0)

    def from_rows(self, rows: Tensor) -> Tensor:
        """Undo `to_rows`, for a new tensor."""
        if self.is_plain():
            return rows
        axis = self.order.index(self.cut.axis)
        stored = rows.movedim(0, axis + 1).contiguous().flatten(axis, axis + 1)
        return stored.permute(inverse(self.order)).detach()

    def zeros(self, rank: int, is_whole: bool) -> Tensor:
        """Make zeros on one device, shaped as the whole or as that device's piece."""
        shape = list(self.shape)
        if not is_whole:
            shape[self.cut.axis] = self.cut.sizes[rank] * self.cut.blocks
        return torch.zeros(shape, dtype=self.dtype, device=npu(self.cut.devices[rank]))


def in_rows(forms: Sequence[Form], pieces: Sequence[Sequence[Tensor]]) -> Rows:
    """Sort each member's pieces by device. A device that has no piece gets an empty one."""
    columns = []
    with transferring():
        for form, own in zip(forms, pieces, strict=True):
            column = list(own)
            for rank in (rank for rank, size in enumerate(form.cut.sizes) if not size):
                column.insert(rank, form._replace(dtype=own[0].dtype).zeros(rank, is_whole=False))
            columns.append(column)
    return list(zip(*columns, strict=True))


def gather_values(forms: Sequence[Form], pieces: Rows) -> Rows:
    """Give every device the whole of each member, in memory of its own and outside any graph."""
    with transferring():
        wholes = all_gather_coalesced([list(map(Form.to_rows, forms, row)) for row in pieces])
        return [list(map(Form.from_rows, forms, row)) for row in wholes]


def all_gather(
    forms: Sequence[Form],
    pieces: Rows,
    casts: Rows | None = None,
    on_sum: Callable[[], None] | None = None,
) -> Rows:
    """Give every device the whole of each member. The gradients are summed into the pieces'.

    Args:
        forms: The members, which have one dtype and one list of devices.
        pieces: Their pieces, from `in_rows`.
        casts: The pieces in another dtype, to be sent in their place. The gradients are cast back
            before they are summed, so that the sum is no less exact.
        on_sum: Called each time that the gradients are summed.
    """

    def backward(gradients: list[Gradients]) -> Gradients:
        if on_sum is not None:
            on_sum()
        return _carry(reduce_scatter, forms, gradients, are_whole=True)

    return _attach(pieces, gather_values(forms, casts or pieces), forms, backward)


def reduce_scatter(forms: Sequence[Form], wholes: Rows) -> Rows:
    """Sum each member over the devices, and give each device its piece of the sum."""
    with transferring():
        terms = [list(map(Form.to_rows, forms, row)) for row in wholes]
        sums = reduce_scatter_coalesced(terms, [form.cut.sizes for form in forms])
        pieces = [list(map(Form.from_rows, forms, row)) for row in sums]

    def backward(gradients: list[Gradients]) -> Gradients:
        return _carry(all_gather, forms, gradients, are_whole=False)

    return _attach(wholes, pieces, forms, backward)


def _attach(
    inputs: Rows,
    outputs: Rows,
    forms: Sequence[Form],
    backward: Callable[[list[Gradients]], Gradients],
) -> Rows:
    """Hang `outputs` in the graph under `inputs`, whose gradients `backward` lists row by row."""
    flat = [tensor for row in inputs for tensor in row]
    return cross(flat, outputs, forms[0].cut.devices, backward)


def _carry(
    collective: Callable[[Sequence[Form], Rows], Rows],
    forms: Sequence[Form],
    gradients: list[Gradients],
    are_whole: bool,
) -> Gradients:
    """Pass gradients through a collective, and list the results row by row.

    A member that has a gradient on no device stays out, and gets none.
    """
    used = [at for at in range(len(forms)) if any(row[at] is not None for row in gradients)]
    results: list[Tensor | None] = [None] * (len(forms) * len(gradients))
    if not used:
        return results

    def given(rank: int, at: int) -> Tensor:
        gradient = gradients[rank][at]
        if gradient is None:
            return forms[at].zeros(rank, are_whole)
        return gradient.to(forms[at].dtype)

    rows = [[given(rank, at) for at in used] for rank in range(len(gradients))]
    for rank, row in enumerate(collective([forms[at] for at in used], rows)):
        for at, result in zip(used, row, strict=True):
            results[rank * len(forms) + at] = result
    return results
