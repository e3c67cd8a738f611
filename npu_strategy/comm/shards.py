"""All-gather and reduce-scatter, for tensors whose rows are divided among the devices.

HCCL's two collectives take a part of one length for each device, in the order of the devices'
indices. So a device's pieces are packed into one part, which is padded to the longest. A lone
tensor whose pieces are such parts already travels as it lies.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from npu_strategy import _C, _runtime
from npu_strategy.comm import arguments, buffers, transports
from npu_strategy.comm.layout import aligned, scratch_on
from npu_strategy.comm.reduction import describe

Rows = Sequence[Sequence[Tensor]]
"""``rows[place][tensor]``. Each row lies on an NPU of its own."""


class _Parts:
    """Where each device's piece of each tensor lies, in its whole tensor and in a packed buffer.

    Args:
        devices: The device at each place.
        sizes: ``sizes[place][tensor]``, the pieces' bytes.
    """

    def __init__(self, devices: Sequence[int], sizes: Sequence[Sequence[int]]) -> None:
        self.devices, self.sizes = devices, sizes
        by_tensor = list(zip(*sizes, strict=True))
        self.in_whole = list(zip(*map(_starts, by_tensor), strict=True))
        """``in_whole[place][tensor]``, a piece's offset in its whole tensor."""
        self.is_packed = len(by_tensor) > 1 or len(set(by_tensor[0])) > 1 or _is_unsorted(devices)
        padded = [list(map(aligned, row)) for row in sizes] if self.is_packed else sizes
        self.in_part = list(map(_starts, padded))
        """``in_part[place][tensor]``, a piece's offset in its device's part."""
        self.length = max(map(sum, padded))
        """The bytes of one part."""
        self.has_gaps = any(sum(row) != self.length for row in sizes)
        self.starts = [sorted(devices).index(device) * self.length for device in devices]
        """Where each place's part begins in a buffer that holds them all."""

    def scratch(self, count: int) -> list[Tensor]:
        """Return a buffer on each device that holds `count` parts."""
        return [scratch_on(device, count * self.length) for device in self.devices]

    def within(self, wholes: Sequence[Tensor], place: int) -> list[int]:
        """Return the addresses that the pieces of `place` have in these whole tensors."""
        return [t.data_ptr() + at for t, at in zip(wholes, self.in_whole[place], strict=True)]

    def unpack(
        self, batch: _C.Batch, at: int, part: int, place: int, targets: Sequence[int]
    ) -> None:
        """Add steps that copy the pieces of `place` out of a part, on the device at `at`."""
        places = zip(self.in_part[place], targets, self.sizes[place], strict=True)
        for offset, target, size in places:
            batch.transfer(at, part + offset, at, target, size)


def _starts(sizes: Sequence[int]) -> list[int]:
    """Return where each run begins, if runs of these sizes follow one another."""
    return list(itertools.accumulate(sizes[:-1], initial=0))


def _is_unsorted(devices: Sequence[int]) -> bool:
    return list(devices) != sorted(devices)


@torch.no_grad()
def all_gather_coalesced(pieces: Rows) -> list[list[Tensor]]:
    """Join each tensor's pieces along their first axis, on every device.

    Args:
        pieces: ``pieces[device][tensor]``. They may differ in length, and may be empty.

    Returns:
        ``result[device][tensor]``. Each is contiguous, and has a storage of its own.
    """
    devices = _checked_devices(pieces, "pieces", first_axis=1)
    batch = transports.new_batch(devices)
    sources = [buffers.all_plain(row) for row in pieces]
    parts = _Parts(devices, [[piece.nbytes for piece in row] for row in sources])
    kinds = [
        ((sum(piece.shape[0] for piece in column), *column[0].shape[1:]), column[0].dtype)
        for column in zip(*sources, strict=True)
    ]
    wholes = [buffers.allocate(device, kinds) for device in devices]

    if not (transports.fits_one_call(parts.length) and transports.starts_hccl(devices)):
        for source, target in itertools.product(range(len(devices)), repeat=2):
            starts, ends = buffers.addresses(sources[source]), parts.within(wholes[target], source)
            for start, end, size in zip(starts, ends, parts.sizes[source], strict=True):
                batch.transfer(source, start, target, end, size)
    elif parts.is_packed:
        sent, received = parts.scratch(1), parts.scratch(len(devices))
        for place, row in enumerate(sources):
            offsets, sizes = parts.in_part[place], parts.sizes[place]
            batch.pack(place, sent[place].data_ptr(), offsets, sizes, buffers.addresses(row))
        batch.all_gather(buffers.addresses(sent), buffers.addresses(received), parts.length)
        for at, place in itertools.product(range(len(devices)), repeat=2):
            part = received[at].data_ptr() + parts.starts[place]
            parts.unpack(batch, at, part, place, parts.within(wholes[at], place))
    else:
        batch.all_gather(_lone_addresses(sources), _lone_addresses(wholes), parts.length)
    transports.launch(batch)
    return wholes


