"""`scaled_dot_product_attention`, which keeps for backward what it would keep on Ascend.

The CPU's own fused kernel does that without a mask or dropout. The calls that Ascend does not fuse
take the unfused path, by `choose_attention` in csrc/sim/torch/kernel/entry.cpp.
"""

from typing import Any

import torch
from torch import Tensor

from npu_strategy._sim.operators.limits import FLOATS
from npu_strategy._sim.operators.softmax_attention import LANES, Attention, causal, draw_seed

_ARGUMENTS = "Tensor query, Tensor key, Tensor value, Tensor? mask, float scale, float keep"
SCHEMAS = [
    f"attention({_ARGUMENTS}, bool is_causal) -> (Tensor, Tensor, Tensor, int, int)",
    f"attention_backward(Tensor dy, {_ARGUMENTS}, bool is_causal, Tensor output, Tensor top,"
    " Tensor total, int seed, int offset) -> (Tensor, Tensor, Tensor)",
]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    with torch._C.DisableTorchFunction():
        is_plain = attn_mask is None and not dropout_p and _cpu_fuses(query, key, value)
        is_valid = 0 <= dropout_p < 1 and not (is_causal and attn_mask is not None)
        if is_plain or not (is_valid and _is_fused(query, key, value, attn_mask, enable_gqa)):
            stock = torch.ops.aten.scaled_dot_product_attention.default.decompose
            arguments = query, key, value, attn_mask, dropout_p, is_causal
            return stock(*arguments, scale=scale, enable_gqa=enable_gqa)
        # torch_npu inverts the mask too, so each call keeps a copy.
        hidden = None if attn_mask is None else ~_as_ascend_takes(attn_mask, query, key)
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        fused = torch.ops.npu_strategy.attention
        return fused(query, key, value, hidden, scale, 1 - dropout_p, is_causal)[0]


def _cpu_fuses(*tensors: Tensor) -> bool:
    return all(t.stride()[-1:] == (1,) and t.shape[-1] == tensors[0].shape[-1] for t in tensors)


def _is_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, gqa: bool) -> bool:
    """torch_npu's conditions. For a call that is in error, torch has the better message."""
    tensors = query, key, value
    if torch._C._are_functorch_transforms_active() or not torch.backends.cuda.flash_sdp_enabled():
        return False
    if not all(type(t) is Tensor and t.ndim == 4 and t.numel() for t in tensors):
        return False
    if any(
        t.dtype != query.dtype or (t.dtype == torch.float32 and t.shape[3] % 4) for t in tensors
    ):
        return False
    (batch, heads, _, size), key_heads = query.shape, key.shape[1]
    return (
        query.dtype in FLOATS
        and (mask is None or (mask.dtype == torch.bool and 2 <= mask.ndim <= 4))
        and (heads == key_heads or (gqa and heads % key_heads == 0))
        and (batch, size) == (len(key), key.shape[3])
        and key.shape[:3] == value.shape[:3]
        and size <= 512
    )


def _as_ascend_takes(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    whole = (*query.shape[:3], key.shape[2])
    is_taken = mask.shape[-2:] == whole[2:] and mask.shape[:-2] in ((), (1, 1), (whole[0], 1))
    return mask if is_taken else mask.expand(whole)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    keep: float,
    is_causal: bool,
) -> tuple[Any, ...]:
    seed = draw_seed() if keep < 1 else (0, 0)
    hidden = causal(query.shape[2], key.shape[2]) if is_causal else mask
    output, *statistics = Attention(query, key, value, scale, keep, seed, hidden).forward()
    return output.to(query.dtype), *(s.expand(-1, -1, -1, LANES) for s in statistics), *seed


def attention_backward(
    dy: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    keep: float,
    is_causal: bool,
    output: Tensor,
    top: Tensor,
    total: Tensor,
    seed: int,
    offset: int,
) -> tuple[Tensor, ...]:
    hidden = causal(query.shape[2], key.shape[2]) if is_causal else mask
    problem = Attention(query, key, value, scale, keep, (seed, offset), hidden)
    gradients = problem.backward(dy, output, top[..., :1], total[..., :1])
    return tuple(gradient.to(query.dtype) for gradient in gradients)
