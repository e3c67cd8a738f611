"""The cross-entropy of deferred logits, and its gradient, a part of the classes at a time.

With `x` for a token's logits, `w` for the weights of the `C` classes and `s` for the smoothing,

    loss = (1 - s) * w[target] * (logsumexp(x) - x[target]) + s / C * sum(w * (logsumexp(x) - x))

Every term is a sum over the classes or reads one of them. Given `logsumexp(x)`, which is kept, the
gradient of one class needs no other.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from npu_strategy._optimize.loss.deferred import Deferred, formula_of
from npu_strategy._optimize.loss.formula import Formula, narrow
from npu_strategy._optimize.loss.rules import Operand

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """Compute torch's function in parts. Any other call, or a wrong one, is left to torch."""
    formula, is_autocast = formula_of(input), torch.is_autocast_enabled("npu")
    if formula is None or formula.axis != 1 or input.dtype not in FLOATS:
        return NotImplemented
    tokens, classes = (len(input), *input.shape[2:]), input.shape[1:2]
    weight_dtypes = FLOATS if is_autocast else (input.dtype,)
    if not (
        _is_like(target, tokens, (torch.int64,), input.device)
        and (weight is None or _is_like(weight, classes, weight_dtypes, input.device))
        and (size_average, reduce) == (None, None)
        and reduction in ("mean", "sum", "none")
        and 0 <= label_smoothing <= 1
        and can_defer()
    ):
        return NotImplemented

    counts = (target != ignore_index).reshape(-1, 1)
    labels = target.reshape(-1, 1).masked_fill(~counts, 0)
    weight = torch.ones(classes, device=input.device) if weight is None else weight
    weight = weight.to(torch.float32, copy=True)
    # This also refuses a target that is no class.
    shares = weight.gather(0, labels.view(-1)).view(-1, 1).masked_fill(~counts, 0)
    # A copy is free, and lets the program write to its logits before the backward pass.
    logits = input.movedim(1, -1).reshape(-1, *classes).clone()
    arguments = logits, labels, counts, shares, weight, float(label_smoothing)
    losses = _Losses.apply(*arguments)  # type: ignore[no-untyped-call]
    for origin in formula.origins:
        origin.on_loss()
    if reduction == "none":
        loss = losses.view(tokens)
    else:
        loss = losses.sum() / shares.sum() if reduction == "mean" else losses.sum()
    return loss.to(torch.float32 if is_autocast else input.dtype, copy=reduction == "none")


def can_defer() -> bool:
    """Say whether the running code is free of the transforms that our autograd functions lack."""
    return not (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def _is_like(tensor: Any, shape: Any, dtypes: Any, device: torch.device) -> bool:
    return (
        isinstance(tensor, Tensor)
        and (tensor.shape, tensor.device, tensor.requires_grad) == (shape, device, False)
        and tensor.dtype in dtypes
    )


def _locate(labels: Tensor, classes: slice) -> tuple[Tensor, Tensor]:
    """Return each label's column in a part, and whether it lies in that part at all."""
    offsets = labels - classes.start
    columns = offsets.clamp(0, classes.stop - classes.start - 1)
    return columns, columns == offsets


class _Losses(torch.autograd.Function):
    """Each token's loss, as a column in float32.

    `counts` is false for an ignored token, and `shares` is the weight of each token's target.
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: Deferred,
        labels: Tensor,
        counts: Tensor,
        shares: Tensor,
        weight: Tensor,
        smoothing: float,
    ) -> Tensor:
        formula = formula_of(logits)
        assert formula is not None
        chosen, weighted, totals = torch.zeros_like(shares), torch.zeros_like(shares), []
        for classes in formula.parts:
            part = formula.part(classes).float()
            totals.append(part.logsumexp(1, keepdim=True))
            columns, is_here = _locate(labels, classes)
            chosen = torch.where(is_here, part.gather(1, columns), chosen)
            if smoothing:
                weighted += (part * weight[classes]).sum(1, keepdim=True)
            del part
        total = torch.cat(totals, 1).logsumexp(1, keepdim=True)
        losses = shares * (total - chosen)
        if smoothing:
            losses = torch.lerp(losses, (total * weight.sum() - weighted) / len(weight), smoothing)
        ctx.save_for_backward(logits, labels, counts, shares, weight, total)
        ctx.smoothing = smoothing
        return losses.masked_fill(~counts, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        logits, labels, counts, shares, weight, total = ctx.saved_tensors
        gradient = gradient.masked_fill(~counts, 0)
        # The gradient of a token's logits is `softmax * mass`, less `at_target` for its target, and
        # less `spread * weight` for every class.
        at_target = gradient * shares * (1 - ctx.smoothing)
        spread = gradient * (ctx.smoothing / len(weight)) if ctx.smoothing else None
        mass = at_target if spread is None else at_target + spread * weight.sum()
        formula, dtype = formula_of(logits), logits.dtype
        is_batched = torch._C._functorch.is_legacy_batchedtensor(gradient)
        if formula is None or torch.is_grad_enabled() or is_batched or not can_defer():
            found = (logits.float().softmax(1) * mass).scatter_add(1, labels, -at_target)
            found = found if spread is None else found - spread * weight
            return found.to(dtype), None, None, None, None, None

        negated = -at_target

        def compute(classes: slice, part: Tensor) -> Tensor:
            found: Tensor = (part - total).exp_().mul_(mass)
            columns, is_here = _locate(labels, classes)
            found.scatter_add_(1, columns, negated * is_here)
            if spread is not None:
                found.addcmul_(spread, narrow(weight, 0, classes), value=-1)
            return found.to(dtype)

        return _like(logits, formula.then(compute, axis=1)), None, None, None, None, None


def _like(tensor: Tensor, formula: Formula) -> Deferred:
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return Deferred(Operand(formula, meta, tensor.device))


Deferred.handlers[F.cross_entropy] = cross_entropy
