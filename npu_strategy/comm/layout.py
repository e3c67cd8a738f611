"""How a list of tensors is packed into buckets, each of which travels as one buffer."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from npu_strategy.comm.buffers import Signature, allocate, on

DEFAULT_BUFFER_SIZE = 10 * 2**20
# What CANN asks of every block.
_ALIGNMENT = 64

_T = TypeVar("_T")


class _Run(NamedTuple):
    """Tensors of one shape at a constant pitch, as the arguments of one ``as_strided``."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


@dataclass
class Bucket:
    """Tensors of one dtype. Offsets and sizes are in bytes."""

    dtype: torch.dtype
    members: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    runs: list[_Run] = field(default_factory=list)
    nbytes: int = 0
    has_gaps: bool = False

    @property
    def packed(self) -> bool:
        """Whether the members are copied into one buffer. A lone tensor is sent as it lies."""
        return len(self.members) > 1

    def select(self, items: Sequence[_T]) -> list[_T]:
        """Pick this bucket's members from a list that has an item for each tensor."""
        return list(map(items.__getitem__, self.members))

    def append(self, members: Sequence[int], shape: torch.Size) -> None:
        """Add tensors of one shape, given by their positions, each at an aligned offset."""
        element = self.dtype.itemsize
        size = shape.numel() * element
        start, pitch = aligned(self.nbytes), aligned(size)
        strides = torch.empty(shape, device="meta").stride()
        self.runs.append(
            _Run((len(members), *shape), (pitch // element, *strides), start // element)
        )
        self.members += members
        self.offsets += [start + pitch * position for position in range(len(members))]
        self.sizes += [size] * len(members)
        self.nbytes = self.offsets[-1] + size
        self.has_gaps = sum(self.sizes) != self.nbytes


def aligned(size: int) -> int:
    """Round a number of bytes up to where the next tensor in a buffer may begin."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Layout:
    """Divides tensors of given shapes and dtypes into buckets of up to `buffer_size` bytes.

    Tensors of one shape lie side by side, so that one ``as_strided`` unpacks them all. A tensor
    that is larger than the limit gets a bucket to itself.
    """

    def __init__(self, signature: Signature, buffer_size: int) -> None:
        self.signature = signature
        self.buckets: list[Bucket] = []
        alike: dict[tuple[torch.Size, torch.dtype], list[int]] = {}
        for position, kind in enumerate(signature):
            alike.setdefault(kind, []).append(position)

        filling: dict[torch.dtype, Bucket] = {}
        for (shape, dtype), members in sorted(alike.items(), key=lambda item: item[0][0].numel()):
            pitch = max(aligned(shape.numel() * dtype.itemsize), 1)
            while members:
                bucket = filling.get(dtype)
                if bucket is None or aligned(bucket.nbytes) + pitch > buffer_size:
                    bucket = filling[dtype] = Bucket(dtype)
                    self.buckets.append(bucket)
                room = max((buffer_size - aligned(bucket.nbytes)) // pitch, 1)
                bucket.append(members[:room], shape)
                members = members[room:]

        packed_order = list(itertools.chain.from_iterable(b.members for b in self.buckets))
        self._input_order = sorted(range(len(packed_order)), key=packed_order.__getitem__)
        self.largest_packed = max((b.nbytes for b in self.buckets if b.packed), default=0)

    def allocate(self, device: int) -> list[Tensor]:
        """Return one flat tensor on the device for each bucket."""
        kinds = [((b.nbytes // b.dtype.itemsize,), b.dtype) for b in self.buckets]
        return allocate(device, kinds)

    def unpack(self, flats: Sequence[Tensor]) -> list[Tensor]:
        """Return the tensors, in the order of the signature, sharing the memory of `flats`."""
        if not flats:
            return []
        pieces: list[Tensor] = []
        # Below autograd's view tracking each piece gets its own version counter, so that writing to
        # one does not spoil a graph that has saved another.
        with on(flats[0].get_device()), torch._C._AutoDispatchBelowADInplaceOrView():
            for bucket, flat in zip(self.buckets, flats, strict=True):
                for run in bucket.runs:
                    pieces += flat.as_strided(*run).unbind()
        return list(map(pieces.__getitem__, self._input_order))


layout_of = functools.lru_cache(maxsize=16)(Layout)


def scratch_on(device: int, size: int) -> Tensor:
    return allocate(device, [((size,), torch.uint8)])[0]
