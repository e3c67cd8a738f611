"""Says whether tensors on two devices have the same bytes, without moving those bytes.

Each device makes a fingerprint of its tensors, and the host compares the two. This is Freivalds'
check: the bytes, as rows of 1,024 signed integers, are multiplied by a random matrix of bytes with
8 columns. The bytes of that product are treated likewise, until one row of 8 sums is left.

No sum exceeds 2**24, so float32 holds each exactly, in any order of addition, and also where a
matrix unit rounds its inputs to 8 bits. The matrices are drawn anew for each comparison. So
whatever the difference is, one round misses it with a probability of at most 2**-64.
"""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from npu_strategy.comm import buffers
from npu_strategy.parallel.torch_internals import DisableTorchDispatch, DisableTorchFunction

_ROW, _SUMS = 1024, 8
# Each round leaves a 32nd of the bytes, so this many are enough for a tensor of 1 TiB.
_ROUNDS = 7
# The bytes are converted to float32 in about this many chunks, whose sizes lie between these.
_CHUNKS, _SMALLEST_CHUNK, _LARGEST_CHUNK = 32, 2**16, 2**24
# A tensor that is not contiguous must be copied first. This many are made ready at a time.
_TENSORS_AT_A_TIME = 32


def are_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[bool]:
    """Say for each pair of tensors whether their bytes are equal. The host waits for both devices.

    Each list lies on one NPU, and the tensors of a pair have one shape and dtype. Each device also
    fingerprints some known bytes. If it gets those wrong, no pair counts as equal.
    """
    noise = bytearray(os.urandom((_ROUNDS * _SUMS + 2) * _ROW))
    with DisableTorchFunction(), DisableTorchDispatch(), torch.no_grad():
        random = torch.frombuffer(noise, dtype=torch.int8)
        sizes = [tensor.nbytes for tensor in first]
        order = sorted((at for at, size in enumerate(sizes) if size), key=lambda at: -sizes[at])
        # Both devices get their work before the host waits for either's result.
        queued = [_on_a_device(tensors, order, random) for tensors in (first, second)]
        ours, theirs = ([found.cpu().tolist() for found in each] for each in queued)
        is_exact = ours[0] == theirs[0] == _of_known_bytes(random).tolist()
    differing = {order[row] for row, sums in enumerate(ours[1]) if sums != theirs[1][row]}
    return [is_exact and at not in differing for at in range(len(first))]


def _on_a_device(tensors: Sequence[Tensor], order: list[int], random: Tensor) -> list[Tensor]:
    """Return the fingerprint of the known bytes, and those of the tensors at these positions."""
    with buffers.on(tensors[0].get_device()):
        random, chosen = random.to(tensors[0].device), [tensors[at] for at in order]
        sizes = [tensor.nbytes for tensor in chosen]
        return [_of_known_bytes(random), _fingerprints(_bytes_of(chosen), sizes, random)]


def _of_known_bytes(random: Tensor) -> Tensor:
    """Fingerprint the last two rows of the random bytes, which belong to no matrix."""
    return _fingerprints([random[-2 * _ROW :]], [2 * _ROW], random)


def _bytes_of(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield the bytes of each tensor's values, in the order in which a transfer sends them."""
    for start in range(0, len(tensors), _TENSORS_AT_A_TIME):
        for plain in buffers.all_plain(tensors[start : start + _TENSORS_AT_A_TIME]):
            # `view(-1)` could leave a tensor of one element with another stride than 1.
            yield plain.as_strided((plain.numel(),), (1,)).view(torch.int8)


def _fingerprints(runs: Iterable[Tensor], sizes: list[int], random: Tensor) -> Tensor:
    """Return a row of sums for each run of bytes.

    Args:
        runs: They come in order of size, the longest first, and none is empty.
        sizes: Their sizes.
        random: The bytes of a matrix for each round.
    """
    matrix = random[: _ROW * _SUMS].view(_ROW, _SUMS).float()
    rows = [-(-size // _ROW) for size in sizes]
    limit = min(max(sum(rows) // _CHUNKS * _ROW, _SMALLEST_CHUNK), _LARGEST_CHUNK)
    sums, start = matrix.new_empty(sum(rows), _SUMS), 0
    for chunk in _chunks(runs, limit, random.new_zeros(_ROW)):
        # Autocast leaves a call with `out` alone.
        torch.mm(chunk.float(), matrix, out=sums[start : start + len(chunk)])
        start += len(chunk)
    unfinished = [count for count in rows if count > 1]
    if not unfinished:
        return sums
    sizes, count = [count * _SUMS * sums.itemsize for count in unfinished], sum(unfinished)
    runs = sums[:count].view(-1).view(torch.int8).split(sizes)
    return torch.cat([_fingerprints(runs, sizes, random[_ROW * _SUMS :]), sums[count:]])


def _chunks(runs: Iterable[Tensor], limit: int, zeros: Tensor) -> Iterator[Tensor]:
    """Yield the runs as rows, at most `limit` bytes at a time. Zeros fill each run's last row."""
    parts: list[Tensor] = []
    size, filling = 0, functools.cache(lambda gap: zeros[:gap])
    for run in runs:
        for part in run.split(limit) if run.nbytes > limit else [run]:
            if size + part.nbytes > limit:
                yield _as_rows(parts)
                parts, size = [], 0
            gap = -part.nbytes % _ROW
            parts += [part, filling(gap)] if gap else [part]
            size += part.nbytes + gap
    if parts:
        yield _as_rows(parts)


def _as_rows(parts: list[Tensor]) -> Tensor:
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(-1, _ROW)
