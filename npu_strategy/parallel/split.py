"""Tensors whose data lie in pieces on the devices, and which pass for one tensor on the first.

The object that the user holds is a *wrapper*: a tensor with the whole shape and no memory. Its
`pieces` are ordinary tensors, one on each device that has rows, and its `cut` says which rows.

A wrapper is in one of three states. The state is its class, and changes by assigning `__class__`,
because the user's object must stay the same one and torch tells us the classes of a call's
arguments at no cost.

| State      | The data are in | Its place in the graph is        | What a function gets    |
|------------|-----------------|----------------------------------|-------------------------|
| `Split`    | `pieces`        | that of `pieces`                 | the pieces, by a rule   |
| `Pending`  | `pieces`        | whatever C++ gave the wrapper    | it is resolved first    |
| `Gathered` | `whole`         | that of `whole`                  | `whole`                 |

| From      | To         | By                 | When                                            |
|-----------|------------|--------------------|-------------------------------------------------|
|           | `Split`    | `wrap`, `alias`    | a rule returns pieces                           |
|           | `Pending`  | `join`, `detached` | C++ code needs one tensor that autograd tracks  |
| `Split`   | `Pending`  | `entry_points`     | a custom `Function` returned it with a new node |
| `Pending` | `Split`    | `resolve`          | Python code uses it                             |
| `Split`   | `Gathered` | `make_whole`       | something needs its memory on one device        |

`Gathered` is final. Reading the values, by `copy_to_first`, changes no state.

These hold at all times:

1. Either all of a wrapper's pieces require a gradient, or none does. `make_whole` and the rules
   that write decline or gather sooner than break that.
2. Wrappers that share memory are members of one `Memory`, and become `Gathered` together, as views
   of one tensor. So a write through one of them is always seen through the others.
3. Code that hands the pieces to autograd gets them from `use`. If `is_used` is false, no gradient
   can reach the pieces yet, so a node that is put above them will see all of it.
4. The `pieces` of a `Gathered` wrapper are never read as values. They stay because earlier uses
   still send their gradients there: see `graph_pieces`.
5. A rule sees only `Split` wrappers and plain tensors, unless its kind is `WRAPPER` or `OPEN`.
"""

import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from npu_strategy._split_classes import SPLIT_CLASSES
from npu_strategy.parallel import saved_copies, torch_internals
from npu_strategy.parallel.aliases import data_unlisted
from npu_strategy.parallel.crossing import Gradients, cross, is_in_a_graph
from npu_strategy.parallel.torch_internals import DisableTorchFunction, InferenceMode
from npu_strategy.parallel.transfers import Cut, attach, filled, gather, memory_order, npu, scatter

P = ParamSpec("P")
T = TypeVar("T")

clock = itertools.count()
"""Orders events, such as a gather and the start of a checkpointed region."""

on_gathered_weight: list[Callable[[], None]] = []
"""These are called when a sharded weight is gathered for good."""


class Earlier(NamedTuple):
    """Gathering or hooking a tensor gives it a new autograd node, though its value is the same.

    Earlier uses still send their gradients to the old pieces, so those are kept with that node.
    """

    pieces: list[Tensor]
    node: Any
    """Once the tensor has another node than this, it has been written to, and all this is void."""
    anchor: Tensor | None = None
    """A tensor above the old pieces through which every later gradient flows, to carry hooks."""


