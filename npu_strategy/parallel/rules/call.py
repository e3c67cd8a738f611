"""What a rule is, and the call of a torch function that it is given.

A rule gets a `Call`, and returns what one device would have, with split tensors in it. Most rules
take three steps. They decide which axis may stay split, and raise `Decline` if it is not the one
that is. They call the function on each piece with `Call.run`. They wrap the results with `result`.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from itertools import repeat
from types import FunctionType
from typing import Any

from torch import Tensor, overrides
from torch.accelerator import current_device_index

from npu_strategy.parallel.placement import Decline, Placement
from npu_strategy.parallel.split import Split, use, wrap
from npu_strategy.parallel.torch_internals import base_of, set_device
from npu_strategy.parallel.transfers import Cut

Place = Callable[[Tensor, Cut], Sequence[Tensor]]
"""Gives each piece's device its share of an operand: a copy of it, or the matching rows."""
Apply = Callable[["Call"], Any]


class Kind(Enum):
    """When a rule is tried, and what it may be given."""

    PLAIN = "needs a split argument"
    LIGHT = "also cuts a whole argument that is shaped like a tensor of the batch"
    HEAVY = "cuts its input, whatever that is, and cuts it again if the axis does not suit"
    OPEN = "runs the function's own Python code, whose calls meet their rules"
    WRAPPER = "is about the wrapper, in any state, and not about its values"


@dataclass(frozen=True, slots=True)
class Rule:
    """How one torch function is run on split tensors."""

    apply: Apply
    """Gives the call's result, or raises `Decline` before it has changed anything."""
    kind: Kind = Kind.PLAIN
    is_in_place: bool = False
    """Whether the function writes to its first argument. The table sets this from its name."""
    is_verified: bool = True
    """False if `verify=True` has nothing to compare, as for uninitialised memory or a shape."""


@dataclass(slots=True)
class Call:
    """One call of a torch function in a step.

    The step's mode is off while a rule runs, so calls on the pieces go straight to torch.
    """

    rule: Rule
    func: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    is_in_place: bool
    placement: Placement
    mode: Any
    """Inside `with call.mode`, a rule can be written in ordinary torch on split tensors."""

    def bind(self, parameters: str) -> dict[str, Any]:
        """Return the arguments by name. Those that the caller left out are absent.

        Args:
            parameters: The function's leading parameters, as in `"input dim keepdim"`. A rule
                must state them, because torch's C++ functions have no signature to read.
        """
        return dict(zip(parameters.split(), self.args, strict=False), **self.kwargs)

    @property
    def input(self) -> Split:
        """The first argument. Reading it declines the call unless that argument is split."""
        if type(self.args[0]) is not Split:
            raise Decline
        return self.args[0]

    def split(self, x: Tensor, axes: Collection[int]) -> Split:
        """Return `x` split along one of `axes`.

        Only a `HEAVY` rule is worth the transfer that a new cut costs. Any other declines instead.
        """
        if type(x) is Split and x.cut.axis in axes:
            return x
        if self.rule.kind is not Kind.HEAVY:
            raise Decline
        if x.shape[:1] == (1,) and self._may_be_packed(x):
            axes = [axis for axis in axes if axis != 0]
        return self.placement.split(x, axes)

    def _may_be_packed(self, x: Tensor) -> bool:
        """Say whether a tensor of one sequence may hold several samples, and so is worth cutting.

        A table of positions that was only given a leading axis is needed whole by every sample.
        """
        base = None if type(x) is Split else base_of(x)
        is_a_table = base is not None and base.ndim < x.ndim
        return not is_a_table and bool(max(self.mode.batch_lengths, default=()) > (1,))

    def broadcastable(self, tensor: Tensor, cut: Cut, axis: int) -> Sequence[Tensor]:
        """Place an operand that is broadcast against a tensor with this cut.

        `axis` is the operand's own axis that meets the split one, and is negative if it has none.
        The operand is cut along that axis, or copied if it is broadcast along it.
        """
        if axis < 0 or tensor.shape[axis] == 1:
            return self.placement.copies(tensor, cut)
        return self.placement.pieces(tensor, cut.along(axis))

    def run(self, x: Split, place: Place) -> list[Any]:
        """Call the function on each piece of `x`, its first argument, with the others placed."""
        return self.run_columns(x.cut, [use(x)], place)

    def run_columns(self, cut: Cut, given: list[Any], place: Place) -> list[Any]:
        """Call the function once for each piece, and return the results.

        A column holds one argument's value for each piece. `given` has the columns of the leading
        arguments, and `place` makes a column of every other tensor.
        """
        func, kwargs = self.func, self.kwargs
        for value in self.args[len(given) :]:
            given.append(_column(value, cut, place))
        if not kwargs:
            return for_each_piece(cut, func, given)
        names = [name for name, value in kwargs.items() if isinstance(value, (Tensor, list, tuple))]
        if not names:
            return for_each_piece(cut, partial(func, **kwargs), given)
        count = len(given)
        given += [_column(kwargs[name], cut, place) for name in names]

        def call_with_keywords(*row: Any) -> Any:
            return func(*row[:count], **kwargs | dict(zip(names, row[count:], strict=True)))

        return for_each_piece(cut, call_with_keywords, given)


