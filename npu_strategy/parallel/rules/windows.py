"""Rules for views whose elements overlap, such as the sliding windows of local attention."""

from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from npu_strategy.parallel.placement import Decline
from npu_strategy.parallel.rules import views
from npu_strategy.parallel.rules.call import Call, axes_of
from npu_strategy.parallel.split import Split, make_whole, meta_of, use


class _Run(NamedTuple):
    """Axes that follow one another in memory, in the whole and in each piece, taken as one."""

    length: int
    strides: tuple[int, ...]
    """The whole's stride, and then each piece's."""


def unfold(call: Call) -> Any:
    """Run the method `unfold` along another axis than the split one."""
    x, given = call.input, call.bind("input dimension size step")
    if x.cut.axis in axes_of(given["dimension"], x.ndim):
        raise Decline
    arguments = given["dimension"], given["size"], given["step"]
    meta = meta_of(x).unfold(*arguments)
    return views.view_of(x, [piece.unfold(*arguments) for piece in use(x)], x.cut, meta)


def as_strided(call: Call) -> Any:
    """Run `as_strided`. If the view cannot stay split, it is taken of the gathered memory.

    A gathered copy of the input would not do, since the view may reach beyond the input.
    """
    x = call.input
    with suppress(Decline):
        return _strided_in_pieces(call)
    call.mode.gathering("as_strided", [x])
    make_whole(x)
    raise Decline


def _strided_in_pieces(call: Call) -> Split:
    """Run `as_strided`, if one new axis is the split one and the others stay inside its rows.

    The strides that the caller gives are the whole's. Each is taken as a number of steps along some
    run of the old axes, which a piece then makes with its own stride for that run.
    """
    x, given = call.input, call.bind("input size stride storage_offset")
    size, stride, whole = list(given["size"]), list(given["stride"]), meta_of(x)
    is_plain = len(size) == len(stride) and all(type(n) is int and n > 0 for n in size + stride)
    if not is_plain or given.get("storage_offset") is not None or 0 in whole.stride():
        raise Decline
    new_axes = list(zip(size, stride, strict=True))
    if (split := (x.cut.length, whole.stride(x.cut.axis))) not in new_axes:
        raise Decline
    axis, runs = new_axes.index(split), _runs_within_a_row(x)
    room = {run: run.length - 1 for run in runs}
    strides: list[list[int]] = []  # For each new axis, each piece's stride.
    for position, (length, step) in enumerate(new_axes):
        if position == axis or length == 1:
            strides.append([piece.stride(x.cut.axis) for piece in x.pieces])
            continue
        run = next((run for run in reversed(runs) if step % run.strides[0] == 0), None)
        if run is None:
            raise Decline
        steps = step // run.strides[0]
        room[run] -= steps * (length - 1)
        strides.append([steps * own for own in run.strides[1:]])
    if any(left < 0 for left in room.values()):
        raise Decline
    pieces = [
        piece.as_strided((*size[:axis], piece.shape[x.cut.axis], *size[axis + 1 :]), own)
        for piece, own in zip(use(x), zip(*strides, strict=True), strict=True)
    ]
    return views.view_of(x, pieces, x.cut.along(axis), whole.as_strided(size, stride))


def _runs_within_a_row(x: Split) -> list[_Run]:
    """List the runs that the other axes than the split one form, from the innermost in memory."""
    tensors: list[Tensor] = [meta_of(x), *x.pieces]
    axes = [axis for axis in range(x.ndim) if axis != x.cut.axis and x.shape[axis] > 1]
    runs: list[_Run] = []
    for axis in sorted(axes, key=tensors[0].stride):
        strides = tuple(tensor.stride(axis) for tensor in tensors)
        if runs and strides == tuple(runs[-1].length * inner for inner in runs[-1].strides):
            runs[-1] = _Run(runs[-1].length * x.shape[axis], runs[-1].strides)
        else:
            runs.append(_Run(x.shape[axis], strides))
    return runs
