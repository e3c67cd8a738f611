"""Gives every device its copy or its piece of an operand, and keeps them for the rest of a step."""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from npu_strategy.parallel import saved_copies, torch_internals
from npu_strategy.parallel.aliases import Watch
from npu_strategy.parallel.broadcasts import broadcast
from npu_strategy.parallel.split import Split, meta_of, use, wrap
from npu_strategy.parallel.split_operands import SplitOperands
from npu_strategy.parallel.torch_internals import DisableTorchFunction
from npu_strategy.parallel.transfers import Cut, memory_order, npu, scatter
from npu_strategy.parallel.weak import follow

# Weights travel, and their gradients are summed, in groups of about this many bytes. Until its sum
# is made, a group's gradients take memory twice.
_GROUP_BYTES = 32 * 2**20
_ORDINARY = (Tensor, nn.Parameter)

# Says what was made of a tensor: pieces, by their cut, or copies, by their devices.
_Key = Cut | tuple[int, ...]
_Stamp = tuple[int, bool, bool]


class Decline(Exception):
    """The rule does not cover this call, so the call runs on the first device."""


def _stamp(tensor: Tensor) -> _Stamp:
    """Return what must stay the same for the copies of a tensor to be used again."""
    return saved_copies.version(tensor), tensor.requires_grad, torch.is_inference_mode_enabled()


class _Entry:
    """The pieces and copies that have been made of one tensor."""

    __slots__ = ("address", "made", "source", "stamp", "tracked", "watch")

    def __init__(self, tensor: Tensor, stamp: _Stamp, on_death: Callable[[Any], object]) -> None:
        has_memory = torch_internals.has_storage(tensor)
        self.source = weakref.ref(tensor, on_death)
        self.stamp, self.address = stamp, tensor.data_ptr() if has_memory else 0
        self.watch = Watch(tensor) if has_memory else None
        self.made: dict[_Key, Sequence[Tensor]] = {}
        self.tracked: set[_Key] = set()
        """The keys whose tensors a graph may have saved, and which `saved_copies` knows of."""

    def is_current(self, stamp: _Stamp) -> bool:
        """Say whether the tensor is still what it was when this entry was made."""
        return stamp == self.stamp and not (self.watch and self.watch.writes())

    def use(self, tensor: Tensor, key: _Key) -> Sequence[Tensor]:
        """Return what was made of `tensor`, for a computation whose graph may save it."""
        made = self.made[key]
        if key not in self.tracked and self.watch and torch.is_grad_enabled():
            self.tracked.add(key)
            saved_copies.track([tensor], made, lambda sources: _make(sources[0], key), self.watch)
        return made


