"""Gives every device its copy or its piece of an operand, and keeps them for the rest of a step."""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_strategy.parallel import saved_copies, torch_internals
from npu_strategy.parallel.aliases import Watch
from npu_strategy.parallel.broadcasts import AddUp, attach_copies, send
from npu_strategy.parallel.split import Split, meta_of, use, wrap
from npu_strategy.parallel.split_operands import SplitOperands
from npu_strategy.parallel.torch_internals import DisableTorchDispatch, DisableTorchFunction
from npu_strategy.parallel.transfers import Cut, memory_order, npu, scatter
from npu_strategy.parallel.weak import follow
from npu_strategy.parallel.weights import ORDINARY, Weights, can_travel, detached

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

    __slots__ = ("address", "kept", "made", "source", "stamp", "tracked", "watch")

    def __init__(self, tensor: Tensor, stamp: _Stamp, on_death: Callable[[Any], object]) -> None:
        has_memory = torch_internals.has_storage(tensor)
        self.source = weakref.ref(tensor, on_death)
        self.stamp, self.address = stamp, tensor.data_ptr() if has_memory else 0
        self.watch = Watch(tensor) if has_memory else None
        self.made: dict[_Key, Sequence[Tensor]] = {}
        self.tracked: set[_Key] = set()
        """The keys whose tensors a graph may have saved, so that a write must reach them."""
        self.kept: Sequence[Tensor] | None = None
        """Earlier copies on the other devices, which were found equal after `watch` was set."""

    def is_current(self, stamp: _Stamp) -> bool:
        """Say whether the tensor is still what it was when this entry was made."""
        return stamp == self.stamp and not (self.watch and self.watch.writes())


