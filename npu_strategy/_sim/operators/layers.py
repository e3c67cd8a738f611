"""Norms, rotary embeddings, activations, the loss and AdamW. They compute in float32."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu_strategy._sim.operators.limits import advise, require, require_floats

# By rank, the axes of the batch, the heads and the sequence: BNSD, BSND and SBND, or TND.
_ROTARY_LAYOUTS: dict[int, list[Any]] = {4: [(0, 1, 2), (0, 2, 1), (1, 2, 0)], 3: [(None, 1, 0)]}
# The chips have 40 or 48. With more, CANN refuses more calls.
_VECTOR_CORES = 48


def rms_norm(input: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    require_floats(input)
    require(gamma.dtype in (input.dtype, torch.float32), "gamma has the input's dtype or float32")
    require(1 <= input.ndim <= 8, "the input has 1 to 8 axes")
    advise(input.ndim >= 2, "the input has at least 2 axes")
    require(input.shape[-gamma.ndim :] == gamma.shape, "gamma is shaped as the input's last axes")
    x = input.float()
    rstd = (x.square().mean(tuple(range(-gamma.ndim, 0)), keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).to(input.dtype), rstd


def rms_norm_backward(
    dy: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    normal, scaled = input.float() * rstd, dy.float() * gamma
    shared = (scaled * normal).mean(tuple(range(-gamma.ndim, 0)), keepdim=True)
    dx = (scaled - normal * shared) * rstd
    return dx.to(input.dtype), (dy * normal).sum_to_size(gamma.shape)


def _turn(x: Tensor, mode: str) -> Tensor:
    """A quarter turn of each pair."""
    require(
        mode in ("half", "interleave"),
        f"The rotary_mode of npu_rotary_mul should be half or interleave, but got {mode}",
    )
    axis = -2 if mode == "half" else -1
    first, second = x.unflatten(-1, (2, -1) if mode == "half" else (-1, 2)).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def _rotary_sizes(input: Tensor, table: Tensor, mode: str) -> list[tuple[int, int]]:
    """The batch and the heads, in each layout under which Ascend takes such a table."""
    found = []
    for *outer, sequence in _ROTARY_LAYOUTS[input.ndim]:
        whole, given = ([1 if a is None else t.shape[a] for a in outer] for t in (input, table))
        allowed = [[1, 1], [whole[0], 1], whole] if mode == "half" else [[1, 1]]
        if given in allowed and table.shape[sequence] == input.shape[sequence]:
            found.append((whole[0], whole[1]))
    return found


def _is_skipped_as_bnsd(input: Tensor, table: Tensor) -> bool:
    """Whether CANN's tiling for A2 and A3 refuses the call, with error 561002.

    The rule is `CheckBnsdBlockSkip` in ops-transformer's rope_rotate_half_tiling.cpp, and
    https://github.com/modelscope/ms-swift/issues/9329 met it on hardware.
    """
    if input.ndim != 4 or table.shape[:2] != (1, 1) or 1 in input.shape[:3]:
        return False
    batch, heads, sequence, size = input.shape
    if size // 2 * input.itemsize % 32 == 0:
        return batch * heads > 8 * sequence
    return size < 80 and 2 * batch * heads > math.ceil(sequence / _VECTOR_CORES)


def rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    require_floats(input, r1, r2)
    require(input.ndim in (3, 4) and r1.ndim == input.ndim, "all have 3 axes, or all have 4")
    size = input.shape[-1]
    require(size % 2 == 0 and size < 896, "the last axis is even and under 896")
    require(r1.shape == r2.shape and r1.shape[-1] == size, "r1 and r2 match in the last axis")
    turned = _turn(input.float(), rotary_mode)
    sizes = _rotary_sizes(input, r1, rotary_mode)
    if rotary_mode == "half":
        require(sizes, "r1 and r2 broadcast only over the heads, or the batch and the heads")
        require(min(map(max, sizes)) < 1000, "the batch and the heads are each under 1000")
        require(
            not _is_skipped_as_bnsd(input, r1),
            "in the layout BNSD, batch times heads is at most 8 times the sequence, and far less "
            "if half of the last axis is no multiple of 32 bytes; transpose all three to BSND",
        )
    else:
        require(sizes, "to interleave, r1 and r2 broadcast over the batch and the heads")
        require(min(map(math.prod, sizes)) < 1000, "batch times heads is under 1000")
    cos, sin = r1.to(input.dtype), r2.to(input.dtype)
    return (input.float() * cos + turned * sin).to(input.dtype)


def rotary_mul_backward(
    grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half"
) -> tuple[Tensor, ...]:
    if r1.requires_grad or r2.requires_grad:
        fits = any(b * n <= 1024 for b, n in _rotary_sizes(input, r1, rotary_mode))
        require(fits, "for gradients of r1 and r2, batch times heads is at most 1024")
    dy, x = grad.float(), input.float()
    dx = dy * r1.to(input.dtype) - _turn(dy * r2.to(input.dtype), rotary_mode)
    tables = (dy * x).sum_to_size(r1.shape), (dy * _turn(x, rotary_mode)).sum_to_size(r2.shape)
    return tuple(gradient.to(input.dtype) for gradient in (dx, *tables))


def _halves(input: Tensor, dim: int) -> tuple[Tensor, ...]:
    require_floats(input)
    require(-input.ndim <= dim < input.ndim, f"the input has no axis {dim}")
    require(input.numel() and input.shape[dim] % 2 == 0, f"axis {dim} is even, and none is empty")
    return input.float().chunk(2, dim)


def swiglu(input: Tensor, dim: int) -> Tensor:
    advise(input.is_contiguous(), "the input is contiguous")
    gate, value = _halves(input, dim)
    return (functional.silu(gate) * value).to(input.dtype)


def swiglu_backward(grad_output: Tensor, input: Tensor, dim: int) -> Tensor:
    gate, value = _halves(input, dim)
    d_gate = torch.ops.aten.silu_backward(grad_output * value, gate)
    return torch.cat([d_gate, grad_output * functional.silu(gate)], dim).to(input.dtype)


def gelu(input: Tensor, approximate: str) -> Tensor:
    require_floats(input)
    require(input.ndim <= 8, "the input has at most 8 axes")
    require(approximate in ("none", "tanh"), "`approximate` is 'none' or 'tanh'")
    return functional.gelu(input.float(), approximate=approximate).to(input.dtype)


def gelu_backward(grad_output: Tensor, input: Tensor, approximate: str) -> Tensor:
    backward = torch.ops.aten.gelu_backward
    found: Tensor = backward(grad_output.float(), input.float(), approximate=approximate)
    return found.to(input.dtype)


def geglu(input: Tensor, dim: int, approximate: int, activate_left: bool) -> tuple[Tensor, Tensor]:
    require(approximate in (0, 1), "`approximate` is 0 (none) or 1 (tanh)")
    value, gate = _halves(input, dim)[:: -1 if activate_left else 1]
    activated = gelu(gate, "tanh" if approximate else "none")
    return (activated * value).to(input.dtype), activated.to(input.dtype)


def geglu_grad(
    grad_output: Tensor,
    input: Tensor,
    gelu: Tensor,
    dim: int,
    approximate: int,
    activate_left: bool,
) -> Tensor:
    order = -1 if activate_left else 1
    value, gate = _halves(input, dim)[::order]
    d_gate = gelu_backward(grad_output * value, gate, "tanh" if approximate else "none")
    return torch.cat([grad_output.float() * gelu, d_gate][::order], dim).to(input.dtype)


def cross_entropy_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> tuple[Tensor, ...]:
    require_floats(input)
    require(input.ndim == 2 and 0 < len(input) <= 200_000, "the input is [N, C], N up to 200,000")
    require((target.dtype, target.shape) == (torch.int64, input.shape[:1]), "target is int64 [N]")
    require(weight is None or weight.dtype == torch.float32, "weight is float32")
    require(ignore_index < input.shape[1], "`ignore_index` is under C")
    if input.requires_grad:
        require(label_smoothing == 0, "with gradients there is no `label_smoothing`")
        is_plain = reduction != "mean" or (weight is None and ignore_index == -100)
        require(is_plain, "with gradients, 'mean' takes neither `weight` nor `ignore_index`")
    log_prob = input.float().log_softmax(1)
    options: Any = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    if input.is_meta:  # Inside a kernel, torch's own shape function recurses for ever.
        loss = log_prob.new_empty(len(input) if reduction == "none" else 1)
    else:
        loss = functional.cross_entropy(log_prob, target, weight, reduction=reduction, **options)
    nothing = input.new_empty(0)
    return loss.reshape(-1).to(input.dtype), log_prob.to(input.dtype), nothing, nothing


def cross_entropy_loss_backward(
    grad_loss: Tensor,
    log_prob: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    grad_zloss: Tensor | None,
    lse_for_zloss: Tensor | None,
) -> Tensor:
    is_counted = target != ignore_index
    classes = target * is_counted
    shares = is_counted.float() if weight is None else weight[classes].where(is_counted, 0)
    if reduction == "mean":
        shares = torch.where(is_counted, shares / shares.sum(), 0)
    error = log_prob.float().exp().scatter_(1, classes[:, None], -1, reduce="add")
    return (error * (shares * grad_loss)[:, None]).to(grad_loss.dtype)


def apply_adam_w(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    max_grad_norm: Tensor | None,
    amsgrad: bool | None,
    maximize: bool | None,
    out: list[Tensor],
) -> tuple[Tensor, ...]:
    """The powers are those of the step before. `max_grad_norm` is AMSGrad's running maximum."""
    require_floats(grad)
    require(len(out) == 3, "`out` is the weights and the two moments")
    require(all((t.dtype, t.shape) == (grad.dtype, grad.shape) for t in out), "all match `grad`")
    weights, m, v = (tensor.float() for tensor in out)
    gradient = -grad.float() if maximize else grad.float()
    m = beta1 * m + (1 - beta1) * gradient
    v = largest = beta2 * v + (1 - beta2) * gradient.square()
    if amsgrad:
        require(max_grad_norm is not None, "`amsgrad` needs `max_grad_norm`")
        assert max_grad_norm is not None
        largest = torch.maximum(max_grad_norm.float(), v)
    step = m / (1 - beta1_power * beta1) / ((largest / (1 - beta2_power * beta2)).sqrt() + epsilon)
    for tensor, new in zip(out, (weights * (1 - lr * weight_decay) - lr * step, m, v), strict=True):
        tensor.copy_(new)
    return tuple(out)
