"""Rules for products, attention, recurrent layers and normalisation."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_strategy.parallel.placement import Decline
from npu_strategy.parallel.rules import packed
from npu_strategy.parallel.rules.call import Call, for_each_piece, result
from npu_strategy.parallel.rules.elementwise import leader, rows, samples
from npu_strategy.parallel.split import Split, is_sharded, use, wrap
from npu_strategy.parallel.transfers import Cut, gather
from npu_strategy.parallel.writes import renormalises

_Labels = Sequence[Hashable]
RECURRENT = "input hx params has_biases num_layers dropout train bidirectional batch_first"
_each_element, _each_row = rows(0), rows(1)


def _contract(
    call: Call, operands: Sequence[Tensor], labels: Sequence[_Labels], output: _Labels
) -> tuple[list[Any], Cut]:
    """Place the operands of a product. Return their columns, and the cut of the result.

    `labels` names each operand's axes and `output` the result's, as `einsum` would. Only an axis
    that the result keeps can be split, since any other is summed over.
    """
    if any(len(set(own)) != t.ndim for t, own in zip(operands, labels, strict=True)):
        raise Decline
    free = [[axis for axis, label in enumerate(own) if label in output] for own in labels]
    pairs = list(zip(operands, free, strict=True))
    suitable = [t for t, axes in pairs if type(t) is Split and t.cut.axis in axes]
    suitable = [t for t in suitable if not t.cut.is_sharded]  # The batch is cut, and not a weight.
    others = [t for t in operands if not is_sharded(t)] or operands
    chosen = leader(suitable) if suitable else max(others, key=lambda tensor: tensor.ndim)
    position = next(i for i, tensor in enumerate(operands) if tensor is chosen)
    x = call.split(chosen, free[position])
    label = labels[position][x.cut.axis]
    columns = [
        use(x)
        if i == position
        else call.broadcastable(tensor, x.cut, own.index(label) if label in own else -1)
        for i, (tensor, own) in enumerate(zip(operands, labels, strict=True))
    ]
    return columns, x.cut.along(output.index(label))


def linear(call: Call) -> Any:
    """Run `linear` on each device's rows."""
    bias = call.args[2] if len(call.args) > 2 else call.kwargs.get("bias")
    if bias is not None and bias.ndim > 1:  # It may differ from row to row.
        raise Decline
    return _each_row(call)


def matmul(call: Call, broadcasts: bool = False, has_bias: bool = False) -> Any:
    """Run a matrix product.

    Args:
        call: Its operands must be given by position.
        broadcasts: Whether the batch axes of the two matrices may differ, as in `matmul`.
        has_bias: Whether a first argument is added to the product, as in `addmm`.
    """
    operands = call.args[: 2 + has_bias]
    if len(operands) < 2 + has_bias or not all(isinstance(t, Tensor) for t in operands):
        raise Decline
    a, b = operands[-2:]
    if a.ndim < 2 or b.ndim < 1:
        raise Decline
    if not broadcasts and a.shape[:-2] != b.shape[:-2]:
        raise Decline  # The function itself reports this.
    columns = ["column"] if b.ndim > 1 else []
    labels = [[*range(2 - a.ndim, 0), "row", "inner"], [*range(2 - b.ndim, 0), "inner", *columns]]
    output = [*range(2 - max(a.ndim, b.ndim), 0), "row", *columns]
    labels += [output[len(output) - operands[0].ndim :]] * has_bias
    given, cut = _contract(call, [a, b, *operands[:-2]], labels, output)
    return wrap(call.run_columns(cut, given[2:] + given[:2], call.placement.copies), cut)


def einsum(call: Call) -> Any:
    """Run `einsum` whose equation is a string."""
    equation, *operands = call.args
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = list(operands[0])
    if not isinstance(equation, str) or not operands:
        raise Decline
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise Decline
    if not arrow:
        once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        right = "." * ("." in left) + "".join(once)

    def spelled(term: str, unnamed: int) -> _Labels:
        """List a term's labels. The axes of its ellipsis get -1, -2 and so on, from the last."""
        return [
            label for letter in term for label in (range(-unnamed, 0) if letter == "." else letter)
        ]

    unnamed = [t.ndim - len(term.replace(".", "")) for t, term in zip(operands, terms, strict=True)]
    labels = list(map(spelled, terms, unnamed))
    output = spelled(right, max(unnamed))
    if len(operands) == 1:
        return _permuted(call, operands[0], labels[0], output)
    columns, cut = _contract(call, operands, labels, output)
    return wrap(for_each_piece(cut, partial(torch.einsum, equation), columns), cut)


def _permuted(call: Call, x: Tensor, labels: _Labels, output: _Labels) -> Tensor:
    """Run an `einsum` of one operand, if it only reorders axes. Its result is then a view."""
    is_reordering = x.ndim == len(labels) == len(output) == len({*labels} & {*output})
    if type(x) is not Split or not is_reordering:
        raise Decline
    with call.mode:
        return x.permute([labels.index(label) for label in output])


def attention(call: Call) -> Any:
    """Run `scaled_dot_product_attention`, split along the batch or the heads, as a rule."""
    query = call.args[0]
    if packed.is_one_sequence(query):
        with suppress(Decline):
            return packed.attention(call)
    # With grouped queries, the heads of the query and of the key do not pair off one to one.
    own = 3 if call.kwargs.get("enable_gqa") else 2
    x = call.split(query, range(query.ndim - own))
    from_end = x.cut.axis - x.ndim
    results = call.run(x, lambda t, cut: call.broadcastable(t, cut, t.ndim + from_end))
    return result(results, x, results[0].ndim + from_end)


