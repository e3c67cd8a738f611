"""Runs a layer that has sharded weights, so that its graph keeps no copy of them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu_strategy._tree import map_tensors, tensors_in
from npu_strategy.parallel.placement import Decline
from npu_strategy.parallel.rules.call import Call
from npu_strategy.parallel.split import Split, is_sharded

_CONVOLUTIONS = [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)]

PRODUCTS = frozenset(
    [
        *(getattr(functional, n) for n in ("linear", "multi_head_attention_forward")),
        *(getattr(functional, name) for name in _CONVOLUTIONS),
        *(
            getattr(namespace, name)
            for namespace in (torch, Tensor)
            for name in ("mm", "bmm", "matmul", "addmm", "baddbmm")
        ),
        Tensor.__matmul__,
        torch.einsum,
    ]
)
"""These only read their weights, and autocast casts those to its own dtype before anything else."""


def run_layer(call: Call) -> Any:
    """Apply a `HEAVY` rule, with care for any sharded operands."""
    func, args, kwargs = call.func, call.args, call.kwargs
    operands = tensors_in((args, kwargs))
    if not any(map(is_sharded, operands)):
        return call.rule.apply(call)
    # With one operand `einsum` gives a view. Attention adds up its masks before it casts them.
    is_product = func in PRODUCTS and len(operands) > 1
    is_product &= not any(is_sharded(value) for name, value in kwargs.items() if "mask" in name)
    is_cast = is_product and torch.is_autocast_enabled("npu")
    placer = call.placement.split_operands
    with placer.in_a_layer(torch.get_autocast_dtype("npu") if is_cast else None):
        try:
            return call.rule.apply(call)
        except Decline:
            if not (is_product and call.placement.devices):
                raise

        # A batch of one sample has no cut. Ordinary gathered copies would stay in the graph, and
        # the first device would come to hold the whole model.
        def first_copy(x: Any) -> Any:
            return placer.copies(x, x.cut.devices)[0] if is_sharded(x) else x

        args, kwargs = map_tensors(first_copy, (args, kwargs))
        is_split = any(type(tensor) is Split for tensor in tensors_in((args, kwargs)))
        return call.mode.on_first_device(func, args, kwargs, is_split)