class Wrapper(Tensor):
    """The base of the three states.

    Users and libraries set attributes on tensors too, so the fields avoid names such as `meta`.
    """

    pieces: list[Tensor]
    """Ordinary tensors with ordinary autograd graphs, one for each device that has rows."""
    cut: Cut
    whole_meta: Tensor | None = None
    """A meta tensor with the strides and offset that one device would have. None if contiguous."""
    is_order_in_doubt: bool = False
    """Whether the strides were read from pieces of one row. See `rules/layouts.py`."""
    shared_data: "Memory | None" = None
    """Set once another wrapper shares the pieces' memory."""
    view_base: "Wrapper | None" = None
    """The wrapper that autograd would take this to be a view of. That one is no view itself."""
    view_parent: "Wrapper | None" = None
    """For a view that needs a gradient, the wrapper that it was taken from, which may be a view."""
    viewed_argument: "Wrapper | None" = None
    """For a custom function's output that is a view of one of its arguments, that argument."""
    version_group: int = 0
    """Aliases in one group have a version counter in common. `.data` starts a new group."""
    is_used: bool = False
    """Whether some gradient may reach the pieces already."""
    earlier: Earlier | None = None
    whole_grad: Tensor | None = None
    """What `.grad` gives, once it has been collected from the pieces."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        SPLIT_CLASSES.add(cls)
        # tensorboardX, wandb and others know a tensor by the name of its type: they look for
        # "torch" in it, or for a start of "torch." and the word "Tensor".
        cls.__module__ = "torch.npu_strategy"
        cls.__name__ = cls.__qualname__ = f"{cls.__name__}Tensor"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not _is_copied_in_pieces(self):
            return _plain_alias(self).__reduce_ex__(protocol)
        plain = _copy_to_save(self)
        if is_weight(self):
            plain = nn.Parameter(plain, self.requires_grad)
        vars(plain).update(attributes_of(self))
        return plain.__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        if not _is_copied_in_pieces(self):
            return copy.copy(_plain_alias(self))
        twin = as_weight(self.detach(), self.requires_grad) if is_weight(self) else self.detach()
        vars(twin).update(attributes_of(self))
        return twin

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        if is_weight(self):
            return as_weight(self.detach().clone(), self.requires_grad)
        if _is_copied_in_pieces(self):
            if (place := _place_of(self)) not in memo:  # Tied weights in a state stay tied.
                memo[place] = self.clone()
            clone: Tensor = memo[place].detach()
            vars(clone).update(copy.deepcopy(attributes_of(self), memo))
            return clone
        plain = _plain_alias(self)
        if plain.requires_grad and self.is_leaf and (gradient := self.grad) is not None:
            plain.grad = _plain_alias(gradient)
        return copy.deepcopy(plain, memo)

    def as_subclass(self, cls: Any) -> Any:
        return make_whole(self).as_subclass(cls)


class _InPieces(Wrapper):
    # These hide the getters of Tensor, so that the values in the instance are read directly.
    shape: Any = None
    ndim: Any = None
    dtype: Any = None
    device: Any = None


class Split(_InPieces):
    """A wrapper whose pieces hold the data and the graph."""


class Pending(_InPieces):
    """A wrapper that C++ code made or got, and may have put in a graph. See `resolve`."""

    wants_grad: bool = False
    """Whether the pieces must require a gradient, even if autograd gave the wrapper no node."""


class Gathered(Wrapper):
    """A wrapper that stands for `whole`, because something needed its memory on one device."""

    whole: Tensor
    since: int
    """When it was gathered, by `clock`."""


_FIELDS = {name for cls in (Wrapper, _InPieces, Pending, Gathered) for name in cls.__annotations__}


def is_sharded(x: Any) -> bool:
    """Say whether `x` lies in pieces as a sharded weight, or as what is computed from one."""
    return type(x) is Split and x.cut.is_sharded


def is_weight(x: Any) -> bool:
    """Say whether `x` is a parameter that was sharded. It may have been gathered since."""
    return isinstance(x, Wrapper) and torch_internals.PARAMETER_MARK in vars(x)


def holds_a_weight(x: Wrapper) -> bool:
    """Say whether `x` is a sharded weight, or shares its pieces' memory with one."""
    return any(map(is_weight, x.shared_data.members() if x.shared_data else [x]))


