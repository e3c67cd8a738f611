"""Rules for functions that draw random numbers.

The first device makes every draw, with the shape and strides that one device would have. The
numbers then do not depend on the cut. So code that restores the generator and runs again gets the
same ones, even if it runs outside the step or on whole tensors. Nothing promises that a kernel
which draws for a piece gives a slice of what it would draw for the whole.

A function whose draw cannot be taken apart from its work runs on the first device, by having no
rule (`multinomial`, `alpha_dropout`) or by declining (recurrent layers with dropout).
"""

from typing import Any

import torch
from torch import Tensor

from npu_strategy._tree import tensors_in
from npu_strategy.parallel.placement import Decline
from npu_strategy.parallel.rules import attention_dropout, layers, layouts
from npu_strategy.parallel.rules.call import Call, opened
from npu_strategy.parallel.split import Split, meta_of, use
from npu_strategy.parallel.transfers import scatter


def _blank(x: Split) -> Tensor:
    """Make an uninitialised tensor on the first device, laid out as `x` would be there."""
    return torch.empty_strided(x.shape, meta_of(x).stride(), dtype=x.dtype, device=x.device)


def noise(call: Call) -> Any:
    """Draw for a function that ignores its input's values, such as `randn_like` or `normal_`."""
    x = call.input
    device = call.kwargs.get("device")
    if tensors_in((call.args[1:], call.kwargs)) or call.kwargs.get("requires_grad"):
        raise Decline
    if device is not None and torch.device(device) != x.device:
        raise Decline
    drawn = call.func(_blank(x), *call.args[1:], **call.kwargs)
    pieces = scatter(drawn, x.cut)
    if not call.is_in_place:
        # The first piece is a view, which would keep the whole draw in memory.
        return layouts.in_order([pieces[0].clone(), *pieces[1:]], x.cut, layouts.order_of(drawn))
    for target, piece in zip(use(x), pieces, strict=True):
        target.copy_(piece)
    return x


def dropout(call: Call) -> Any:
    """Apply the dropout to ones on the first device, and send each piece its part of that mask."""
    x, given = call.input, call.bind("input p training")
    rate, is_training = given.get("p"), given.get("training", given.get("train"))
    if not isinstance(rate, int | float) or not 0 <= rate < 1 or not x.dtype.is_floating_point:
        raise Decline
    if not is_training or rate == 0:
        return x
    kept = call.func(_blank(x).fill_(1), *call.args[1:], **call.kwargs) != 0
    masks = scatter(kept, x.cut)
    masks[0] = masks[0].clone()  # Backward saves it, and a view would keep the whole mask.
    multiply = Tensor.mul_ if call.is_in_place else Tensor.mul
    pieces = [
        multiply(piece, mask).mul_(1 / (1 - rate))
        for piece, mask in zip(use(x), masks, strict=True)
    ]
    return x if call.is_in_place else layouts.in_order(pieces, x.cut, layouts.order_of(kept))


def attention(call: Call) -> Any:
    """Split `scaled_dot_product_attention`. With dropout, see `attention_dropout.py`."""
    given = call.bind("query key value attn_mask dropout_p is_causal")
    if not given.get("dropout_p", 0) > 0:
        return layers.attention(call)
    return attention_dropout.scaled_dot_product_attention(call, given)


def multi_head_attention(call: Call) -> Any:
    """Split `multi_head_attention_forward`. With dropout, its calls meet their rules one by one."""
    given = call.bind(
        "query key value embed_dim_to_check num_heads in_proj_weight in_proj_bias bias_k bias_v"
        " add_zero_attn dropout_p"
    )
    if given["training"] and given["dropout_p"] > 0:
        return opened(call)
    return layers.multi_head_attention(call)


def recurrent(call: Call) -> Any:
    """Split `torch.lstm` and its relatives, unless they would draw masks between their layers."""
    given = call.bind(layers.RECURRENT)
    if given["train"] and given["dropout"] > 0 and given["num_layers"] > 1:
        raise Decline
    output, *states = layers.recurrent(call)
    piece = output.pieces[0]
    if output.is_order_in_doubt:
        # A piece of one sample does not show that the kernel's output is time-major.
        is_time_major = output.cut.axis == 0 and piece.stride(0) == piece.stride(1)
        order = [1, 0, 2] if is_time_major else [0, 1, 2]
        output = layouts.in_order(output.pieces, output.cut, order)
    for state in states:
        state.is_order_in_doubt = False  # They are contiguous, and a trial would be dear.
    return output, *states
