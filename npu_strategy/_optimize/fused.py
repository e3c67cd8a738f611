"""What the three kinds of swap share: the node that stands in a region's place."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from npu_strategy._optimize.regions import Region, fake_of
from npu_strategy._optimize.tracing import Tracer
from npu_strategy._split_classes import SPLIT_CLASSES

#: Given a region's real `x` and others, says why the operator cannot take them, if it cannot.
Limit = Callable[..., str | None]


def is_plain(cls: type) -> bool:
    """Whether the fused operators take this class of tensor. They have rules under `npu_dp`."""
    return cls is Tensor or cls is nn.Parameter or cls in SPLIT_CLASSES


def cast(tracer: Tracer, node: fx.Node, dtype: torch.dtype) -> fx.Node:
    return node if fake_of(node).dtype == dtype else tracer.node("to", node, dtype)


def replace(
    tracer: Tracer,
    region: Region,
    what: str,
    operator: str,
    run: Callable[..., Tensor],
    operands: Sequence[fx.Node],
    limit: Limit | None = None,
) -> None:
    """Put `run(*operands)` in the region's place. Call this while inserting before `region.y`.

    If there is a `limit`, or an input is uncertain, each call first looks at the real inputs, and
    takes the region's own steps if they do not fit.
    """
    expected = [
        (at, fake_of(node).dtype, fake_of(node).ndim)
        for at, node in enumerate((region.x, *region.others))
        if node.meta.get("uncertain")
    ]
    is_checked = bool(limit or expected)
    own_steps, count, tensors = region.as_function(), len(operands), 1 + len(region.others)
    dtype, is_contiguous = fake_of(region.y).dtype, fake_of(region.y).is_contiguous()
    swapped = (what, True, operator)

    def misfit(inputs: Sequence[Any]) -> str | None:
        for at, wanted, ndim in expected:
            if not is_plain(type(x := inputs[at])):
                return f"a layer gives it a {type(x).__name__}"
            if x.dtype != wanted or x.ndim != ndim or x.device != tracer_device or 0 in x.shape:
                return "a layer gives it a tensor of another dtype, rank or device, or an empty one"
        return limit(*inputs[:tensors]) if limit else None

    def fused(site: Any, *given: Any) -> Any:
        if is_checked and (why := misfit(given[count:])):
            site.note((what, False, why))
            return own_steps(*given[count:])
        site.note(swapped)
        y = run(*given[:count])
        y = y if y.dtype == dtype else y.to(dtype)
        # The code that follows may take a view that needs this.
        return y.contiguous() if is_contiguous and not y.is_contiguous() else y

    tracer_device = tracer.device
    inputs = region.inputs if is_checked else ()
    node = tracer.graph.call_function(fused, (tracer.site, *operands, *inputs))
    node.meta.update(region.y.meta, step=what)
    region.y.replace_all_uses_with(node)


def same_width(region: Region) -> Limit | None:
    """For an uncertain `x`, the limit that its last axis is the one that was proved."""
    if not region.x.meta.get("uncertain"):
        return None
    width = fake_of(region.x).shape[-1]
    return lambda x, *_: None if x.shape[-1] == width else "a layer gives it another width"
