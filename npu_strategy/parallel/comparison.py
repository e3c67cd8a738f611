"""Says whether tensors on two devices have the same bytes, without moving those bytes.

Each device makes a fingerprint of its tensors, and the host compares the two. This is Freivalds'
check: the bytes, as rows of 1,024 signed integers, are multiplied by a random matrix of bytes with
8 columns. The bytes of that product are treated likewise, until one row of 8 sums is left.

No sum exceeds 2**24, so float32 holds each exactly, in any order of addition, and also where a
matrix unit rounds its inputs to 8 bits. The matrices are drawn anew for each comparison. So
whatever the difference is, one round misses it with a probability of at most 2**-64.
"""

import os
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from npu_strategy.comm import buffers
from npu_strategy.parallel.torch_internals import DisableTorchDispatch, DisableTorchFunction

_ROW, _SUMS = 1024, 8
# Each round leaves a 32nd of the bytes, so this many are enough for a tensor of 1 TiB.
_ROUNDS = 7
# This many bytes are converted to float32 at a time.
_CHUNK_BYTES = 16 * 2**20
# A tensor that is not contiguous must be copied first. This many are made ready at a time.
_TENSORS_AT_A_TIME = 32


def are_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[bool]:
    """Say for each pair of tensors whether their bytes are equal. The host waits for both devices.

    Each list lies on one NPU, and the tensors of a pair have one shape and dtype. Known bytes are
    fingerprinted with them. If a device gets those wrong, no pair counts as equal.
    """
    noise = bytearray(os.urandom((_ROUNDS * _SUMS + 2) * _ROW))
    with DisableTorchFunction(), DisableTorchDispatch(), torch.no_grad():
        random = torch.frombuffer(noise, dtype=torch.int8)
        # Both devices get their work before the host waits for either's result.
        queued = [_with_known_bytes(tensors, random) for tensors in (first, second)]
        ours, theirs = (fingerprints.cpu().tolist() for fingerprints, _ in queued)
        matrices, known = _divide(random)
        [expected] = _fingerprints([known], [known.nbytes], matrices).tolist()
    *rows, row_of_known = queued[0][1]
    is_exact = ours[row_of_known] == theirs[row_of_known] == expected
    return [is_exact and (row is None or ours[row] == theirs[row]) for row in rows]


def _divide(random: Tensor) -> tuple[Tensor, Tensor]:
    """Turn random bytes into a matrix for each round, and two rows to test a device with."""
    return random[: -2 * _ROW].view(_ROUNDS, _ROW, _SUMS).float(), random[-2 * _ROW :]


def _with_known_bytes(tensors: Sequence[Tensor], random: Tensor) -> tuple[Tensor, list[int | None]]:
    """Fingerprint the tensors and then the known bytes.

    Returns:
        The fingerprints, and the row that each tensor has there. An empty tensor has none.
    """
    with buffers.on(tensors[0].get_device()):
        matrices, known = _divide(random.to(tensors[0].device))
        tensors = [*tensors, known]
        sizes = [tensor.nbytes for tensor in tensors]
        order = sorted((at for at, size in enumerate(sizes) if size), key=lambda at: -sizes[at])
        runs = _bytes_of([tensors[at] for at in order])
        fingerprints = _fingerprints(runs, [sizes[at] for at in order], matrices)
    rows = {at: row for row, at in enumerate(order)}
    return fingerprints, list(map(rows.get, range(len(tensors))))


def _bytes_of(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield the bytes of each tensor's values, in the order in which a transfer sends them."""
    for start in range(0, len(tensors), _TENSORS_AT_A_TIME):
        for plain in buffers.all_plain(tensors[start : start + _TENSORS_AT_A_TIME]):
            # `view(-1)` could leave a tensor of one element with another stride than 1.
            yield plain.as_strided((plain.numel(),), (1,)).view(torch.int8)


def _fingerprints(runs: Iterable[Tensor], sizes: list[int], matrices: Tensor) -> Tensor:
    """Return a row of sums for each run of bytes. The runs have these sizes, the longest first."""
    rows = [-(-size // _ROW) for size in sizes]
    sums, start = matrices.new_empty(sum(rows), _SUMS), 0
    for chunk in _chunks(runs, matrices.new_zeros(_ROW, dtype=torch.int8)):
        # Autocast leaves a call with `out` alone.
        torch.mm(chunk.float(), matrices[0], out=sums[start : start + len(chunk)])
        start += len(chunk)
    unfinished = [count for count in rows if count > 1]
    if not unfinished:
        return sums
    sizes, count = [count * _SUMS * sums.itemsize for count in unfinished], sum(unfinished)
    runs = sums[:count].view(-1).view(torch.int8).split(sizes)
    return torch.cat([_fingerprints(runs, sizes, matrices[1:]), sums[count:]])


def _chunks(runs: Iterable[Tensor], zeros: Tensor) -> Iterator[Tensor]:
    """Yield the runs as rows, a chunk at a time. Zeros fill the last row of each run."""
    parts: list[Tensor] = []
    size = 0
    for run in runs:
        for part in run.split(_CHUNK_BYTES) if run.nbytes > _CHUNK_BYTES else [run]:
            if parts and size + part.nbytes > _CHUNK_BYTES:
                yield _as_rows(parts)
                parts, size = [], 0
            gap = -part.nbytes % _ROW
            parts += [part, zeros[:gap]] if gap else [part]
            size += part.nbytes + gap
    yield _as_rows(parts)


def _as_rows(parts: list[Tensor]) -> Tensor:
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(-1, _ROW)
