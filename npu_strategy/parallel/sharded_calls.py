"""Keeps sharded tensors in pieces through the calls that would gather an activation for good.

Those are assignments to `.data`, writes that have no rule, and `sharded_lists.py`'s functions.
A handler declines any call without a sharded tensor, so none of this changes plain `npu_dp`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_strategy._tree import map_tensors
from npu_strategy.parallel import sharded_lists, torch_internals
from npu_strategy.parallel.placement import Decline
from npu_strategy.parallel.rules import RULES
from npu_strategy.parallel.rules.call import Kind, for_each_piece
from npu_strategy.parallel.rules.gradients import HOOK_ON_A_WEIGHT
from npu_strategy.parallel.sharded_lists import OF_LISTS, READING, REDUCING, WRITING, is_recorded
from npu_strategy.parallel.split import (
    Gathered,
    Memory,
    Split,
    Wrapper,
    as_weight,
    attributes_of,
    clock,
    copy_to_first,
    is_sharded,
    is_weight,
    meta_of,
    note_write,
    resolve,
)
from npu_strategy.parallel.torch_internals import gradient_dtype
from npu_strategy.parallel.transfers import scatter
from npu_strategy.parallel.writes import renormalises, writes_values_only

Handler = Callable[[Any, Any, Any, dict[str, Any]], Any]
"""Takes the step, the function and its arguments. It may raise `Decline`, as a rule may."""


def spare_shards(
    func: Any, args: Any, kwargs: dict[str, Any], targets: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Sort what a call on the first device may write to.

    Returns:
        The tensors to gather for good, and the sharded ones to pass to `write_back` afterwards.
    """
    shards = list({id(x): x for x in targets if is_sharded(x)}.values())
    if not shards:
        return targets, []
    others = [x for x in targets if not is_sharded(x)]
    is_layer = func in RULES and RULES[func].kind is Kind.HEAVY and not renormalises(kwargs)
    if is_layer or func in READING or func in REDUCING:
        return others, []
    # The initialisers turn gradients off themselves.
    is_initialiser = getattr(func, "__module__", None) == "torch.nn.init"
    if (is_recorded(args, kwargs) and not is_initialiser) or any(map(_is_split, others)):
        return targets, []
    if func in WRITING:
        return others, [x for x in args[0] if is_sharded(x)]
    if func in OF_LISTS or (writes_values_only(func) and not renormalises(kwargs)):
        return others, shards
    return targets, []


def _is_split(x: Tensor) -> bool:
    return type(x) is Split


def write_back(pairs: Sequence[tuple[Wrapper, Tensor]], found: Any) -> Any:
    """Give each sharded tensor its copy's values, and put it in the copy's place in `found`."""
    with torch.no_grad():
        for x, copy in pairs:
            for_each_piece(x.cut, Tensor.copy_, [x.pieces, scatter(copy, x.cut)])
            note_write(x)
    originals = {id(copy): x for x, copy in pairs}
    return map_tensors(lambda tensor: originals.get(id(tensor), tensor), found)


def _may_assign_data(step: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Tell `Module.to` that it may assign to the `data` of a weight or of its gradient."""
    if not (is_weight(args[0]) or is_sharded(args[0])):
        raise Decline
    return True


def _assign_data(step: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Run `x.data = value`. A weight whose new value is on the CPU becomes a plain one again."""
    x, value = args
    resolve(value)
    if not (is_weight(x) or is_sharded(x)) or not isinstance(args[1], Tensor):
        raise Decline
    if value is x or (isinstance(x, Gathered) and value is x.whole):
        return
    if (value.shape, value.dtype, value.device) != (x.shape, x.dtype, x.device):
        if not is_weight(x):
            raise Decline
        gradient = x.grad
        replace_weight(x, step.current(value))
        if gradient is not None and gradient.shape == value.shape:
            gradient = gradient.to(value.device, gradient_dtype(x))
            x.grad = gradient if is_weight(x) else copy_to_first(gradient)
        return
    is_alike = type(value) is type(x) is Split and value.cut.is_like(x.cut)
    if not is_alike or value.stride() != x.stride() or x.view_base is not None:
        raise Decline
    for piece, new in zip(x.pieces, value.pieces, strict=True):
        piece.data = new
    memory = value.shared_data = value.shared_data or Memory(value)
    if x.shared_data is not memory:
        if x.shared_data is not None:
            x.shared_data.remove(x)
        x.shared_data, x.version_group = memory, next(clock) + 1
        memory.add(x)
    x.whole_meta = meta_of(value)
    memory.writes += 1


def replace_weight(weight: Any, values: Tensor) -> None:
    """Make the object `weight` a parameter with the memory of `values`, sharded or plain."""
    with torch_internals.InferenceMode(False), torch.no_grad():
        new: Any = as_weight(values, weight.requires_grad)
    if (dtype := gradient_dtype(weight)) is not weight.dtype:
        new.grad_dtype = dtype
    vars(new).update(attributes_of(weight))
    # A `Memory` knows its members by their objects, which are about to change places.
    memory = new.shared_data if isinstance(new, Wrapper) else None
    for each in (weight, new):
        if isinstance(each, Wrapper) and each.shared_data is not None:
            each.shared_data.remove(each)
    torch_internals.swap_contents(weight, new)
    weight.__class__, new.__class__ = new.__class__, weight.__class__
    weight.__dict__, new.__dict__ = new.__dict__, weight.__dict__
    if memory is not None:
        weight.shared_data = memory
        memory.add(weight)


def _delete_gradient(step: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Run `del weight.grad`, which would otherwise reach only a gathered copy."""
    if not is_weight(args[0]):
        raise Decline
    args[0].grad = None


def _detach_in_place(step: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run `weight.detach_()`, which freezes it, since a weight is a leaf."""
    if not (args and is_weight(args[0])):
        raise Decline
    return args[0].requires_grad_(False)


def _read_version(step: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Read the counter that writes to the pieces raise. A gathered copy's would never change."""
    if not is_sharded(args[0]):
        raise Decline
    with torch_internals.DisableTorchFunction():
        return func(*args)


def _use_gradient_dtype(step: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Read or set a weight's `grad_dtype` on its pieces, which are the leaves."""
    if not is_weight(args[0]):
        raise Decline
    answers = [func(piece, *args[1:]) for piece in args[0].pieces]
    return answers[0]


def _refuse_hook(step: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if not is_weight(args[0]):
        raise Decline
    raise RuntimeError(HOOK_ON_A_WEIGHT)


HANDLERS: dict[Any, Handler] = {
    **dict.fromkeys(OF_LISTS, sharded_lists.run),
    torch_internals.may_assign_data: _may_assign_data,
    torch_internals.stock_data.__set__: _assign_data,
    Tensor.grad.__delete__: _delete_gradient,  # type: ignore[union-attr]
    **dict.fromkeys((Tensor.detach_, torch.detach_), _detach_in_place),
    torch_internals.get_version: _read_version,
    Tensor.register_post_accumulate_grad_hook: _refuse_hook,
}
if _GRAD_DTYPE := getattr(Tensor, "grad_dtype", None):  # It came with torch 2.10.
    HANDLERS |= dict.fromkeys((_GRAD_DTYPE.__get__, _GRAD_DTYPE.__set__), _use_gradient_dtype)