class Placement:
    """Makes and keeps the pieces and copies of one step's operands.

    Args:
        devices: Where whole tensors may be cut to. If empty, none is.
        weights: They travel in groups, which saves a collective for each, and their copies may
            last beyond the step.
    """

    def __init__(self, devices: tuple[int, ...] = (), weights: Weights | None = None) -> None:
        self.devices, self._weights = devices, weights
        self.may_cut = bool(devices)
        self.entries: dict[int, _Entry] = {}
        modules, on_sum = (weights.modules, weights.sums.count) if weights else ((), None)
        self.split_operands = SplitOperands(modules, on_sum)
        self._has_compared = False
        self.autocast_to: torch.dtype | None = None
        """Set during a call whose operands autocast is about to convert to this dtype."""
        self._casts: dict[tuple[int, torch.dtype], tuple[Sequence[Tensor], list[Tensor]]] = {}
        """For a weight's id and a dtype: its copies, and what they were converted to."""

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
        if cut not in entry.tracked and entry.watch and torch.is_grad_enabled():
            entry.tracked.add(cut)
            saved_copies.track([tensor], entry.made[cut], partial(_cut_again, cut), entry.watch)
        return entry.made[cut]

    def copies(self, tensor: Tensor, cut: Cut) -> Sequence[Tensor]:
        """Return all the values of a tensor, to be read, on each device that `cut` gives rows."""
        if type(tensor) is Split:
            if len(tensor.pieces) == 1 and [*tensor.cut.holders] == [*cut.holders]:
                return use(tensor)  # All of it lies on the only device that needs it.
            found = self.split_operands.copies(_meeting(tensor, cut), cut.devices)
        elif tensor.is_cpu:
            found = [tensor] * len(cut.devices)
        else:
            entry = self.entries.get(id(tensor))
            if not (entry and cut.devices in entry.made and entry.is_current(_stamp(tensor))):
                entry = self._copy(_on_first(tensor, cut), cut.devices)
            found = entry.made[cut.devices]
            if torch.is_grad_enabled():
                entry.tracked.add(cut.devices)
            if self.autocast_to is not None:
                found = self._cast(tensor, found, self.autocast_to)
        return [found[rank] for rank in cut.ranks] if 0 in cut.sizes else found

    def _cast(self, tensor: Tensor, copies: Sequence[Tensor], to: torch.dtype) -> Sequence[Tensor]:
        """Convert the copies of a tensor once, if autocast would do so for the tensor itself.

        Autocast keeps what it made of a leaf that needs a gradient, but a copy is no leaf.
        """
        is_weight = tensor.requires_grad and tensor.is_leaf and tensor.dtype is torch.float32
        if not is_weight or torch_internals.base_of(tensor) is not None:
            return copies
        known = self._casts.get((id(tensor), to))
        if known is None or known[0] is not copies:
            with (
                DisableTorchDispatch(),
                torch.enable_grad(),
            ):  # As a transfer is hidden, so is this.
                known = self._casts[id(tensor), to] = copies, [copy.to(to) for copy in copies]
        return known[1]

    def _entry(self, tensor: Tensor) -> _Entry:
        """Return the entry of a tensor, or a new one if the tensor has changed since."""
        entry, stamp = self.entries.get(id(tensor)), _stamp(tensor)
        if entry is None or not entry.is_current(stamp):
            entries, key = self.entries, id(tensor)
            entry = entries[key] = _Entry(tensor, stamp, lambda _: entries.pop(key, None))
        return entry

    def _copy(self, tensor: Tensor, devices: tuple[int, ...]) -> _Entry:
        """Give every device a copy of a tensor, and return its entry.

        A view becomes the same view of each copy of its base. Each layer of a transformer takes its
        own view of the rotary tables, which then travel only once. A view's gradient is still
        summed for that view, whose hooks must see it.
        """
        base = torch_internals.base_of(tensor)
        if base is None or not _lies_in(base, tensor):
            return self._copy_with_its_group(tensor, devices)
        if devices not in (of_base := self._entry(base)).made:
            is_lasting = self._weights is not None and id(base) in self._weights.lasting
            if not is_lasting and base.numel() > 2 * tensor.numel():
                return self._copy_with_its_group(tensor, devices)
            of_base = self._copy_with_its_group(base, devices)
        entry, start = self._entry(tensor), tensor.storage_offset() - base.storage_offset()
        with DisableTorchDispatch(), torch.no_grad():  # As a transfer is hidden, so is this.
            views = [
                copy.as_strided(tensor.shape, tensor.stride(), copy.storage_offset() + start)
                for copy in of_base.made[devices][1:]
            ]
        _hand_out([tensor], [entry], [[view] for view in detached([tensor, *views])], devices)
        return entry

    def _copy_with_its_group(self, tensor: Tensor, devices: tuple[int, ...]) -> _Entry:
        """Copy a tensor to the devices, with the other weights of its group that are due."""
        weights = self._weights
        if weights is None or devices != self.devices or id(tensor) not in weights.groups:
            entry = self._entry(tensor)
            _hand_out([tensor], [entry], send([tensor], devices), devices)
            return entry
        if not self._has_compared:
            self._take_up_kept_copies(weights)
        # A pass that reaches one member of a group reaches all. If one were no leaf, as under
        # `functional_call`, the pass would go on through whatever made it, used or not. A
        # weight with hooks travels alone, so that they run as soon as its gradient is ready.
        tensors, entries, requires_grad = [tensor], [self._entry(tensor)], tensor.requires_grad
        source = tensor.device
        for member in weights.groups[id(tensor)] if tensor.is_leaf else ():
            is_alike = member.is_leaf and member.requires_grad == requires_grad
            if member is tensor or not is_alike or torch_internals.has_hooks(member):
                continue
            if member.device != source:  # The step has offloaded it since the groups were made.
                continue
            if devices not in (entry := self._entry(member)).made:
                tensors.append(member)
                entries.append(entry)
        rows = _kept_or_sent(weights, tensors, entries)
        _hand_out(tensors, entries, rows, devices, weights.add_up)
        return entries[0]

    def _take_up_kept_copies(self, weights: Weights) -> None:
        """Give each weight's entry the copies that were kept of it, if they are still equal."""
        entries: dict[int, _Entry] = {}
        found = weights.compared_copies(lambda w: entries.setdefault(id(w), self._entry(w)))
        for key, copies in found.items():
            entries[key].kept = copies
        self._has_compared = True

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

    def expect_recomputation(self) -> None:
        """Note that the backward pass will probably use the weights again."""
        if self._weights is not None:
            self._weights.will_recompute = True

    def clear(self) -> None:
        """Free the copies, except those that a graph has saved or that are kept for later.

        The step calls this before code runs whose writes it does not see.
        """
        weights = self._weights
        try:
            if weights is not None and weights.will_recompute:
                with DisableTorchFunction():
                    weights.set_aside(self._copied(weights))
        finally:
            self._has_compared = False
            self.entries.clear()
            self.split_operands.clear()
            self.drop_casts()

    def _copied(self, weights: Weights) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
        """Yield each weight that has copies and has not changed since, with those copies."""
        for key, entry in list(self.entries.items()):
            weight = follow(entry.source) if key in weights.groups else None
            if (
                weight is not None
                and self.devices in entry.made
                and entry.is_current(_stamp(weight))
            ):
                yield weight, entry.made[self.devices]

    def clear_all_but_weights(self) -> None:
        """Free the copies that the next layer's recomputation is unlikely to use.

        A nested backward pass is about to start, whose hooks may write to their weights unseen.
        """
        groups = self._weights.groups if self._weights else {}
        for key, entry in list(self.entries.items()):
            weight = follow(entry.source) if key in groups else None
            if weight is None or (entry.made and torch_internals.has_hooks(weight)):
                self.entries.pop(key, None)
        self.split_operands.clear()

    def drop_casts(self) -> None:
        """Free the converted copies, as autocast frees its own when its block ends."""
        self._casts.clear()

    def end_pass(self) -> None:
        """Free the copies that the recomputations of a backward pass have shared."""
        if self._weights is not None:
            self._weights.end_pass()
        self.clear()