def multi_head_attention(call: Call) -> Any:
    """Run `multi_head_attention_forward`, whose batch is axis 1."""
    options = call.bind("query key value embed_dim_to_check num_heads")
    query, key, value = options["query"], options["key"], options["value"]
    is_static = options["static_k"] is not None or options["static_v"] is not None
    if is_static or any(t.is_nested or t.ndim != 3 for t in (query, key, value)):
        raise Decline
    # `place` knows the masks by their objects, and they are cut in different ways.
    if options["attn_mask"] is not None and options["attn_mask"] is options["key_padding_mask"]:
        raise Decline
    x = call.split(query, [1])
    # The function takes a faster path when these are one object.
    keys = use(x) if key is query else call.placement.pieces(key, x.cut)
    values = keys if value is key else call.placement.pieces(value, x.cut)

    def place(tensor: Tensor, cut: Cut) -> Any:
        if tensor is options["key_padding_mask"]:
            return call.placement.pieces(tensor, cut.along(0))
        if tensor is options["attn_mask"] and tensor.ndim == 3:
            sizes = tuple(size * options["num_heads"] for size in cut.sizes)
            return call.placement.pieces(tensor, cut._replace(axis=0, sizes=sizes))
        return call.placement.copies(tensor, cut)

    results = call.run_columns(x.cut, [use(x), keys, values], place)
    outputs, weights = map(list, zip(*results, strict=True))
    return wrap(outputs, x.cut), None if weights[0] is None else wrap(weights, x.cut.along(0))


def embedding(call: Call) -> Any:
    """Run `embedding` on each device's indices, with a copy of the table."""
    # These change the table, count rows over the whole batch, or are best left with one table.
    if renormalises(call.kwargs) or any(map(call.kwargs.get, ("scale_grad_by_freq", "sparse"))):
        raise Decline
    indices = call.args[0]
    # Splitting a look-up of positions would pass on a cut that does not suit the batch.
    if type(indices) is not Split and indices.shape[:1] not in call.mode.batch_lengths:
        raise Decline
    return _each_element(call)


def one_hot(call: Call) -> Any:
    """Run `one_hot` if the number of classes is given."""
    if call.bind("input num_classes").get("num_classes", -1) == -1:  # The largest value decides.
        raise Decline
    return _each_element(call)


def grid_sample(call: Call) -> Any:
    """Run `grid_sample`, whose grid is cut along the batch as its input is."""
    x = call.split(call.args[0], [0])
    return result(call.run(x, call.placement.pieces), x)


def recurrent(call: Call) -> Any:
    """Run `torch.lstm` or a relative, as `nn.RNNBase` calls it for a padded batch."""
    given = call.bind(RECURRENT)
    # For a packed sequence, the function has other parameters, and a list of weights comes here.
    if call.kwargs or type(given["has_biases"]) is not bool:
        raise Decline
    x = call.split(given["input"], [0 if given["batch_first"] else 1])
    states = _states(call, x.cut.along(1))
    results = call.run_columns(x.cut, [use(x), states], call.placement.copies)
    output, *last = map(list, zip(*results, strict=True))
    return wrap(output, x.cut), *(wrap(pieces, x.cut.along(1)) for pieces in last)


def recurrent_cell(call: Call) -> Any:
    """Run `torch.lstm_cell` or a relative."""
    if len(call.args) < 2:  # The state was given by name.
        raise Decline
    x = call.split(call.args[0], [0])
    columns = [use(x), _states(call, x.cut)]
    return result(call.run_columns(x.cut, columns, call.placement.copies), x)


def _states(call: Call, cut: Cut) -> Any:
    """Cut a recurrent layer's state, which is one tensor or, for an LSTM, two."""
    state = call.bind("input hx")["hx"]
    if isinstance(state, Tensor):
        return [piece.contiguous() for piece in call.placement.pieces(state, cut)]
    by_state = [[p.contiguous() for p in call.placement.pieces(each, cut)] for each in state]
    return zip(*by_state, strict=True)


def fused_kernel(call: Call) -> Any:
    """Run a `fusion.Kernel` whose rows do not depend on one another.

    An output that sums over the split axis is added up on the first device.
    """
    kernel, *inputs = call.args
    x = leader(inputs)
    from_end = x.cut.axis - x.ndim
    with call.mode:
        axes = kernel._output_axes(inputs, from_end)
    if axes is None:
        raise Decline
    results = call.run_columns(
        x.cut, [], lambda t, cut: call.broadcastable(t, cut, t.ndim + from_end)
    )
    each = x.cut.along(0).resized([1] * len(x.pieces))
    outputs = [
        gather([piece[None] for piece in pieces], each).sum(0, dtype=pieces[0].dtype)
        if axis is None
        else wrap(list(pieces), x.cut.along(pieces[0].ndim + axis))
        for axis, pieces in zip(
            axes, zip(*results, strict=True) if len(axes) > 1 else [results], strict=True
        )
    ]
    return outputs[0] if len(axes) == 1 else tuple(outputs)


def normalised_axes(call: Call) -> int:
    """Count the last axes over which `layer_norm` or `rms_norm` works."""
    return len(call.bind("input normalized_shape")["normalized_shape"])


def padded_axes(call: Call) -> int:
    """Count the last axes of which `pad` changes any. Models often pad the batch by nothing."""
    widths = call.bind("input pad")["pad"]
    changed = [at for at, width in enumerate(widths) if type(width) is not int or width]
    return max(changed, default=-1) // 2 + 1


def instance_norm(call: Call) -> Any:
    """Run `instance_norm`, unless it updates running statistics, which span the batch."""
    if call.kwargs["use_input_stats"] and call.kwargs["running_mean"] is not None:
        raise Decline
    return samples(call)