def as_weight(values: Tensor, requires_grad: bool) -> Tensor:
    """Make a parameter with the memory of `values`, which is sharded if they are."""
    if not (isinstance(values, Split) and values.cut.is_sharded):
        return nn.Parameter(values, requires_grad)
    weight: Wrapper = detached(values)
    for piece in weight.pieces:
        piece.requires_grad_(requires_grad)
    setattr(weight, torch_internals.PARAMETER_MARK, True)
    return weight


def attributes_of(x: Tensor) -> dict[str, Any]:
    """Return the attributes that others have set on a tensor."""
    ours = {*_FIELDS, torch_internals.PARAMETER_MARK} if isinstance(x, Wrapper) else ()
    return {name: value for name, value in vars(x).items() if name not in ours}


def _is_copied_in_pieces(x: Wrapper) -> bool:
    """Say whether saving or copying `x` leaves it as it is, because the model may not fit whole."""
    return is_weight(x) or (is_sharded(x) and not x.pieces[0].requires_grad)


def _place_of(x: Wrapper) -> Hashable:
    """Return a key that is equal for split tensors which show the same memory in the same way."""
    x.shared_data = x.shared_data or recorded(Memory)(x)
    return x.shared_data, x.cut, x.shape, x.stride(), x.storage_offset(), x.dtype


_being_saved: MutableMapping[Hashable, torch.UntypedStorage] = weakref.WeakValueDictionary()
"""The CPU copies that a pickler still holds, by `_place_of` their sharded tensors."""


def _copy_to_save(x: Wrapper) -> Tensor:
    """Return `x` on the CPU. Tied weights get one storage, so that they are saved once and tied."""
    plain = x.detach().cpu()
    if not is_sharded(x):
        return plain
    own = plain.untyped_storage()
    earlier = _being_saved.setdefault(_place_of(x), own)
    # A pickler may outlive a write to the weight, so the earlier copy must have the same bytes.
    if earlier is not own and torch.equal(*map(_bytes_of, (earlier, own))):
        plain.set_(earlier, 0, plain.shape, plain.stride())
    return plain


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _plain_alias(x: Tensor) -> Tensor:
    """Return a plain leaf with the memory of `x`, and the attributes that others have set on it.

    `x` is gathered for good, so that copies of tensors that share memory do so too.
    """
    whole = make_whole(x)
    with DisableTorchFunction():
        plain = whole.detach().requires_grad_(whole.requires_grad)
    vars(plain).update(attributes_of(x))
    return plain


class Memory:
    """The data that a split tensor shares with its views and detached aliases."""

    def __init__(self, root: Wrapper) -> None:
        # Detached, so that a detached alias does not keep the graph alive.
        self.pieces = list(map(Tensor.detach, root.pieces))
        self.cut, self.whole_meta = root.cut, meta_of(root)
        self.writes = 0
        """How often any member has been written to. A version counter misses `.data`."""
        self._members = [weakref.ref(root)]

    def add(self, member: Wrapper) -> None:
        """Take in another wrapper. Dead ones are dropped now and then, so that none pile up."""
        if len(self._members) % 64 == 0:
            self._members = list(map(weakref.ref, self.members()))
        self._members.append(weakref.ref(member))

    def remove(self, member: Wrapper) -> None:
        """Let go of a wrapper that is getting other memory. Its views stay, and are its no more."""
        others = [other for other in self.members() if other is not member]
        for other in others:
            if other.view_base is member:
                other.view_base = other.view_parent = None
        self._members, member.shared_data = list(map(weakref.ref, others)), None

    def members(self) -> list[Wrapper]:
        """List the living members, oldest first, so that a view comes after its parent."""
        return [member for alive in self._members if (member := alive()) is not None]