@torch.no_grad()
def reduce_scatter_coalesced(tensors: Rows, lengths: Sequence[Sequence[int]]) -> list[list[Tensor]]:
    """Sum each tensor over the devices, and give each device some rows of the sum.

    Args:
        tensors: ``tensors[device][tensor]``, all of one dtype. They are not changed.
        lengths: ``lengths[tensor][device]``, how many rows each device gets.

    Returns:
        ``result[device][tensor]``. Each is contiguous, and has a storage of its own.
    """
    devices = _checked_devices(tensors, "tensors", first_axis=0)
    _check_summands(tensors[0], lengths, len(devices))
    batch, dtype = transports.new_batch(devices), tensors[0][0].dtype
    sources = [buffers.all_plain(row) for row in tensors]
    shapes = [
        [(own[place], *whole.shape[1:]) for whole, own in zip(tensors[0], lengths, strict=True)]
        for place in range(len(devices))
    ]
    parts = _Parts(devices, [[math.prod(s) * dtype.itemsize for s in row] for row in shapes])
    sums = [
        buffers.allocate(device, [(shape, dtype) for shape in row])
        for device, row in zip(devices, shapes, strict=True)
    ]

    is_for_hccl = transports.fits_one_call(parts.length) and transports.uses_hccl(devices)
    summed_as = transports.hccl_sum_type(dtype) if is_for_hccl else None
    if summed_as is None or not transports.starts_hccl(devices):
        _sum_from_copies(parts, sources, sums)
        return sums
    if parts.is_packed:
        sent, received = parts.scratch(len(devices)), parts.scratch(1)
        for at, row in enumerate(sources):
            _pack_all(batch, parts, at, row, sent[at])
        inputs, outputs = buffers.addresses(sent), buffers.addresses(received)
        batch.reduce_scatter(inputs, outputs, parts.length, summed_as)
        for place, row in enumerate(sums):
            parts.unpack(batch, place, outputs[place], place, buffers.addresses(row))
    else:
        inputs, outputs = _lone_addresses(sources), _lone_addresses(sums)
        batch.reduce_scatter(inputs, outputs, parts.length, summed_as)
    transports.launch(batch, hccl=True)
    return sums


def _lone_addresses(rows: Rows) -> list[int]:
    """Return the address of each row's only tensor."""
    return [tensor.data_ptr() for (tensor,) in rows]


def _pack_all(
    batch: _C.Batch, parts: _Parts, at: int, wholes: Sequence[Tensor], buffer: Tensor
) -> None:
    """Add steps that pack one device's whole tensors into a part for each device."""
    # Garbage in the gaps would be summed too, and could set the chip's overflow flag.
    if parts.has_gaps:
        batch.zero(at, buffer.data_ptr(), buffer.nbytes)
    for place, start in enumerate(parts.starts):
        offsets, sizes = parts.in_part[place], parts.sizes[place]
        batch.pack(at, buffer.data_ptr() + start, offsets, sizes, parts.within(wholes, place))


def _sum_from_copies(parts: _Parts, sources: Rows, sums: Rows) -> None:
    """Fill `sums` without HCCL. In each round, a device gets its rows from one other device."""
    count = len(parts.devices)
    received = [
        buffers.allocate(device, buffers.signature(row))
        for device, row in zip(parts.devices, sums, strict=True)
    ]
    for shift in range(count):
        batch = transports.new_batch(parts.devices)
        for target, row in enumerate(received if shift else sums):
            source = (target + shift) % count
            starts, ends = parts.within(sources[source], target), buffers.addresses(row)
            for start, end, size in zip(starts, ends, parts.sizes[target], strict=True):
                batch.transfer(source, start, target, end, size)
        transports.launch(batch, hccl=False)
        for place in range(count) if shift else ():
            with buffers.on(parts.devices[place]):
                for total, term in zip(sums[place], received[place], strict=True):
                    total.add_(term)


def _checked_devices(rows: Rows, name: str, first_axis: int) -> list[int]:
    """Return each row's device. Raise unless the rows match in dtypes and from `first_axis` on."""
    _runtime.start()
    if len({len(row) for row in rows}) != 1 or not rows[0]:
        raise ValueError(
            f"'{name}' needs rows of one length that are not empty, not {list(map(len, rows))}."
        )
    devices = []
    for place, row in enumerate(rows):
        arguments.check_tensor(row[0], f"{name}[{place}][0]")
        devices.append(row[0].get_device())
        if not buffers.all_dense_on(row, devices[-1]) or devices[-1] in devices[:-1]:
            raise RuntimeError(f"{name}[{place}] must be dense tensors on an NPU of their own.")
        kinds = zip(buffers.signature(row), buffers.signature(rows[0]), strict=True)
        for position, ((shape, dtype), first) in enumerate(kinds):
            if not shape or (shape[first_axis:], dtype) != (first[0][first_axis:], first[1]):
                raise ValueError(
                    f"{name}[{place}][{position}] is {describe((shape, dtype))}, but must have rows"
                    f" like those of {describe(first)}."
                )
    return devices


def _check_summands(wholes: Sequence[Tensor], lengths: Sequence[Sequence[int]], count: int) -> None:
    """Raise unless the tensors have one dtype, and `lengths` divides each among `count` devices."""
    if len(dtypes := {whole.dtype for whole in wholes}) > 1:
        raise ValueError(f"The tensors must have one dtype, not {sorted(map(str, dtypes))}.")
    if len(lengths) != len(wholes):
        raise ValueError(f"There are {len(lengths)} lists of lengths for {len(wholes)} tensors.")
    for whole, own in zip(wholes, lengths, strict=True):
        if len(own) != count or min(own) < 0 or sum(own) != len(whole):
            raise ValueError(
                f"The lengths {list(own)} do not divide {len(whole)} rows among {count} devices."
            )