def for_each_piece(cut: Cut, func: Callable[..., Any], columns: Sequence[Any]) -> list[Any]:
    """Call `func` on each piece's row of `columns`, with that piece's device current.

    torch_npu takes a kernel's device from one argument. If that is a scalar on the CPU, as in
    `torch.tensor(0.5) * x`, it launches on the current device, wherever the others lie. Setting the
    device can go once its guard looks at every argument:
    https://github.com/Ascend/pytorch/blob/9e73e708/torchnpugen/utils.py
    """
    before, results = current_device_index(), []
    try:
        for device, row in zip(cut.holders, zip(*columns, strict=False), strict=False):
            set_device(device)
            results.append(func(*row))
    finally:
        set_device(before)
    return results


def _column(value: Any, cut: Cut, place: Place) -> Any:
    """Return one argument's value for each piece."""
    if isinstance(value, Tensor):
        return place(value, cut)
    if type(value) in (list, tuple) and any(isinstance(item, Tensor) for item in value):
        return zip(*[_column(item, cut, place) for item in value], strict=False)
    return repeat(value)


def result(results: list[Any], x: Split, axis: int | None = None) -> Any:
    """Wrap what `Call.run` gave, which is a tensor or a tuple of them for each piece.

    The results are cut as `x` is, along `axis` if the split axis has moved.
    """
    first = results[0]
    if first is x.pieces[0]:
        return x
    if isinstance(first, Tensor):
        return wrap(results, x.cut if axis is None else x.cut.along(axis))
    return type(first)([result(list(column), x, axis) for column in zip(*results, strict=True)])


def opened(call: Call) -> Any:
    """Run the body of a function that torch wrote in Python, whose calls then meet their rules."""
    with call.mode:
        return _redispatch(call.func, (), tuple(call.args), call.kwargs)


def _redispatch_before_2_13(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Call a copy of `func` for which `has_torch_function` is false. It goes with torch 2.12."""
    never = {name: lambda *_: False for name in func.__globals__ if "has_torch_function" in name}
    names = func.__globals__ | never
    body = FunctionType(func.__code__, names, None, func.__defaults__, func.__closure__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body(*args, **kwargs)


_redispatch = getattr(overrides, "redispatch_function", _redispatch_before_2_13)


def axes_of(value: Any, ndim: int) -> list[int]:
    """Turn a `dim` argument into a list of axes from 0. None means all of them.

    A bad argument is declined, so that the function itself reports it.
    """
    if type(value) is int and -ndim <= value < ndim:
        return [value % ndim]
    if value is None:
        return list(range(ndim))
    axes = list(value) if isinstance(value, list | tuple) else [value]
    if not axes or not all(type(axis) is int and -ndim <= axis < ndim for axis in axes):
        raise Decline
    return [axis % ndim for axis in axes]