def even_sizes(length: int, count: int) -> tuple[int, ...]:
    """Divide `length` among `count` devices. The first ones get what is left over."""
    return tuple(length // count + (rank < length % count) for rank in range(count))


def _lies_in(base: Tensor, view: Tensor) -> bool:
    """Say whether the same view of a copy of `base` can serve as a copy of `view`."""
    if type(base) not in ORDINARY or not can_travel(base, view.device) or not base.is_contiguous():
        return False
    if base.dtype != view.dtype or view.is_complex() or view.is_neg() or base.is_neg():
        return False
    axes = [(size, step) for size, step in zip(view.shape, view.stride(), strict=True) if size != 1]
    if not all(size and step for size, step in axes):  # It is empty, or expanded.
        return False
    # After `base.data = other` or `resize_`, a view no longer lies within its base.
    start = view.storage_offset() - base.storage_offset()
    last = start + sum((size - 1) * step for size, step in axes)
    return bool(torch_internals.is_alias(base, view) and start >= 0 and last < base.numel())


def _kept_or_sent(
    weights: Weights, tensors: list[Tensor], entries: list[_Entry]
) -> Sequence[Sequence[Tensor]]:
    """Return `copies[rank][position]`, in no graph. Only weights without kept copies are sent."""
    missing = [tensor for tensor, entry in zip(tensors, entries, strict=True) if not entry.kept]
    if len(missing) == len(tensors):
        return weights.send(tensors)
    sent = zip(*weights.send(missing), strict=True) if missing else iter(())
    columns = [
        detached([tensor, *entry.kept]) if entry.kept else next(sent)
        for tensor, entry in zip(tensors, entries, strict=True)
    ]
    return list(zip(*columns, strict=True))


def _hand_out(
    tensors: list[Tensor],
    entries: list[_Entry],
    rows: Sequence[Sequence[Tensor]],
    devices: tuple[int, ...],
    own_sum: AddUp | None = None,
) -> None:
    """Hang new copies in the graph, follow later writes to their sources, and enter them."""
    with torch.enable_grad():  # The next use may need a gradient, even if this one does not.
        rows = attach_copies(tensors, rows, devices, own_sum)
    watches = [entry.watch for entry in entries if entry.watch]
    if len(watches) == len(entries):
        saved_copies.track_broadcast(tensors, watches, rows, partial(_copy_again, devices))
    for entry, column in zip(entries, zip(*rows, strict=True), strict=True):
        entry.made[devices] = column


def _cut_again(cut: Cut, sources: list[Tensor]) -> Sequence[Tensor]:
    return scatter(sources[0], cut)


def _copy_again(devices: tuple[int, ...], sources: list[Tensor]) -> Sequence[Tensor]:
    return [copy for (copy,) in send(sources, devices)]


def _meeting(x: Split, cut: Cut) -> Split:
    """Return a split tensor, or decline the call if it has another first device than `cut`."""
    if x.cut.devices[0] != cut.devices[0]:
        raise Decline
    return x


def _on_first(tensor: Tensor, cut: Cut) -> Tensor:
    """Return the tensor, or decline the call if it is not one that a transfer can take."""
    if not can_travel(tensor, npu(cut.devices[0])):
        raise Decline
    return tensor
