"""Rules for views and indexing.

Each view is first taken of a meta tensor. That gives one device's strides and errors, and says
whether one device would have copied.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from npu_strategy._tree import tensors_in
from npu_strategy.parallel.placement import Decline
from npu_strategy.parallel.rules import packed
from npu_strategy.parallel.rules.call import Call, axes_of, result
from npu_strategy.parallel.split import (
    Split,
    alias,
    clock,
    dense_meta,
    detached,
    meta_of,
    use,
    wrap,
)
from npu_strategy.parallel.torch_internals import DisableTorchDispatch, is_alias
from npu_strategy.parallel.transfers import Cut, gather

_ALL = slice(None)
_BOUNDS = frozenset({int, type(None)})


def view_of(x: Split, pieces: list[Tensor], cut: Cut, meta: Tensor) -> Split:
    """Wrap views of the pieces of `x` as a view of `x`. `meta` has one device's strides."""
    view: Split = alias(x, pieces, cut, meta)
    if torch.is_grad_enabled():
        view.view_base = x if x.view_base is None else x.view_base
    return view


def _on_meta(call: Call, meta: Tensor | None = None) -> Any:
    """Make the call on meta tensors in place of the split ones, or on `meta` for the first."""
    meta, rest = meta_of(call.input) if meta is None else meta, call.args[1:]
    if not call.kwargs and _are_ints(rest):
        return _remembered(call.func, meta, rest)
    if call.kwargs and tensors_in(call.kwargs):
        raise Decline
    return call.func(meta, *[meta_of(a) if type(a) is Split else a for a in rest], **call.kwargs)


def _are_ints(args: Sequence[Any]) -> bool:
    """Say whether the arguments are ints, or are one tuple of ints."""
    if len(args) == 1 and type(args[0]) in (tuple, torch.Size):
        args = args[0]
    return {int}.issuperset(map(type, args))


@functools.lru_cache(4096)
def _remembered(func: Any, meta: Tensor, args: Any) -> Any:
    """Return `func(meta, *args)`. Wrappers share their metas, so each layer asks the same."""
    with DisableTorchDispatch():
        return func(meta, *args)


def _views_of_pieces(call: Call, x: Split) -> list[Any]:
    """Make the call on each piece. A view launches no kernel, so any device may be current."""
    rest = call.args[1:]
    if not _are_ints(rest) and tensors_in(rest):
        raise Decline
    return [call.func(piece, *rest, **call.kwargs) for piece in use(x)]


def detach(call: Call) -> Any:
    """Run `detach`, whose result shares memory and a version counter with its input."""
    return detached(call.input)


def data(call: Call) -> Any:
    """Read `.data`, which shares memory with its tensor but has a version counter of its own."""
    x = call.input
    found = alias(x, [piece.data for piece in x.pieces], x.cut, meta_of(x))
    found.version_group = next(clock) + 1
    return found


def shaped_like(call: Call, method: str) -> Any:
    """Run `view_as` or a relative as `method`, since it reads only its argument's shape."""
    with call.mode:
        given = call.bind("input other")
        return getattr(given["input"], method)(given["other"].shape)


def broadcast_tensors(call: Call) -> Any:
    """Run `broadcast_tensors` as one `expand` for each argument."""
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in call.args))
    with call.mode:
        return tuple(t if t.shape == shape else t.expand(shape) for t in call.args)


def reshape(call: Call) -> Any:
    """Run a function that changes the shape and keeps the elements in their order.

    In that flat order, a cut is a repeating pattern: a run of elements for each device, once for
    each block. The result stays split if each run is a whole number of rows of one of its axes.
    """
    x, meta = call.input, _on_meta(call)
    if meta is x.whole_meta:
        return x
    if meta.dtype != x.dtype or not meta.numel():
        raise Decline
    if (cut := _cut_of_reshaped(x.cut, x.shape, meta.shape)) is None:
        raise Decline
    shape = list(meta.shape)
    shape[cut.axis] = -1
    if is_alias(meta, meta_of(x)):
        try:
            return view_of(x, [piece.view(*shape) for piece in use(x)], cut, meta)
        except RuntimeError:  # A piece lies in another order than the first.
            raise Decline from None
    if not meta.is_contiguous():
        raise Decline
    copies = [piece.clone(memory_format=torch.contiguous_format) for piece in use(x)]
    return wrap([copy.view(shape) for copy in copies], cut, meta)