class Placement:
    """Makes and keeps the pieces and copies of one step's operands.

    Args:
        devices: Where whole tensors may be cut to. If empty, none is.
        modules: Their weights travel in groups, which saves a collective for each.
        on_sum: Called each time that a group's gradients are summed.
    """

    def __init__(
        self,
        devices: tuple[int, ...] = (),
        modules: Sequence[nn.Module] = (),
        on_sum: Callable[[], None] | None = None,
    ) -> None:
        self.devices, self._modules, self._on_sum = devices, modules, on_sum
        self.may_cut = bool(devices)
        self.entries: dict[int, _Entry] = {}
        self.split_operands = SplitOperands(modules, on_sum)
        self._groups: dict[int, list[Tensor]] | None = None

    def split(self, x: Tensor, axes: Collection[int]) -> Split:
        """Return the values of `x`, to be read, cut along one of `axes`."""
        is_split = isinstance(x, Split)
        if not axes or not (is_split or self.may_cut):
            raise Decline
        devices = x.cut.devices if isinstance(x, Split) else self.devices
        order = memory_order(meta_of(x) if isinstance(x, Split) else x)
        # Cut the allowed axis that is outermost in memory, which is usually the batch. A wrong
        # choice costs a transfer later, and never changes a result.
        axis = next(axis for axis in order if axis in axes)
        if (length := x.shape[axis]) < 2 or 0 in x.shape:
            raise Decline
        cut = Cut(devices, axis, even_sizes(length, len(devices)), is_forced=is_split)
        result: Split = wrap(list(self.pieces(x, cut)), cut)
        return result

    def pieces(self, tensor: Tensor, cut: Cut) -> Sequence[Tensor]:
        """Return the values of a whole or split tensor, to be read, cut as given."""
        if type(tensor) is Split and tensor.cut.is_like(cut):
            return use(tensor)
        if tensor.shape[cut.axis] != cut.length:
            raise Decline
        if type(tensor) is Split:
            return self.split_operands.pieces(_meeting(tensor, cut), cut)
        entry = self._entry(_on_first(tensor, cut))
        if cut not in entry.made:
            # The next use may need a gradient, even if this one does not.
            with torch.enable_grad():
                entry.made[cut] = scatter(tensor, cut)
        return entry.use(tensor, cut)

    def copies(self, tensor: Tensor, cut: Cut) -> Sequence[Tensor]:
        """Return all the values of a tensor, to be read, on each device that `cut` gives rows."""
        if type(tensor) is Split:
            found = self.split_operands.copies(_meeting(tensor, cut), cut.devices)
        elif tensor.is_cpu:
            found = [tensor] * len(cut.devices)
        else:
            entry = self.entries.get(id(tensor))
            if not (entry and cut.devices in entry.made and entry.is_current(_stamp(tensor))):
                entry = self._copy(_on_first(tensor, cut), cut.devices)
            found = entry.use(tensor, cut.devices)
        return [found[rank] for rank in cut.ranks] if 0 in cut.sizes else found

    def _entry(self, tensor: Tensor) -> _Entry:
        """Return the entry of a tensor, or a new one if the tensor has changed since."""
        entry, stamp = self.entries.get(id(tensor)), _stamp(tensor)
        if entry is None or not entry.is_current(stamp):
            entries, key = self.entries, id(tensor)
            entry = entries[key] = _Entry(tensor, stamp, lambda _: entries.pop(key, None))
        return entry

    def _copy(self, tensor: Tensor, devices: tuple[int, ...]) -> _Entry:
        """Give every device a copy of a tensor, and return its entry.

        A view of a constant becomes the same view of each copy of that constant. Each layer of a
        transformer takes its own view of the rotary tables, which then travel only once.
        """
        base = torch_internals.base_of(tensor)
        if base is None or not _is_much_of(base, tensor):
            return self._broadcast_with_its_group(tensor, devices)
        if devices not in (of_base := self._entry(base)).made:
            of_base = self._broadcast_with_its_group(base, devices)
        entry, start = self._entry(tensor), tensor.storage_offset() - base.storage_offset()
        with torch_internals.DisableTorchDispatch():  # As a transfer is hidden, so is this.
            entry.made[devices] = [
                copy.as_strided(tensor.shape, tensor.stride(), copy.storage_offset() + start)
                for copy in of_base.made[devices]
            ]
        return entry

    def _broadcast_with_its_group(self, tensor: Tensor, devices: tuple[int, ...]) -> _Entry:
        """Copy a tensor to the devices, with the other weights of its group that are due."""
        if self._groups is None:
            self._groups = _group_weights(self._modules, npu(devices[0]))
        # A pass that reaches one member of a group reaches all. If one were no leaf, as under
        # `functional_call`, the pass would go on through whatever made it, used or not. A
        # weight with hooks travels alone, so that they run as soon as its gradient is ready.
        fellows = self._groups.get(id(tensor), ()) if tensor.is_leaf else ()
        group = [(tensor, self._entry(tensor))] + [
            (member, entry)
            for member in fellows
            if member is not tensor and member.is_leaf
            if member.requires_grad == tensor.requires_grad
            and not torch_internals.has_hooks(member)
            if devices not in (entry := self._entry(member)).made
        ]
        on_sum = self._on_sum if id(tensor) in self._groups else None
        with torch.enable_grad():  # The next use may need a gradient, even if this one does not.
            rows = broadcast([member for member, _ in group], devices, on_sum)
        for (_, entry), column in zip(group, zip(*rows, strict=True), strict=True):
            entry.made[devices] = column
        return group[0][1]

    def forget(self, written: Iterable[Tensor]) -> None:
        """Drop what was made from the memory of these tensors, which is about to change."""
        for tensor in written:
            with DisableTorchFunction():
                if tensor.is_cpu or not torch_internals.has_storage(tensor):
                    continue
                size = tensor.untyped_storage().nbytes()
                start = tensor.data_ptr() - tensor.storage_offset() * tensor.itemsize
            for key, entry in list(self.entries.items()):
                if start <= entry.address < start + size or key == id(tensor):
                    self.entries.pop(key, None)
                    if entry.watch and entry.tracked:
                        entry.watch.note_write(follow(entry.source))

    def clear(self) -> None:
        """Free the copies, except those that a graph has saved."""
        self.entries.clear()
        self.split_operands.clear()


