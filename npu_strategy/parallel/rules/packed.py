"""Rules for batches that are packed along one axis, as the patches of all a batch's images are.

Such a tensor is cut into runs of rows with no regard to where an image ends. A model takes each
image's rows as a slice, which lies on one device or on a few neighbours, works on it, and joins the
results again. These rules let all that happen where the rows are.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_strategy.parallel.placement import Decline
from npu_strategy.parallel.rules import layouts
from npu_strategy.parallel.rules.call import Call, for_each_piece, result
from npu_strategy.parallel.split import Split, copy_to_first, use, wrap
from npu_strategy.parallel.transfers import Cut, gather


def follow_one_another(tensors: Sequence[Tensor], axis: int) -> bool:
    """Say whether the tensors are split along `axis`, each from where the one before it ends."""
    cuts = [x.cut for x in tensors if type(x) is Split]
    if len(cuts) < len(tensors):
        return False
    if any((cut.devices, cut.axis, cut.blocks) != (cuts[0].devices, axis, 1) for cut in cuts):
        return False
    # Each device's result must have one dtype, shape and layout, and need a gradient if any does.
    forms = {
        (x.dtype, x.shape[:axis], x.shape[axis + 1 :], x.pieces[0].requires_grad)  # type: ignore[attr-defined]
        for x in tensors
    }
    orders = {tuple(layouts.order_of(x)) for x in tensors}
    ranks = [rank for cut in cuts for rank in cut.ranks]
    return len(forms) == len(orders) == 1 and ranks == sorted(ranks)


def joined(tensors: Sequence[Split], axis: int) -> Split:
    """Concatenate tensors that follow one another. Each device joins the pieces that it has."""
    by_rank: dict[int, list[Tensor]] = defaultdict(list)
    for x in tensors:
        for rank, piece in zip(x.cut.ranks, use(x), strict=True):
            by_rank[rank].append(piece)
    sizes = tuple(map(sum, zip(*(x.cut.sizes for x in tensors), strict=True)))
    cut = tensors[0].cut._replace(sizes=sizes)
    whole: Split = wrap(
        for_each_piece(cut, torch.cat, [by_rank.values(), [axis] * len(sizes)]), cut
    )
    return whole


def is_one_sequence(query: Tensor) -> bool:
    """Say whether a query of attention is a single sample, and is split along its positions."""
    is_by_rows = type(query) is Split and query.cut.axis == query.ndim - 2
    return is_by_rows and math.prod(query.shape[:-3]) == 1


def attention(call: Call) -> Any:
    """Run `scaled_dot_product_attention` for each device's own queries, with all the keys."""
    given = call.bind("query key value attn_mask dropout_p is_causal")
    x, mask = call.input, given.get("attn_mask")
    # A piece would count its positions from its own start.
    if given.get("is_causal") and len(x.pieces) > 1:
        raise Decline
    if mask is given["key"] or mask is given["value"]:
        raise Decline

    def place(tensor: Tensor, cut: Cut) -> Any:
        return call.broadcastable(tensor, cut, tensor.ndim - 2 if tensor is mask else -1)

    results = call.run(x, place)
    return result(results, x, results[0].ndim - 2)


def rows_in_turn(x: Split, rows: Tensor) -> Split:
    """Return `x[rows]`, if those rows are first the first device's, then the second's, and so on.

    Window attention reorders each image's patches so. The host has to read the rows to know.
    """
    is_index = rows.ndim == 1 and rows.dtype in (torch.int32, torch.int64)
    if not is_index or len(rows) < 2 or x.cut.axis != 0 or x.cut.blocks != 1 or x.cut.is_sharded:
        raise Decline
    if rows.device != x.device and not rows.is_cpu:
        raise Decline
    wanted = copy_to_first(rows).to("cpu", torch.int64).contiguous()
    starts = torch.tensor([0, *itertools.accumulate(x.cut.sizes)], device="cpu")
    ranks = torch.bucketize(wanted, starts, right=True) - 1
    if ranks[0] < 0 or ranks[-1] >= len(x.cut.sizes) or (ranks.diff() < 0).any():
        raise Decline
    cut = x.cut._replace(sizes=tuple(ranks.bincount(minlength=len(x.cut.sizes)).tolist()))
    if cut.ranks != x.cut.ranks:  # The work that follows would be left to fewer devices.
        raise Decline
    own = (wanted - starts[ranks]).split([size for size in cut.sizes if size])
    picked: Split = wrap(for_each_piece(cut, Tensor.__getitem__, [use(x), own]), cut)
    return picked


def masked_scatter(call: Call) -> Any:
    """Run `masked_scatter`, which puts images' features among the embeddings of a text.

    Each device takes as long a run of the source as its part of the mask asks for, so the host has
    to read those counts.
    """
    x, given = call.input, call.bind("input mask source")
    mask, source = given["mask"], given["source"]
    is_plain = mask.dtype == torch.bool and source.dtype == x.dtype
    is_plain &= 0 not in (*source.shape, *x.shape)
    if (
        not is_plain
        or x.cut.axis != 0
        or x.cut.blocks != 1
        or not broadcasts_to(mask.shape, x.shape)
    ):
        raise Decline
    if mask.device != x.device or source.device != x.device:
        raise Decline
    masks = call.broadcastable(mask, x.cut, mask.ndim - x.ndim)
    totals = for_each_piece(x.cut, _count, [masks, x.pieces])
    counts = gather(totals, x.cut.resized([1] * len(totals))).tolist()
    if sum(counts) > source.numel():
        raise Decline  # The function itself reports this.

    def on_a_piece(piece: Tensor, own_mask: Tensor, run: Tensor, count: int) -> Any:
        if count:
            return call.func(piece, own_mask, run)
        # This changes no value, but the result needs a gradient if the other pieces do.
        same = torch.where(own_mask, run[0], piece)
        return piece.copy_(same) if call.is_in_place else same

    runs = _runs(call, source, x.cut, counts)
    found = for_each_piece(x.cut, on_a_piece, [use(x), masks, runs, counts])
    return x if call.is_in_place else layouts.in_order(found, x.cut, [*range(x.ndim)])


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Say whether `shape` can be broadcast to `target`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(own in (1, wanted) for own, wanted in pairs)


def _count(mask: Tensor, piece: Tensor) -> Tensor:
    return mask.sum()[None] * (piece.numel() // mask.numel())


def _runs(call: Call, source: Tensor, cut: Cut, counts: list[int]) -> Sequence[Tensor]:
    """Give each piece's device the next so many elements of `source`."""
    if type(source) is Split and (source.cut.axis, source.cut.blocks) == (0, 1):
        is_beside = list(source.cut.holders) == list(cut.holders)
        if is_beside and counts == [piece.numel() for piece in source.pieces]:
            return use(source)
    flat, starts = copy_to_first(source).flatten(), itertools.accumulate(counts, initial=0)
    # A device that takes nothing still gets one element, since a cut has no empty pieces.
    runs = [flat[at : at + n] if n else flat[:1] for at, n in zip(starts, counts, strict=False)]
    return call.placement.pieces(torch.cat(runs), cut.resized([len(run) for run in runs]))
