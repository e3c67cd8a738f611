"""Tensors whose data lie in pieces on the devices, and which pass for one tensor on the first.

The object that the user holds is a wrapper with no memory. Its class says what state it is in, so
that torch, which collects the classes of a call's arguments anyway, tells us at no cost.
"""

import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from npu_strategy.parallel.crossing import Gradients, cross
from npu_strategy.parallel.transfers import Cut, attach, filled, gather, memory_order, npu, scatter

clock = itertools.count()


class Wrapper(Tensor):
    """Users and libraries set attributes on tensors too, so these avoid names such as `meta`."""

    pieces: list[Tensor]
    """Ordinary tensors with ordinary autograd graphs, one for each device that has rows."""
    cut: Cut
    whole_meta: Tensor | None = None
    """A meta tensor with the strides and offset that one device would have. None if contiguous."""
    shared_data: "Memory | None" = None
    """Set once another wrapper shares the pieces' memory."""
    view_base: "Wrapper | None" = None
    """What autograd would take this to be a view of."""
    version_group: int = 0
    """Aliases in one group have a version counter in common. `.data` starts a new group."""
    is_used: bool = False
    """Whether some gradient may reach the pieces already."""
    earlier: tuple[list[Tensor], Any] | None = None
    """The pieces from before `anchor` or `make_whole`, and the node that then took their place."""
    whole_grad: Tensor | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return snapshot(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return snapshot(self)

    def as_subclass(self, cls: Any) -> Any:
        return make_whole(self).as_subclass(cls)


class _InPieces(Wrapper):
    # These hide the getters of Tensor, so that the values in the instance are read directly.
    shape: Any = None
    ndim: Any = None
    dtype: Any = None
    device: Any = None


class Split(_InPieces):
    """The pieces hold the data and the graph."""


class Pending(_InPieces):
    """C++ code made or got this wrapper, and may have put it in a graph. See `resolve`."""

    wants_grad = False


class Gathered(Wrapper):
    """It has become `whole` for good, because something needed its memory on one device."""

    whole: Tensor
    since: int


class Memory:
    """The data that a split tensor shares with its views and detached aliases."""

    def __init__(self, root: Wrapper) -> None:
        # Detached, so that a detached alias does not keep the graph alive.
        self.pieces = list(map(Tensor.detach, root.pieces))
        self.cut, self.whole_meta = root.cut, meta_of(root)
        self._members = [weakref.ref(root)]

    def add(self, member: Wrapper) -> None:
        if len(self._members) % 64 == 0:
            self._members = list(map(weakref.ref, self.members()))
        self._members.append(weakref.ref(member))

    def members(self) -> list[Wrapper]:
        """Oldest first, so a base comes before its views."""
        return [member for alive in self._members if (member := alive()) is not None]


def wrap(pieces: list[Tensor], cut: Cut, meta: Tensor | None = None, cls: Any = Split) -> Any:
    first = pieces[0]
    shape, device = _whole_shape_and_device(first.shape, cut)
    dtype = first.dtype
    if meta is None and not first.is_contiguous():
        meta = dense_meta(shape, dtype, memory_order(max(pieces, key=Tensor.numel)))
    strides, offset = (None, None) if meta is None else (meta.stride(), meta.storage_offset())
    x: Any = Tensor._make_wrapper_subclass(cls, shape, strides, offset, None, dtype, device=device)
    # Native code that is handed the wrapper then gets an error in place of a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(x)
    x.pieces, x.cut, x.whole_meta = pieces, cut, meta
    x.shape, x.ndim, x.dtype, x.device = shape, len(shape), dtype, device
    return x


@functools.lru_cache(1024)
def _whole_shape_and_device(piece: torch.Size, cut: Cut) -> tuple[torch.Size, torch.device]:
    shape = (*piece[: cut.axis], cut.length, *piece[cut.axis + 1 :])
    return torch.Size(shape), npu(cut.devices[0])


def is_alias(first: Tensor, second: Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def dense_meta(shape: Sequence[int], dtype: torch.dtype, order: list[int]) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=dtype, device="meta")


def meta_of(x: Wrapper) -> Tensor:
    if x.whole_meta is None:
        x.whole_meta = _contiguous_meta(x.shape, x.dtype)
    return x.whole_meta


@functools.lru_cache(1024)
def _contiguous_meta(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, device="meta")


def alias(x: Wrapper, pieces: list[Tensor], cut: Cut, meta: Tensor, cls: Any = Split) -> Any:
    """A wrapper of pieces that share memory with those of `x`, and have a graph of their own."""
    x.shared_data = x.shared_data or Memory(x)
    result = wrap(pieces, cut, meta, cls)
    result.shared_data, result.version_group = x.shared_data, x.version_group
    x.shared_data.add(result)
    return result


def detached(x: Wrapper, cls: Any = Split) -> Any:
    return alias(x, list(map(Tensor.detach, x.pieces)), x.cut, meta_of(x), cls)


def views_of(x: Wrapper) -> list[Wrapper]:
    return (
        [member for member in x.shared_data.members() if member.view_base is x]
        if x.shared_data
        else []
    )


def note_write(x: Wrapper) -> None:
    """Let autograd notice that a wrapper which it saved has been changed through its pieces."""
    members = x.shared_data.members() if x.shared_data else [x]
    torch._C._increment_version([m for m in members if m.version_group == x.version_group])
    if x.view_base is None and not views_of(x) and torch.is_grad_enabled():
        x.is_used = False


def use(x: Wrapper) -> list[Tensor]:
    """The pieces, for a computation that autograd may record."""
    if torch.is_grad_enabled():
        x.is_used = True
    return x.pieces


@contextmanager
def _recording() -> Iterator[None]:
    """For work on a wrapper's own state, which must not depend on the caller's modes."""
    with DisableTorchFunction(), temporarily_clear_interpreter_stack():  # noqa: SIM117
        with torch.inference_mode(False), torch.enable_grad():
            yield


def copy_to_first(x: Tensor) -> Tensor:
    """The values on the first device, to be read. A split tensor stays split."""
    if not isinstance(x, Wrapper):
        return x
    resolve(x)
    if isinstance(x, Gathered):
        return x.whole
    use(x)
    with _recording():
        return gather(x.pieces, x.cut, memory_order(meta_of(x)))


def snapshot(x: Tensor) -> Tensor:
    with DisableTorchFunction(), torch.no_grad():
        whole = copy_to_first(x)
        return whole.detach().clone().requires_grad_(whole.requires_grad)


def make_whole(x: Tensor) -> Tensor:
    """Move the data of `x` and of all its aliases to the first device, where they alias again."""
    if not isinstance(x, Wrapper):
        return x
    if not isinstance(x, Gathered):
        with _recording():
            memory = x.shared_data or Memory(x)
            data = gather(memory.pieces, memory.cut, memory_order(memory.whole_meta))
            for member in memory.members():
                _become_window(member, data)
    assert isinstance(x, Gathered)
    return x.whole


def _become_window(x: Any, data: Tensor) -> None:
    resolve(x)
    if x.view_base is None:
        whole = attach(_window(data, meta_of(x)).data, x.pieces, x.cut)
    else:
        whole = _window(x.view_base.whole, meta_of(x))
    if x.pieces[0].retains_grad:
        whole.retain_grad()
    x.earlier = graph_pieces(x), whole.grad_fn
    x.__class__, x.whole, x.since, x.shared_data = Gathered, whole, next(clock), None


def _window(data: Tensor, meta: Tensor) -> Tensor:
    if meta.is_complex() and not data.is_complex():
        return torch.view_as_complex(_window(data, torch.view_as_real(meta)))
    if data.is_complex() and not meta.is_complex():
        data = torch.view_as_real(data)
    return data.as_strided(meta.shape, meta.stride(), meta.storage_offset())


def graph_pieces(x: Wrapper) -> list[Tensor] | None:
    """The pieces that get the gradient of the present value of `x`. None if only its whole does."""
    front = x.whole if isinstance(x, Gathered) else x.pieces[0]
    if x.earlier and x.earlier[1] is not None and x.earlier[1] is front.grad_fn:
        return x.earlier[0]
    return None if isinstance(x, Gathered) else x.pieces


def join(x: Wrapper) -> Tensor:
    """An alias of `x` that autograd itself tracks, as one tensor with one gradient."""
    cut = x.cut

    def backward(rows: list[Gradients]) -> Gradients:
        [[gradient]] = rows
        if gradient is None:
            return [None] * len(cut.ranks)
        resolve(gradient)
        if type(gradient) is Split and gradient.cut[:4] == cut[:4]:
            return gradient.pieces
        return scatter(copy_to_first(gradient), cut)

    with DisableTorchFunction():
        return cross(use(x), [[detached(x, Pending)]], cut.devices, backward)[0][0]


def from_gradients(gradients: Gradients, cut: Cut) -> Tensor | None:
    pieces = filled(gradients, cut)
    return None if pieces is None else wrap(pieces, cut)


def for_autograd(x: Any) -> Any:
    """`x`, in a form whose graph C++ code can see."""
    return join(x) if type(x) is Split and x.pieces[0].requires_grad else x


def resolve(x: Any) -> None:
    """Turn a `Pending` into a `Split`, and pass on to its pieces what autograd gave the wrapper."""
    if type(x) is not Pending:
        return
    with _recording():
        if _own(Tensor.grad_fn, x) is not None:
            x.pieces = parts(x, x.pieces, x.cut)
        elif x.wants_grad or _own(Tensor.requires_grad, x):
            Tensor.requires_grad_(x, False)
            x.pieces = [piece.detach().requires_grad_() for piece in x.pieces]
    x.__class__ = Split  # type: ignore[assignment]


def parts(node: Tensor, pieces: Sequence[Tensor], cut: Cut) -> list[Tensor]:
    """Aliases of `pieces` whose gradients flow, as one split tensor, to the wrapper `node`."""

    def backward(rows: list[Gradients]) -> Gradients:
        return [for_autograd(from_gradients([gradient for (gradient,) in rows], cut))]

    return [p for (p,) in cross([node], [[p.detach()] for p in pieces], cut.devices, backward)]


def _own(attribute: Any, x: Tensor) -> Any:
    return attribute.__get__(x)
