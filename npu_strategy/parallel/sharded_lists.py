"""Runs the functions of lists, which optimizers and clipping call, on sharded tensors.

Each position of the lists has a cut of its own. Those whose tensors are cut alike are sorted by
the devices that hold them, and each device gets one call for all its pieces.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_strategy._tree import map_tensors, tensors_in
from npu_strategy.parallel.broadcasts import broadcast
from npu_strategy.parallel.placement import Decline
from npu_strategy.parallel.rules.call import for_each_piece
from npu_strategy.parallel.split import Split, is_sharded, note_write, resolve, wrap
from npu_strategy.parallel.transfers import Cut, gather


def _functions(pattern: str, names: str) -> set[Any]:
    """Return those of torch's functions with these names that this release has."""
    return {getattr(torch, pattern.format(name), None) for name in names.split()} - {None}


_POINTWISE = """abs add addcdiv addcmul clamp_max clamp_min copy div exp lerp log maximum minimum
    mul neg pow reciprocal rsqrt sign sqrt sub zero"""
# These take lists of tensors. They write to none, to the first list, and to any list.
READING = _functions("_foreach_{}", _POINTWISE)
WRITING = _functions("_foreach_{}_", _POINTWISE)
_FUSED = _functions("_fused_{}_", "adagrad adam adamw sgd")
REDUCING = _functions("_foreach_{}", "max norm powsum")
_NORM = _functions("_foreach_{}", "norm")
_UNSCALING = _functions("_amp_foreach_{}_", "non_finite_check_and_unscale")
OF_LISTS = READING | WRITING | _FUSED | REDUCING | _UNSCALING


def is_recorded(args: Any, kwargs: dict[str, Any]) -> bool:
    """Say whether autograd records a call with these arguments."""
    return torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in((args, kwargs)))


def run(step: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a function of lists, with as few calls as the cuts allow."""
    tensors = tensors_in((args, kwargs))
    if not any(map(is_sharded, tensors)) or is_recorded(args, kwargs):
        raise Decline
    lengths = {len(value) for value in (*args, *kwargs.values()) if _is_a_list(value)}
    # A tensor outside the lists may hold one number for each position.
    loose = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if len(lengths) != 1 or any(tensor.numel() != 1 for tensor in loose):
        raise Decline
    for tensor in tensors:
        resolve(tensor)
    current: Any = map_tensors(step.current, (args, kwargs))

    batches: dict[Any, list[int]] = {}
    for at in range(count := lengths.pop()):
        batches.setdefault(_batch_of(func, *_select([at], *current)) or at, []).append(at)
    results: list[Any] = [None] * count
    for key, positions in batches.items():
        own = map_tensors(step.current, _select(positions, *current))
        if key is _WHOLE or type(key) is int:
            found = step.on_first_device(func, *own, Split in map(type, tensors_in(own)))
        else:
            found = _on_pieces(func, *own)
        if func in READING or func in REDUCING:
            for at, result in zip(positions, found, strict=True):
                results[at] = result
    if func in READING or func in REDUCING:
        return tuple(results)
    return args[0] if func in WRITING else None


def _is_a_list(value: Any) -> bool:
    """Say whether an argument has an item for each position. An unused list is empty."""
    return isinstance(value, list | tuple) and len(value) > 0


def _select(positions: Sequence[int], args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Return the arguments with only these positions in their lists."""

    def select(value: Any) -> Any:
        return [value[at] for at in positions] if _is_a_list(value) else value

    return list(map(select, args)), {name: select(value) for name, value in kwargs.items()}


_WHOLE = object()


def _batch_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return what the positions that can share a call with this one have in common.

    That is None for one that must run alone, on copies that are gathered for it.
    """
    tensors = tensors_in((args, kwargs))
    if Split not in map(type, tensors):
        return _WHOLE
    x: Any = args[0][0] if args and _is_a_list(args[0]) else None

    def fits(other: Tensor) -> bool:
        if type(other) is Split:
            return bool(other.shape == x.shape and other.cut.is_like(x.cut))
        is_number = type(other) is Tensor and other.shape in ((), (1,))
        return is_number and (other.is_cpu or other.device == x.device)

    if not is_sharded(x) or not all(map(fits, tensors)):
        return None
    if func in REDUCING and not (func in _NORM and _order(args, kwargs) >= 1):
        return None
    return x.cut.devices, tuple(x.cut.ranks), x.dtype


def _order(args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the order of a call of `_foreach_norm`."""
    return args[1] if len(args) > 1 else kwargs.get("ord", 2)


def _on_pieces(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the function once on each device, for positions that have pieces on the same ones."""
    leaders: list[Split] = args[0]
    cut = leaders[0].cut
    tensors = list({id(tensor): tensor for tensor in tensors_in((args, kwargs))}.values())
    columns = {id(x): x.pieces for x in tensors if type(x) is Split}
    if func in _UNSCALING:  # Each device notes an overflow in a flag of its own.
        flags = [piece.new_zeros(1, dtype=args[1].dtype) for piece in leaders[0].pieces]
        columns[id(args[1])] = flags
    if numbers := [t for t in tensors if id(t) not in columns and not t.is_cpu]:
        with torch.no_grad():
            rows = broadcast(numbers, cut.devices)
        for at, number in enumerate(numbers):
            columns[id(number)] = [rows[rank][at] for rank in cut.ranks]

    def call(place: int) -> Any:
        own = map_tensors(
            lambda t: columns[id(t)][place] if id(t) in columns else t, (args, kwargs)
        )
        found = func(*own[0], **own[1])
        return torch.stack(found)[None] if func in _NORM else found

    results = for_each_piece(cut, call, [range(len(cut.ranks))])
    if func in _NORM:  # The norm of the pieces' norms is the whole's.
        norms = _side_by_side(results, cut)
        return torch.linalg.vector_norm(norms, _order(args, kwargs), 0).unbind()
    if func in READING:
        return [wrap(pieces, x.cut) for x, *pieces in zip(leaders, *results, strict=True)]
    for x in leaders:
        note_write(x)
    if func in _UNSCALING:
        args[1].copy_(torch.maximum(args[1], _side_by_side(flags, cut).amax()))
    return None


def _side_by_side(results: Sequence[Tensor], cut: Cut) -> Tensor:
    """Join one row from each device that `cut` gives a piece, on the first device."""
    return gather(results, Cut(cut.devices, 0, tuple(min(size, 1) for size in cut.sizes)))
