"""Rules for mixtures of experts.

Such a layer sorts the whole batch's tokens by expert, which no cut survives. There are two ways to
share its work all the same:

- Tokens do not meet inside the layer. So where we can see the layer as a whole, each device sorts
  and multiplies its own tokens, and nothing is gathered: see `for_each_token`.
- Otherwise the sorted rows are cut anew: by `routing.py` if Ascend's operators sort them, or else
  by the grouped products, once the first device has sorted them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from npu_strategy.parallel import shard_transfers
from npu_strategy.parallel.placement import Decline, even_sizes
from npu_strategy.parallel.rules.call import Call, for_each_piece, result
from npu_strategy.parallel.split import Split, use, wrap
from npu_strategy.parallel.transfers import Cut

# The values of `npu_grouped_matmul`'s `group_type`, which says what the groups share out.
_BY_ROWS, _BY_SUMMED_AXIS = 0, 2
# The values of `split_item` that ask for one result, and that of `group_list_type` for counts.
_ONE_RESULT, _COUNTS = (2, 3), 1
_PLAIN = {"x", "weight", "bias", "group_list", "split_item", "group_type", "group_list_type"}


def for_each_token(
    tokens: Tensor, routing: Sequence[Tensor], weights: Sequence[Tensor], layer: Callable[..., Any]
) -> Any:
    """Return `layer(tokens, routing, weights)`, as one torch function that has a rule.

    Args:
        tokens: One row for each token.
        routing: Tensors that also have one row for each token, such as its chosen experts.
        weights: All the other tensors that the layer reads.
        layer: Returns a new tensor in which each row depends on that token alone. It must draw no
            random numbers, and write to none of its arguments.
    """
    if has_torch_function(tensors := (tokens, *routing, *weights)):
        return handle_torch_function(for_each_token, tensors, tokens, routing, weights, layer)
    return layer(tokens, routing, weights)


def own_tokens(call: Call) -> Any:
    """Run `for_each_token` on each device's tokens, with copies of the weights."""
    tokens, routing, weights, layer = call.args
    x = call.split(tokens, [0])
    routings = zip(*(call.placement.pieces(each, x.cut) for each in routing), strict=True)
    copies = zip(*(call.placement.copies(each, x.cut) for each in weights), strict=True)
    return result(for_each_piece(x.cut, layer, [use(x), routings, copies]), x)


def grouped_mm(call: Call) -> Any:
    """Run torch's grouped product, in the form that gives each group of rows its own matrix."""
    given = call.bind("input mat2 offs bias out_dtype")
    rows, matrices, ends = given["input"], given["mat2"], given.get("offs")
    if (rows.ndim, matrices.ndim) != (2, 3) or ends is None or given.get("bias") is not None:
        raise Decline
    x = _in_one_block(call, rows)
    columns = [use(x), call.placement.copies(matrices, x.cut), _own_ends(call, x, ends)]
    dtype = given.get("out_dtype")
    return wrap(for_each_piece(x.cut, lambda *row: call.func(*row, None, dtype), columns), x.cut)


def npu_grouped_matmul(call: Call) -> Any:
    """Run Ascend's grouped product, for one tensor of rows and unquantised weights."""
    given = {name: value for name, value in call.bind("x weight").items() if value is not None}
    is_plain = given.keys() <= _PLAIN and isinstance(given.get("group_list"), Tensor)
    is_plain &= given.get("group_type") in (_BY_ROWS, _BY_SUMMED_AXIS)
    is_plain &= given.get("split_item") in _ONE_RESULT
    if not is_plain or [rows.ndim for rows in given["x"]] != [2]:
        raise Decline
    if (kind := given.pop("group_list_type", 0)) not in (0, _COUNTS):
        raise Decline
    groups = given.pop("group_list")
    with call.mode:
        ends = groups.cumsum(0) if kind == _COUNTS else groups
    if given["group_type"] == _BY_SUMMED_AXIS:
        return [_by_summed_axis(call, ends, **given)]
    x = _in_one_block(call, given.pop("x")[0])

    def multiply(rows: Tensor, own_ends: Tensor, weight: list[Tensor], **options: Any) -> Any:
        return call.func([rows], weight, group_list=own_ends, **options)

    own = replace(call, func=multiply, args=(x, ends, given.pop("weight")), kwargs=given)
    results = own.run_columns(x.cut, [use(x), _own_ends(call, x, ends)], call.placement.copies)
    return [wrap([product for (product,) in results], x.cut)]


def _by_summed_axis(
    call: Call, ends: Tensor, x: list[Tensor], weight: list[Tensor], **options: Any
) -> Split:
    """Make the experts' weights' gradient, `x.T @ gradient` for each group of rows."""
    if [each.ndim for each in weight] != [2] or "bias" in options or len(ends) < 2:
        raise Decline
    right = _in_one_block(call, weight[0])
    if min(right.cut.sizes) < 2 or x[0].shape[1] != right.shape[0]:
        raise Decline

    def multiply(left: Tensor, right: Tensor, own_ends: Tensor) -> Any:
        # CANN wants the left operand transposed in memory, and the right one not.
        operands = [left.T.contiguous().T], [right.contiguous()]
        return call.func(*operands, group_list=own_ends, **options)[0]

    lefts = call.placement.pieces(x[0], right.cut.along(1))
    terms = for_each_piece(right.cut, multiply, [lefts, use(right), _own_ends(call, right, ends)])
    return summed(terms, right.cut.devices)


def summed(terms: Sequence[Tensor], devices: tuple[int, ...]) -> Split:
    """Add up one tensor of each device, and leave the sum cut evenly along its first axis."""
    first = terms[0]
    cut = Cut(devices, 0, even_sizes(len(first), len(devices)))
    form = shard_transfers.Form(cut, first.shape, first.dtype, range(first.ndim))
    rows = shard_transfers.reduce_scatter([form], [[term] for term in terms])
    total: Split = wrap([rows[rank][0] for rank in cut.ranks], cut)
    return total


def _in_one_block(call: Call, rows: Tensor) -> Split:
    """Return the rows, cut so that each device has one consecutive run of them."""
    x = call.split(rows, [0])
    return x if x.cut.blocks == 1 else call.placement.split(x, [0])


def _own_ends(call: Call, x: Split, ends: Tensor) -> list[Tensor]:
    """Say for each piece where each group ends among its own rows, without the host reading it."""

    def within(own: Tensor, start: int, size: int) -> Tensor:
        return (own - start).clamp(0, size)

    sizes = [size for size in x.cut.sizes if size]
    columns = [call.placement.copies(ends, x.cut), accumulate(sizes, initial=0), sizes]
    return for_each_piece(x.cut, within, columns)
