"""Gives every device its copy or its piece of an operand, and keeps them for the rest of a step."""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from npu_strategy.parallel.split import Split, copy_to_first, meta_of, use, wrap
from npu_strategy.parallel.transfers import Cut, broadcast, memory_order, npu, scatter

# Weights travel, and their gradients are summed, in groups of about this many bytes. Until its sum
# is made, a group's gradients take memory twice.
_GROUP_BYTES = 32 * 2**20
_ORDINARY = (Tensor, nn.Parameter)

# A cut for pieces, and the devices for copies.
_Key = Cut | tuple[int, ...]
_Stamp = tuple[int, bool, bool]


class Decline(Exception):
    """The rule does not cover this call, so the call runs on the first device."""


def _stamp(tensor: Tensor) -> _Stamp:
    version = -1 if tensor.is_inference() else tensor._version
    return version, tensor.requires_grad, torch.is_inference_mode_enabled()


class _Entry:
    """What has been made from one tensor."""

    __slots__ = ("address", "is_in_graph", "made", "source", "stamp")

    def __init__(self, tensor: Tensor, stamp: _Stamp, on_death: Callable[[Any], object]) -> None:
        self.source = weakref.ref(tensor, on_death)
        self.stamp, self.address = stamp, tensor.data_ptr() if torch._C._has_storage(tensor) else 0
        self.made: dict[_Key, Sequence[Tensor]] = {}
        self.is_in_graph = False