def wrap(pieces: list[Tensor], cut: Cut, meta: Tensor | None = None, cls: Any = Split) -> Any:
    """Make a wrapper of pieces. `meta` has the strides of the whole, if they are known."""
    first = pieces[0]
    shape, device = _whole_shape_and_device(first.shape, cut)
    dtype = first.dtype
    is_order_in_doubt = meta is None and shape[cut.axis] == len(pieces)
    if meta is None:
        shown = first if first.shape[cut.axis] > 1 else max(pieces, key=Tensor.numel)
        meta = None if shown.is_contiguous() else dense_meta(shape, dtype, memory_order(shown))
    strides, offset = (None, None) if meta is None else (meta.stride(), meta.storage_offset())
    x: Any = torch_internals.make_wrapper(cls, shape, strides, offset, None, dtype, device=device)
    # Native code that is handed the wrapper then gets an error in place of a null pointer.
    torch_internals.forbid_data_ptr(x)
    x.pieces, x.cut, x.whole_meta, x.is_order_in_doubt = pieces, cut, meta, is_order_in_doubt
    x.shape, x.ndim, x.dtype, x.device = shape, len(shape), dtype, device
    return x


@functools.lru_cache(1024)
def _whole_shape_and_device(piece: torch.Size, cut: Cut) -> tuple[torch.Size, torch.device]:
    """Return the shape and the device that a wrapper of such pieces reports."""
    shape = (*piece[: cut.axis], cut.length, *piece[cut.axis + 1 :])
    return torch.Size(shape), npu(cut.devices[0])


def dense_meta(shape: Sequence[int], dtype: torch.dtype, order: Sequence[int]) -> Tensor:
    """Make a meta tensor without gaps, whose axes lie in `order` from the outermost."""
    return _shared_meta(tuple(shape), dtype, tuple(order))


@functools.lru_cache(1024)
def _shared_meta(shape: tuple[int, ...], dtype: torch.dtype, order: tuple[int, ...] = ()) -> Tensor:
    """Return a meta tensor, contiguous if no `order` is given, which callers must not change.

    A dispatch mode that counts operators must not see whether it was in the cache.
    """
    with InferenceMode(False), torch_internals.DisableTorchDispatch():
        order = order or tuple(range(len(shape)))
        return torch.empty_permuted(shape, order, dtype=dtype, device="meta")


def meta_of(x: Wrapper) -> Tensor:
    """Return a meta tensor with the shape, strides and offset that one device would have."""
    if x.whole_meta is None:
        x.whole_meta = _shared_meta(x.shape, x.dtype)
    return x.whole_meta


def alias(x: Wrapper, pieces: list[Tensor], cut: Cut, meta: Tensor, cls: Any = Split) -> Any:
    """Wrap pieces that share memory with those of `x`, and have a graph of their own."""
    x.shared_data = x.shared_data or Memory(x)
    result = wrap(pieces, cut, meta, cls)
    result.shared_data, result.version_group = x.shared_data, x.version_group
    if pieces[0].grad_fn is not None:
        result.view_parent = x
    x.shared_data.add(result)
    return result


def detached(x: Wrapper, cls: Any = Split) -> Any:
    """Return `x.detach()` as a wrapper of the class `cls`."""
    return alias(x, list(map(Tensor.detach, x.pieces)), x.cut, meta_of(x), cls)


def views_of(x: Wrapper) -> list[Wrapper]:
    """List the living wrappers that autograd would take to be views of `x`."""
    return (
        [member for member in x.shared_data.members() if member.view_base is x]
        if x.shared_data
        else []
    )


def note_write(x: Wrapper) -> None:
    """Let autograd notice that a wrapper which it saved has been changed through its pieces."""
    members = x.shared_data.members() if x.shared_data else [x]
    if x.shared_data:
        x.shared_data.writes += 1
    counted = [member for member in members if member.version_group == x.version_group]
    increment_version(counted)
    # After a write, autograd hangs each view directly under its base, past any views between.
    for member in counted:
        member.view_parent = None
    if x.view_base is None and not views_of(x) and torch.is_grad_enabled():
        x.is_used = False  # The write gave the pieces new nodes, which nothing uses yet.