@functools.lru_cache(1024)
def _cut_of_reshaped(cut: Cut, old: torch.Size, new: torch.Size) -> Cut | None:
    """Return the cut that leaves each element on its device, or None if `new` has no such cut."""
    blocks, row = math.prod(old[: cut.axis]) * cut.blocks, math.prod(old[cut.axis + 1 :])
    # The new split axis is the first at which the leading axes hold more than all the blocks.
    axis, before = 0, 1
    while before * new[axis] <= blocks:
        axis, before = axis + 1, before * new[axis]
    new_row = math.prod(new[axis + 1 :])
    if blocks % before or any(size * row % new_row for size in cut.sizes):
        return None
    sizes = tuple(size * row // new_row for size in cut.sizes)
    return Cut(cut.devices, axis, sizes, blocks // before, cut.is_forced, cut.is_sharded)


def permute(call: Call) -> Any:
    """Run a function that reorders axes."""
    x, meta = call.input, _on_meta(call)
    axis = _on_meta(call, _probe(x.ndim, x.cut.axis)).shape.index(2)
    return view_of(x, _views_of_pieces(call, x), x.cut.along(axis), meta)


def adjoint(call: Call) -> Any:
    """Run `H` or `mH`, which only transpose a real tensor."""
    if call.input.dtype.is_complex:
        raise Decline
    return permute(call)


@functools.cache
def _probe(ndim: int, split_axis: int) -> Tensor:
    """Make a meta tensor in which only the split axis has length 2, to show where that goes."""
    return dense_meta([1 + (axis == split_axis) for axis in range(ndim)], torch.float32, ())


def expand(call: Call) -> Any:
    """Run `expand` or `broadcast_to`."""
    x, meta = call.input, _on_meta(call)
    axis, shape = x.cut.axis + meta.ndim - x.ndim, list(meta.shape)
    shape[axis] = -1
    return view_of(x, [piece.expand(shape) for piece in use(x)], x.cut.along(axis), meta)


def reinterpret(call: Call) -> Any:
    """Run `view_as_complex` or `view_as_real`, which drops or adds a last axis."""
    x, meta = call.input, _on_meta(call)
    if x.cut.axis >= meta.ndim:
        raise Decline
    return view_of(x, call.run(x, call.placement.copies), x.cut, meta)


def select(call: Call) -> Any:
    """Run `select` or `unbind` along another axis than the split one."""
    x, metas = call.input, _on_meta(call)
    [axis] = axes_of(call.bind("input dim").get("dim", 0), x.ndim)
    if axis == x.cut.axis:
        raise Decline
    cut, results = x.cut.along(x.cut.axis - (axis < x.cut.axis)), _views_of_pieces(call, x)
    if isinstance(metas, Tensor):
        return view_of(x, results, cut, metas)
    return tuple(
        view_of(x, pieces, cut, meta) for meta, *pieces in zip(metas, *results, strict=True)
    )


def narrow(call: Call) -> Any:
    """Run `narrow` as a slice."""
    x, given = call.input, call.bind("input dim start length")
    start, length = given["start"], given["length"]
    if type(start) is not int or type(length) is not int:
        raise Decline
    meta, [axis] = _on_meta(call), axes_of(given["dim"], x.ndim)
    start += x.shape[axis] * (start < 0)
    return _sliced(x, [_ALL] * axis + [slice(start, start + length)], axis, x.cut.axis, meta)


def split(call: Call) -> Any:
    """Run `split`, `chunk` or a relative, whose results follow one another along an axis."""
    x = call.input
    if tensors_in(call.args[1:]):
        raise Decline
    metas = _on_meta(call)
    [axis] = axes_of(call.bind("input sections dim").get("dim", 0), x.ndim)
    if axis != x.cut.axis:
        columns = zip(metas, *_views_of_pieces(call, x), strict=True)
        return tuple(view_of(x, pieces, x.cut, meta) for meta, *pieces in columns)
    ends = itertools.accumulate(meta.shape[axis] for meta in metas)
    return tuple(
        _sliced(x, [_ALL] * axis + [slice(end - meta.shape[axis], end)], axis, axis, meta)
        for meta, end in zip(metas, ends, strict=True)
    )


def _sliced(x: Split, index: list[Any], position: int, axis: int, meta: Tensor) -> Split:
    """Return `x[index]`, for an index of slices, ints and None.

    `index[position]` is the only item that may slice the split axis. `axis` is where the result has
    that axis, and `meta` is the same view of the meta tensor.
    """
    cut, indexes = x.cut.along(axis), [index] * len(x.pieces)
    is_on_split_axis = sum(item is not None for item in index[:position]) == x.cut.axis
    if is_on_split_axis and index[position] != _ALL:
        wanted, block = range(cut.length)[index[position]], sum(cut.sizes)
        sizes = [size for size in cut.sizes if size]
        if len(wanted) < 2:
            raise Decline
        # The slice stays split if there is one block, or if it takes whole blocks.
        if cut.blocks == 1:
            starts = itertools.accumulate(sizes, initial=0)
            local = [_within(wanted, *run) for run in zip(starts, sizes, strict=False)]
            cut = cut.resized([len(rows) for rows in local])
        elif wanted.step == 1 and wanted.start % block == wanted.stop % block == 0:
            local = [range(wanted.start // block * n, wanted.stop // block * n) for n in sizes]
            cut = cut._replace(blocks=len(wanted) // block)
        else:
            raise Decline
        indexes = [
            [*index[:position], slice(r.start, r.stop, r.step), *index[position + 1 :]] if r else []
            for r in local
        ]
    pieces = [piece[tuple(own)] for piece, own in zip(use(x), indexes, strict=True) if own]
    return view_of(x, pieces, cut, meta)


def _within(wanted: range, start: int, size: int) -> range:
    """Return the wanted rows of the piece that begins at `start`, counted from there."""
    first = wanted.start - start
    return range(
        first if first >= 0 else first % wanted.step, min(wanted.stop - start, size), wanted.step
    )


def _is_basic(item: Any) -> bool:
    """Say whether an item of an index gives a view, as an array would not."""
    return item is None or type(item) in (int, slice)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _parse(ndim: int, split_axis: int, given: Any) -> tuple[list[Any], int]:
    """Return an index with an item for every axis, and the position of the split axis's item.

    A mask stands for as many axes as it has. Anything unusual in the index is declined.
    """
    index = list(given) if type(given) is tuple else [given]
    widths = []
    for item in index:
        is_list = type(item) is list and item and all(type(entry) is int for entry in item)
        is_array = is_list or (isinstance(item, Tensor) and item.ndim > 0)
        if not (is_array or _is_basic(item) or item is ...):
            raise Decline
        widths.append(0 if item is None or item is ... else item.ndim if _is_mask(item) else 1)
    ellipses = [position for position, item in enumerate(index) if item is ...] or [len(index)]
    missing, at = ndim - sum(widths), ellipses[0]
    if missing < 0 or len(ellipses) > 1:
        raise Decline
    index[at : at + 1], widths[at : at + 1] = [_ALL] * missing, [1] * missing
    ends = itertools.accumulate(widths)
    return index, next(position for position, end in enumerate(ends) if end > split_axis)


def _kept(items: Sequence[Any]) -> int:
    """Count the axes that these items of an index leave in the result, arrays aside."""
    return sum(item is None or type(item) is slice for item in items)


def _key_of_basic(index: Any) -> tuple[Any, ...] | None:
    """Return an index of ints, slices of ints, None and `...` in a form that can be hashed."""
    key = []
    for item in index if type(index) is tuple else (index,):
        if type(item) is slice:
            item = item.start, item.stop, item.step
            if not _BOUNDS.issuperset(map(type, item)):
                return None
        elif item is not ... and type(item) not in _BOUNDS:
            return None
        key.append(item)
    return tuple(key)


@functools.lru_cache(4096)
def _plan_of_slice(meta: Tensor, cut: Cut, key: tuple[Any, ...]) -> tuple[Cut, Tensor] | None:
    """Return the cut and the meta tensor of a view that keeps all of the split axis, or None."""
    given = tuple(slice(*item) if type(item) is tuple else item for item in key)
    index, position = _parse(meta.ndim, cut.axis, given)
    if index[position] != _ALL:
        return None
    with DisableTorchDispatch():
        return cut.along(_kept(index[:position])), meta[tuple(index)]


def getitem(call: Call) -> Any:
    """Run `x[index]`.

    Five forms need no gather: slices and ints; arrays on other axes than the split one; a mask that
    begins at the split axis; rows that stay on their devices; and `x[rows, columns]`.
    """
    x, given = call.input, call.bind("input index")["index"]
    if (key := _key_of_basic(given)) and (plan := _plan_of_slice(meta_of(x), x.cut, key)):
        return view_of(x, [piece[given] for piece in use(x)], *plan)
    index, position = _parse(x.ndim, x.cut.axis, given)
    item, axis = index[position], _kept(index[:position])
    arrays = [at for at, each in enumerate(index) if not _is_basic(each)]
    if not arrays and type(item) is slice:
        return _sliced(x, index, position, axis, meta_of(x)[tuple(index)])
    if type(item) is slice and item == _ALL:
        results = replace(call, args=(x, tuple(index))).run(x, call.placement.copies)
        # The arrays' axes take their place if they are neighbours, and otherwise go first.
        is_behind = position < arrays[0] and not _kept(index[arrays[0] : arrays[-1]])
        return result(results, x, axis if is_behind else results[0].ndim - _kept(index[position:]))
    if x.cut.blocks == 1 and arrays == [position] and _is_mask(item):
        return _masked(call, x, index, position)
    if arrays == [0] and isinstance(item, Tensor) and all(each == _ALL for each in index[1:]):
        return packed.rows_in_turn(x, item)
    if x.cut.blocks == 1 and len(arrays) > 1 and arrays == [*range(len(arrays))] and position == 0:
        return _picked(call, x, index)
    raise Decline


def _masked(call: Call, x: Split, index: list[Any], position: int) -> Tensor:
    """Run `x[mask]`. Each device keeps its selected rows, so the cut depends on the values."""
    mask, axis = index[position], _kept(index[:position])
    if sum(item is not None for item in index[:position]) != x.cut.axis:
        raise Decline
    masks = call.placement.pieces(mask, x.cut.along(0))
    before, after = index[:position], index[position + 1 :]
    results = [piece[(*before, own, *after)] for piece, own in zip(use(x), masks, strict=True)]
    cut = x.cut.along(axis).resized([piece.shape[axis] for piece in results])
    if cut.length < 2:
        raise Decline
    masked: Tensor = wrap([piece for piece in results if piece.shape[axis]], cut)
    return masked


def _picked(call: Call, x: Split, index: list[Any]) -> Tensor:
    """Run `x[rows, columns]`. Every device picks every entry, and its owner's pick is kept."""
    rows = index[0]
    if not isinstance(rows, Tensor) or any(map(_is_mask, index)):
        raise Decline
    with call.mode:  # This also checks the bounds, and counts negative rows from the start.
        rows = torch.arange(x.shape[0], device=x.device)[rows]
    sizes = [size for size in x.cut.sizes if size]
    starts = list(itertools.accumulate(sizes, initial=0))
    placed = replace(call, func=lambda *row: row, args=(x, rows, *index[1:]))
    picks = [
        piece[((own - start).clamp(0, len(piece) - 1), *rest)][None]
        for (piece, own, *rest), start in zip(
            placed.run(x, call.placement.copies), starts, strict=False
        )
    ]
    chosen, *others = gather(picks, x.cut.resized([1] * len(picks))).unbind()
    rows = rows.view(*rows.shape, *[1] * _kept(index))
    for pick, start in zip(others, starts[1:], strict=False):
        chosen = torch.where(rows >= start, pick, chosen)
    return chosen if others else chosen.clone()


def setitem(call: Call) -> None:
    """Run `x[index] = value` as `fill_`, `copy_` or a masked write, which have rules."""
    x, (_, given, value) = call.input, call.args
    index, _ = _parse(x.ndim, x.cut.axis, given)
    is_number = isinstance(value, bool | int | float)
    with call.mode:
        if all(map(_is_basic, index)) and (is_number or isinstance(value, Tensor)):
            target = x[tuple(index)]
            if is_number:
                target.fill_(value)
            elif value.ndim <= target.ndim:
                target.copy_(value)
            else:
                target[...] = value.squeeze(0) if len(value) == 1 else value.expand_as(target)
        elif _is_mask(given) and given.shape == x.shape[: given.ndim]:
            _set_masked(x, given.to(x.device, torch.bool), value)
        else:
            raise Decline


def _set_masked(x: Tensor, mask: Tensor, value: Any) -> None:
    """Run `x[mask] = value`, for a number, one row for all, or a row for each that is selected."""
    row = x.shape[mask.ndim :]
    spread = mask.view(*mask.shape, *[1] * len(row))
    if isinstance(value, bool | int | float):
        x.masked_fill_(spread, value)
    elif not isinstance(value, Tensor) or (value.dtype, value.device) != (x.dtype, x.device):
        raise Decline
    elif value.shape == row:
        x.copy_(torch.where(spread, value, x))
    elif value.shape[1:] == row and value.shape[:1] == (int(mask.sum()),):
        x.masked_scatter_(spread, value)
    else:
        raise Decline
