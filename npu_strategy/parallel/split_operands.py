"""Gives every device a copy of a split operand, or a piece of it that is cut in another way.

An activation goes by way of the first device. A sharded weight goes by an all-gather, with the
small weights that follow it in the model. Only the latest groups are kept, and what a layer saves
of them is freed too (`regathering.py`), so no device comes to hold the whole model.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from npu_strategy.parallel import saved_copies, torch_internals
from npu_strategy.parallel.broadcasts import broadcast
from npu_strategy.parallel.regathering import (
    Freeing,
    Group,
    Lockstep,
    Source,
    keep_for_backward,
    latest_within,
    may_free,
)
from npu_strategy.parallel.shard_transfers import Form, all_gather, gather_values, in_rows
from npu_strategy.parallel.split import (
    Memory,
    Split,
    copy_to_first,
    is_sharded,
    is_weight,
    meta_of,
    recorded,
    use,
)
from npu_strategy.parallel.transfers import Cut, gather, memory_order, scatter, transferring
from npu_strategy.parallel.weak import follow

# A group has at most this many bytes, and at most this share of the model's. A weight that is
# larger travels alone.
_GROUP_BYTES, _GROUP_SHARE = 32 * 2**20, 1 / 8

# A sharded tensor's id, and the dtype of its copies.
_Key = tuple[int, torch.dtype]


@dataclass
class _Copies:
    """The copies of one sharded tensor, one for each device."""

    x: Split
    """This keeps its id from being given to another tensor."""
    stamp: Hashable
    tensors: Sequence[Tensor]
    source: Source
    is_tracked: bool = False
    """Whether `saved_copies` knows of them."""


class SplitOperands:
    """Places the operands of one step that are split already, such as sharded weights.

    Args:
        modules: Their sharded weights travel in groups, which saves a collective for each.
        on_sum: Called each time that a group's gradients are summed.
    """

    def __init__(
        self, modules: Sequence[nn.Module], on_sum: Callable[[], None] | None = None
    ) -> None:
        self._modules, self._on_sum = modules, on_sum
        self._groups: list[dict[_Key, _Copies]] = []
        """Those whose copies are kept, the latest used first."""
        self._cast: torch.dtype | None = None
        self._freeing: Freeing | None = None
        self._casts: dict[_Key, tuple[Hashable, list[weakref.ref[Tensor]]]] = {}
        """The stamps and converted pieces of weights, which live while a graph holds them."""

    def pieces(self, x: Split, cut: Cut) -> Sequence[Tensor]:
        """Return the values of `x`, to be read, cut as given."""
        return _by_way_of_the_first(x, cut)

    def copies(self, x: Split, devices: tuple[int, ...]) -> Sequence[Tensor]:
        """Return all the values of `x`, to be read, on each of the devices."""
        if not x.cut.is_sharded or x.cut.devices != devices:
            return _by_way_of_the_first(x, devices)
        may_cast = x.dtype.is_floating_point and x.dtype is not torch.float64
        dtype = self._cast if self._cast is not None and may_cast else x.dtype
        found = self._kept(x, dtype) or self._gather_with_its_group(x, dtype)
        self._weights.note_use(x)
        if self._freeing is not None:
            self._freeing.add(found.source, found.tensors)
        elif torch.is_grad_enabled() and dtype is x.dtype and not found.is_tracked:
            found.is_tracked = True
            saved_copies.track(x.pieces, found.tensors, functools.partial(_copy, found.source.form))
        return found.tensors

    @contextmanager
    def in_a_layer(self, cast: torch.dtype | None) -> Iterator[None]:
        """Within the context, free the copies of sharded weights that autograd saves.

        Args:
            cast: The dtype to which autocast is about to cast them, if it is. They are then cast
                before they travel. Autograd would otherwise save casts that we know nothing of.
        """
        outer = self._cast, self._freeing
        try:
            self._cast = cast
            new = Freeing() if self._freeing is None and may_free() else None
            self._freeing = self._freeing or new
            with new.hooks() if new else nullcontext():
                yield
        finally:
            self._cast, self._freeing = outer

    def clear(self) -> None:
        """Free the copies, at the end of a step and before a backward pass."""
        groups, self._groups, self._casts = self._groups, [], {}
        if groups and groups[0] and torch_internals.current_pass() == -1:
            keep_for_backward([(each.source, each.tensors) for each in groups[0].values()])

    @functools.cached_property
    def _weights(self) -> "_Weights":
        return _Weights(self._modules)

    @functools.cached_property
    def _lockstep(self) -> Lockstep:
        return Lockstep()

    def _kept(self, x: Split, dtype: torch.dtype) -> _Copies | None:
        """Return the copies of `x`, if they are here and it has not changed since they were."""
        for at, group in enumerate(self._groups):
            if (found := group.get((id(x), dtype))) is None:
                continue
            if found.stamp == _stamp(x):
                self._groups.insert(0, self._groups.pop(at))
                return found
            del group[id(x), dtype]
        return None

    def _gather_with_its_group(self, x: Split, dtype: torch.dtype) -> _Copies:
        """Gather `x`, and the weights that are likely to be used next."""
        room = self._weights.group_bytes
        self._groups = latest_within(filter(None, self._groups), _nbytes, room)
        here = {key for group in self._groups for key, _ in group}
        members = [x, *self._weights.next_after(x, here)]
        forms = [Form(m.cut, m.shape, m.dtype, memory_order(meta_of(m))) for m in members]
        pieces = sent = list(map(use, members))
        if is_cast := dtype is not x.dtype:
            sent = [self._cast_pieces(member, dtype) for member in members]
        on_sum = functools.partial(_note_sum, self._on_sum, self._lockstep)
        casts = in_rows(forms, sent) if is_cast else None
        rows = all_gather(forms, in_rows(forms, pieces), casts, on_sum)

        group, copies = Group(x.cut.devices, room, self._lockstep), {}
        columns = zip(*rows, strict=True)
        for member, form, own, tensors in zip(members, forms, sent, columns, strict=True):
            stamp = _stamp(member)
            source = Source(group, form, own, None if is_cast else member.shared_data)
            copies[id(member), dtype] = _Copies(member, stamp, tensors, source)
        self._groups.insert(0, copies)
        return copies[id(x), dtype]

    def _cast_pieces(self, x: Split, dtype: torch.dtype) -> list[Tensor]:
        """Convert the pieces of `x`. A graph that uses a weight many times holds one conversion."""
        stamp, earlier = self._casts.get((id(x), dtype), (None, []))
        pieces = [piece for each in earlier if (piece := follow(each)) is not None]
        if len(pieces) != len(x.pieces) or stamp != _stamp(x):
            with transferring():
                pieces = [piece.to(dtype) for piece in x.pieces]
            if is_weight(x):
                self._casts[id(x), dtype] = _stamp(x), list(map(weakref.ref, pieces))
        return pieces


class _Weights:
    """The sharded weights of a step's modules, in the order in which they are likely to be used.

    A wrong guess costs bytes or collectives, and never changes a result.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._places: dict[int, tuple[list[Any], int]] = {}
        """For each weight's id, the list of those of its kind, and its position there."""
        kinds: dict[Hashable, list[Any]] = {}
        for module in modules:
            # Autocast casts other weights, and leaves tables as they are.
            is_table = isinstance(module, nn.Embedding)
            for weight in torch_internals.parameters_of(module).values():
                if is_sharded(weight) and id(weight) not in self._places:
                    alike = kinds.setdefault((_kind(weight), is_table), [])
                    self._places[id(weight)] = alike, len(alike)
                    alike.append(weight)
        total = sum(_size(weight) for alike in kinds.values() for weight in alike)
        self.group_bytes = min(_GROUP_BYTES, int(total * _GROUP_SHARE))
        self._task = torch_internals.current_pass()
        self._not_due: set[int] = set()
        """The weights that were sent ahead and not used, or that this pass is done with."""

    def next_after(self, x: Split, here: set[int]) -> list[Split]:
        """List the weights to send along with `x`. Those whose ids are `here` need no sending."""
        if self._task != torch_internals.current_pass():
            self._task, self._not_due = torch_internals.current_pass(), set()
        alike, position = self._places.get(id(x), ([], 0))
        found, room = [], self.group_bytes - _size(x)
        for at in range(position + 1, len(alike)):
            weight = alike[at]
            if id(weight) in here or id(weight) in self._not_due:
                break
            if not is_sharded(weight) or _kind(weight) != _kind(x) or not weight.pieces[0].is_leaf:
                continue  # It has changed within the step, or `functional_call` has put it here.
            if (room := room - _size(weight)) < 0:
                break
            found.append(weight)
        self._not_due.update(map(id, found))
        return found if x.pieces[0].is_leaf else []

    def note_use(self, x: Split) -> None:
        """Note that a layer has used `x`.

        A step may call the model again, as generation does. A backward pass recomputes the layers
        from the last to the first, so it needs no weight again that follows the present one.
        """
        if self._task == -1:
            self._not_due.discard(id(x))
        else:
            self._not_due.add(id(x))