def even_sizes(length: int, count: int) -> tuple[int, ...]:
    """Divide `length` among `count` devices. The first ones get what is left over."""
    return tuple(length // count + (rank < length % count) for rank in range(count))


def _is_much_of(base: Tensor, view: Tensor) -> bool:
    """Say whether a view that needs no gradient is a run of at least half its base's elements."""
    if type(base) not in _ORDINARY or base.requires_grad or view.requires_grad:
        return False
    if base.dtype != view.dtype or view.is_complex() or not _can_travel(base, view.device):
        return False
    # After `base.data = other` or `resize_`, a view no longer lies within its base.
    start = view.storage_offset() - base.storage_offset()
    is_within = torch_internals.is_alias(base, view) and 0 <= start <= base.numel() - view.numel()
    is_run = base.is_contiguous() and view.is_contiguous()
    return bool(is_within and is_run and 0 < base.numel() <= 2 * view.numel())


def _make(tensor: Tensor, key: _Key) -> Sequence[Tensor]:
    """Cut a tensor of the first device, or copy it to every device, as `key` says."""
    if isinstance(key, Cut):
        return scatter(tensor, key)
    return [copy for (copy,) in broadcast([tensor], key)]


def _meeting(x: Split, cut: Cut) -> Split:
    """Return a split tensor, or decline the call if it has another first device than `cut`."""
    if x.cut.devices[0] != cut.devices[0]:
        raise Decline
    return x


def _on_first(tensor: Tensor, cut: Cut) -> Tensor:
    """Return the tensor, or decline the call if it is not one that a transfer can take."""
    if not _can_travel(tensor, npu(cut.devices[0])):
        raise Decline
    return tensor


def _can_travel(tensor: Tensor, source: torch.device) -> bool:
    """Say whether a tensor is an ordinary dense one on `source`."""
    return tensor.device == source and tensor.layout is torch.strided and not tensor.is_nested


def _group_weights(modules: Sequence[nn.Module], source: torch.device) -> dict[int, list[Tensor]]:
    """Group the weights in the order of their modules, and return the group for each one's id."""
    groups: dict[int, list[Tensor]] = {}
    for tensors_of in (torch_internals.parameters_of, torch_internals.buffers_of):
        group: list[Tensor] = []
        size = 0
        for tensor in (tensor for module in modules for tensor in tensors_of(module).values()):
            if type(tensor) in _ORDINARY and id(tensor) not in groups:
                if not _can_travel(tensor, source):
                    continue
                if size + tensor.nbytes > _GROUP_BYTES:
                    group, size = [], 0
                group.append(tensor)
                groups[id(tensor)], size = group, size + tensor.nbytes
    return groups