class Placement:
    """The operands of one step.

    Args:
        devices: Where whole tensors may be cut to. If empty, none is.
        modules: Their weights travel in groups, which saves a collective for each.
        sizes: The user's cut, for axes whose length is its sum.
    """

    def __init__(
        self,
        devices: tuple[int, ...] = (),
        modules: Sequence[nn.Module] = (),
        sizes: tuple[int, ...] = (),
        on_sum: Callable[[], None] | None = None,
    ) -> None:
        self.devices, self._modules, self._sizes, self._on_sum = devices, modules, sizes, on_sum
        self.may_cut = bool(devices)
        self.entries: dict[int, _Entry] = {}
        self._stale: list[_Entry] = []
        self._groups: dict[int, list[Tensor]] | None = None

    def split(self, x: Tensor, axes: Collection[int]) -> Split:
        """The values of `x`, to be read, cut along one of `axes`."""
        is_split = isinstance(x, Split)
        if not axes or not (is_split or self.may_cut):
            raise Decline
        devices = x.cut.devices if isinstance(x, Split) else self.devices
        order = [a for a in memory_order(meta_of(x) if isinstance(x, Split) else x) if a in axes]
        # The batch is nearly always outermost. If it is not, a later function will cut again.
        axis = next((a for a in order if x.shape[a] == sum(self._sizes)), order[0])
        length, count = x.shape[axis], len(devices)
        if length < 2 or 0 in x.shape:
            raise Decline
        sizes = self._sizes
        if length != sum(sizes) or count != len(sizes):
            sizes = tuple(length // count + (rank < length % count) for rank in range(count))
        cut = Cut(devices, axis, sizes, is_forced=is_split)
        result: Split = wrap(list(self.pieces(x, cut)), cut)
        return result

    def pieces(self, tensor: Tensor, cut: Cut) -> Sequence[Tensor]:
        if type(tensor) is Split and tensor.cut[:4] == cut[:4]:
            return use(tensor)
        if tensor.shape[cut.axis] != cut.length:
            raise Decline
        if type(tensor) is Split:
            return scatter(_on_first(copy_to_first(tensor), cut), cut)
        entry = self._entry(_on_first(tensor, cut))
        entry.is_in_graph |= torch.is_grad_enabled()
        if cut not in entry.made:
            with torch.enable_grad():
                entry.made[cut] = scatter(tensor, cut)
        return entry.made[cut]

    def copies(self, tensor: Tensor, cut: Cut) -> Sequence[Tensor]:
        """One for each piece of the cut."""
        if type(tensor) is Split:
            found = _make(_on_first(copy_to_first(tensor), cut), cut.devices)
        elif tensor.is_cpu:
            found = [tensor] * len(cut.devices)
        else:
            entry = self._entry(tensor)
            if cut.devices not in entry.made:
                self._broadcast_with_its_group(_on_first(tensor, cut), cut.devices)
            entry.is_in_graph |= torch.is_grad_enabled()
            found = entry.made[cut.devices]
        return [found[rank] for rank in cut.ranks] if 0 in cut.sizes else found

    def _entry(self, tensor: Tensor) -> _Entry:
        entry, stamp = self.entries.get(id(tensor)), _stamp(tensor)
        if entry is None or entry.stamp != stamp:
            entries, key = self.entries, id(tensor)
            entry = entries[key] = _Entry(tensor, stamp, lambda _: entries.pop(key, None))
        return entry

    def _broadcast_with_its_group(self, tensor: Tensor, devices: tuple[int, ...]) -> None:
        if self._groups is None:
            self._groups = _group_weights(self._modules, npu(devices[0]))
        is_trained = tensor.requires_grad
        # An unused member of a group would have its hooks called, with no gradient.
        group = [
            (member, entry)
            for member in self._groups.get(id(tensor), [tensor])
            if member is tensor or (member.requires_grad == is_trained and not _has_hooks(member))
            if devices not in (entry := self._entry(member)).made
        ]
        on_sum = self._on_sum if id(tensor) in self._groups else None
        with torch.enable_grad():  # The next use may need a gradient, even if this one does not.
            rows = broadcast([member for member, _ in group], devices, on_sum)
        for (_, entry), column in zip(group, zip(*rows, strict=True), strict=True):
            entry.made[devices] = column

    def forget(self, written: Iterable[Tensor]) -> None:
        """Drop what was made from the memory of these tensors, which is about to change."""
        for tensor in written:
            with torch._C.DisableTorchFunction():
                if tensor.is_cpu or not torch._C._has_storage(tensor):
                    continue
                size = tensor.untyped_storage().nbytes()
                start = tensor.data_ptr() - tensor.storage_offset() * tensor.itemsize
            for key, entry in list(self.entries.items()):
                if start <= entry.address < start + size or key == id(tensor):
                    del self.entries[key]
                    self._stale += [entry] if entry.is_in_graph else []

    def clear(self) -> None:
        """Free the copies. Those that a graph has saved first get any write that autograd missed.

        On one device, backward would see such a write, since it saves the tensor itself.
        """
        stale, self._stale = self._stale, []
        self.entries.clear()
        for entry in stale:
            source = entry.source()
            if source is None or source.is_cpu or _stamp(source)[0] != entry.stamp[0]:
                continue
            for key, old in entry.made.items():
                for copy, new in zip(old, _make(source.detach(), key), strict=True):
                    if source.data_ptr() == entry.address and copy.shape == new.shape:
                        copy.data.copy_(new)
                    else:
                        copy.data = new


def _has_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def _make(tensor: Tensor, key: _Key) -> Sequence[Tensor]:
    if isinstance(key, Cut):
        return scatter(tensor, key)
    return [copy for (copy,) in broadcast([tensor], key)]


def _on_first(tensor: Tensor, cut: Cut) -> Tensor:
    if not _can_travel(tensor, npu(cut.devices[0])):
        raise Decline
    return tensor


def _can_travel(tensor: Tensor, source: torch.device) -> bool:
    return tensor.device == source and tensor.layout is torch.strided and not tensor.is_nested


def _group_weights(modules: Sequence[nn.Module], source: torch.device) -> dict[int, list[Tensor]]:
    groups: dict[int, list[Tensor]] = {}
    for kind in ("_parameters", "_buffers"):
        group: list[Tensor] = []
        size = 0
        for tensor in (tensor for module in modules for tensor in vars(module)[kind].values()):
            if type(tensor) in _ORDINARY and id(tensor) not in groups:
                if not _can_travel(tensor, source):
                    continue
                if size + tensor.nbytes > _GROUP_BYTES:
                    group, size = [], 0
                group.append(tensor)
                groups[id(tensor)], size = group, size + tensor.nbytes
    return groups