def _kind(x: Split) -> Hashable:
    """Return what the members of a group must have in common."""
    return x.dtype, x.cut.devices, x.pieces[0].requires_grad


def _size(x: Split) -> int:
    return int(x.shape.numel() * x.dtype.itemsize)


def _nbytes(group: dict[_Key, _Copies]) -> int:
    """Count the bytes that a group takes on each device."""
    return sum(copies.tensors[0].nbytes for copies in group.values())


def _stamp(x: Split) -> Hashable:
    """Return what must stay the same for the copies of `x` to be used again."""
    memory = x.shared_data = x.shared_data or recorded(Memory)(x)
    first = x.pieces[0]
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return memory, memory.writes, id(first), first.requires_grad, modes


def _note_sum(on_sum: Callable[[], None] | None, lockstep: Lockstep) -> None:
    """Report a sum of gradients. Through this function's arguments, a graph holds `lockstep`."""
    if on_sum is not None:
        on_sum()


def _copy(form: Form, pieces: Sequence[Tensor]) -> list[Tensor]:
    """Give every device the values of one sharded tensor."""
    return [copy for (copy,) in gather_values([form], in_rows([form], [pieces]))]


def _by_way_of_the_first(x: Split, key: Cut | tuple[int, ...]) -> Sequence[Tensor]:
    """Gather a split tensor, and then cut it or copy it to every device, as `key` says."""

    def send(whole: Tensor) -> Sequence[Tensor]:
        if isinstance(key, Cut):
            return scatter(whole, key)
        return [copy for (copy,) in broadcast([whole], key)]

    own, made = x.cut, send(copy_to_first(x))
    if torch.is_grad_enabled():
        saved_copies.track(x.pieces, made, lambda pieces: send(gather(pieces, own)))
    return made