def use(x: Wrapper) -> list[Tensor]:
    """Return the pieces, for a computation that autograd may record."""
    if torch.is_grad_enabled():
        x.is_used = True
    return x.pieces


def recorded(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function run with gradients on, whatever modes and transforms its caller is under.

    The wrapper's own state must not depend on those. The guards are C++ ones, since Ctrl-C cannot
    interrupt them half way.
    """

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        # Turning inference mode off also turns gradients on.
        with DisableTorchFunction(), torch_internals.outside_transforms(), InferenceMode(False):
            return function(*args, **kwargs)

    return run


def copy_to_first(x: Tensor) -> Tensor:
    """Return the values of `x` on the first device, to be read. A split tensor stays split."""
    if not isinstance(x, Wrapper):
        return x
    resolve(x)
    if isinstance(x, Gathered):
        return x.whole
    return _gather(use(x), x.cut, memory_order(meta_of(x)), torch.is_grad_enabled())


@recorded
def _gather(pieces: list[Tensor], cut: Cut, order: list[int], may_be_saved: bool) -> Tensor:
    """Gather pieces. If a graph may save the copy, later writes to them must reach it."""
    whole = gather(pieces, cut, order)
    if may_be_saved:
        saved_copies.track(pieces, [whole], lambda sources: [gather(sources, cut, order)])
    return whole


def snapshot(x: Tensor) -> Tensor:
    """Return a plain leaf with the values of `x`, which shares neither memory nor graph with it."""
    with DisableTorchFunction(), torch.no_grad():
        whole = copy_to_first(x)
        return whole.detach().clone().requires_grad_(whole.requires_grad)


def make_whole(x: Tensor) -> Tensor:
    """Move the data of `x` and of all its aliases to the first device, where they alias again."""
    if not isinstance(x, Wrapper):
        return x
    if not isinstance(x, Gathered):
        for listener in on_gathered_weight:
            if holds_a_weight(x):
                listener()
        _gather_members(x.shared_data or recorded(Memory)(x))
    assert isinstance(x, Gathered)
    return x.whole


@recorded
def _gather_members(memory: Memory) -> None:
    """Gather the memory once, and make each wrapper that shares it a view of the result."""
    data = gather(memory.pieces, memory.cut, memory_order(memory.whole_meta))
    track_pieces(data, memory.pieces, memory.cut)
    memory.writes += 1  # Writes to `data` will reach the pieces without being counted.
    # Each of these aliases has a version counter of its own, which the members of a group share.
    aliases = {0: data_unlisted(data)}
    for member in memory.members():
        if member.version_group not in aliases:
            aliases[member.version_group] = data.data
        _become_window(member, aliases[member.version_group])


def track_pieces(whole: Tensor, pieces: Sequence[Tensor], cut: Cut) -> None:
    """Pass later writes through `whole.data` on to the pieces, which a graph may have saved."""
    if is_in_a_graph():
        saved_copies.track([whole], pieces, lambda sources: scatter(sources[0], cut))


def _become_window(x: Any, data: Tensor) -> None:
    """Turn `x` into a `Gathered` whose whole has the memory and the version counter of `data`."""
    resolve(x)
    viewed = x.viewed_argument
    if isinstance(viewed, Gathered) and torch_internals.is_alias(viewed.whole, data):
        window = _window(viewed.whole.detach(), meta_of(x)).detach()  # It has the same counter.
        whole = torch_internals.as_custom_functions_view(attach(window, x.pieces, x.cut))
    elif x.view_base is None:
        whole = attach(_window(data, meta_of(x)).detach(), x.pieces, x.cut)
    else:
        # Under its parent, so that a hook there sees this view's gradient.
        is_view_of_view = x.view_parent is not None and x.view_parent.view_base is x.view_base
        whole = _window((x.view_parent if is_view_of_view else x.view_base).whole, meta_of(x))
    if x.pieces[0].retains_grad:
        whole.retain_grad()
    x.earlier = Earlier(graph_pieces(x) or [], whole.grad_fn)
    x.whole, x.since, x.shared_data = whole, next(clock), None
    x.__class__ = Gathered


def _window(data: Tensor, meta: Tensor) -> Tensor:
    """Return the view of `data` that `meta` describes, which may see complex as real or back."""
    if meta.is_complex() and not data.is_complex():
        return torch.view_as_complex(_window(data, torch.view_as_real(meta)))
    if data.is_complex() and not meta.is_complex():
        data = torch.view_as_real(data)
    return data.as_strided(meta.shape, meta.stride(), meta.storage_offset())


def graph_pieces(x: Wrapper) -> list[Tensor] | None:
    """Return the pieces that get the gradient of the present value of `x`.

    There are none if `x` is gathered and has been written to since, or needed no gradient then.
    A weight's gradient always goes to its pieces.
    """
    if is_weight(x):
        return x.pieces
    if earlier := still_earlier(x):
        return earlier.pieces
    return None if isinstance(x, Gathered) else x.pieces


def still_earlier(x: Wrapper) -> Earlier | None:
    """Return `x.earlier`, unless a write has made it void."""
    if x.earlier is None or x.earlier.node is None:
        return None
    front = x.whole if isinstance(x, Gathered) else x.pieces[0]
    return x.earlier if x.earlier.node is front.grad_fn else None


def join(x: Wrapper) -> Tensor:
    """Make an alias of `x` that autograd itself tracks, as one tensor with one gradient."""
    cut = x.cut

    def backward(rows: list[Gradients]) -> Gradients:
        [[gradient]] = rows
        if gradient is None:
            return [None] * len(cut.ranks)
        resolve(gradient)
        if type(gradient) is Split and gradient.cut.is_like(cut):
            return gradient.pieces
        return scatter(copy_to_first(gradient), cut)

    with DisableTorchFunction():
        return cross(use(x), [[detached(x, Pending)]], cut.devices, backward)[0][0]


def from_gradients(gradients: Gradients, cut: Cut) -> Tensor | None:
    """Wrap the gradients of pieces as one split tensor. Return None if no piece has one."""
    pieces = filled(gradients, cut)
    return None if pieces is None else wrap(pieces, cut)


def for_autograd(x: Any) -> Any:
    """Return `x` in a form whose graph C++ code can see, since it does not know of the pieces."""
    return join(x) if type(x) is Split and x.pieces[0].requires_grad else x


def resolve(x: Any) -> None:
    """Turn a `Pending` into a `Split`, and pass on to its pieces what autograd gave the wrapper."""
    if type(x) is Pending:
        _move_graph_to_pieces(x)
        x.__class__ = Split  # type: ignore[assignment]


@recorded
def _move_graph_to_pieces(x: Pending) -> None:
    """Give the pieces the wrapper's own node, or make them leaves if the wrapper is one."""
    if _own(Tensor.grad_fn, x) is not None:
        x.pieces = parts(x, x.pieces, x.cut)
    elif x.wants_grad or _own(Tensor.requires_grad, x):
        Tensor.requires_grad_(x, False)
        x.pieces = [piece.detach().requires_grad_() for piece in x.pieces]


def parts(node: Tensor, pieces: Sequence[Tensor], cut: Cut) -> list[Tensor]:
    """Make aliases of `pieces` whose gradients flow, as one split tensor, to the wrapper `node`."""

    def backward(rows: list[Gradients]) -> Gradients:
        return [for_autograd(from_gradients([gradient for (gradient,) in rows], cut))]

    return [p for (p,) in cross([node], [[p.detach()] for p in pieces], cut.devices, backward)]


def _own(attribute: Any, x: Tensor) -> Any:
    """Read an attribute of the wrapper itself, and not the answer that a rule would give."""
    return attribute.__get__(x)
