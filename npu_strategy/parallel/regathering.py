"""Frees the copies of sharded weights that a layer saves, and gathers them again for backward.

While a layer runs, a hook on saved tensors keeps a `_Place` instead of any view of such a copy.
Its `Source` has the pieces, which the devices hold in any case. The first place that backward
unpacks gathers its whole group on all the devices, and only the latest groups are kept.

A hook turns off autograd's check for writes to what was saved, so both kinds of record make it.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from npu_strategy.parallel import torch_internals
from npu_strategy.parallel.crossing import Streams
from npu_strategy.parallel.saved_copies import version
from npu_strategy.parallel.shard_transfers import Form, gather_values, in_rows
from npu_strategy.parallel.split import Memory
from npu_strategy.parallel.torch_internals import DisableTorchDispatch, DisableTorchFunction
from npu_strategy.parallel.weak import LiveSet

T = TypeVar("T")


def latest_within(groups: Iterable[T], size_of: Callable[[T], int], room: int) -> list[T]:
    """Return the groups that may stay while another is gathered. The latest used come first.

    One that does not fit is passed over, so that large weights do not push out a group of adapters.
    """
    kept = []
    for group in groups:
        if (size := size_of(group)) <= room:
            kept.append(group)
            room -= size
    return kept


class Lockstep:
    """Lives for as long as a graph may gather sharded weights, or sum many sets of gradients.

    Backward must then run on one thread. With a thread for each device, one could run far ahead,
    and would pile up its own whole gradients and the copies that it has gathered for the others.
    """

    _living: LiveSet["Lockstep"] = LiveSet()
    running = threading.RLock()
    """Held during such a backward pass. Another thread waits for it to use a weight's `grad`."""

    def __init__(self) -> None:
        self._living.add(self)

    @classmethod
    def is_needed(cls) -> bool:
        """Say whether there is any such graph."""
        return bool(cls._living)


class Group:
    """Weights that were gathered together. It keeps none of them alive.

    Args:
        devices: Where they are gathered.
        room: How many bytes of other groups' copies may stay while this one is gathered.
        lockstep: That of the step.
    """

    def __init__(self, devices: Sequence[int], room: int, lockstep: Lockstep) -> None:
        self.room, self.streams, self._lockstep = room, Streams(devices), lockstep
        self.members: list[weakref.ref[Source]] = []

    def sources(self) -> list["Source"]:
        """List the members that a graph may still ask for."""
        return [source for member in self.members if (source := member()) is not None]

    def nbytes(self) -> int:
        """Count the bytes that each device holds of the copies that are there for backward."""
        return sum(copy.nbytes for source in self.sources() for copy in source.copies[:1])

    def free(self) -> None:
        """Drop those copies."""
        for source in self.sources():
            source.copies = ()


class Source:
    """The pieces from which the copies of one weight were made.

    Args:
        group: The weights that travelled with it.
        form: The weight's form.
        pieces: Its own pieces, or their casts. One device would have saved a cast too, which no
            later write to the weight changes.
        memory: What counts the writes to the pieces, unless they are casts.
    """

    def __init__(
        self, group: Group, form: Form, pieces: Sequence[Tensor], memory: Memory | None
    ) -> None:
        self.group, self.form, self._memory = group, form, memory
        self._pieces, self._versions = pieces, list(map(version, pieces))
        with DisableTorchDispatch():
            self._aliases = list(map(Tensor.detach, pieces))
        """These keep the old memory after `weight.data = new`, as a saved view of it does."""
        self.copies: Sequence[Tensor] = ()
        self._seen = self._writes()
        """The count of writes when the copies were last gathered."""
        self._task = -1
        """The backward pass that last had the copies."""
        group.members.append(weakref.ref(self))

    def copy_on(self, rank: int, is_view: bool) -> Tensor:
        """Return what one device would now read from the weight that it saved, or from a view."""
        for piece, expected in zip(self._pieces, self._versions, strict=True):
            _check_version(piece, expected, self.form.shape)
        if not is_view and self._was_assigned():
            return _gather(self.group, [self], [self._pieces])[0][rank]
        if torch_internals.current_pass() == -1:  # Someone looks at a node's saved tensors.
            return _gather(self.group, [self], [self._aliases])[0][rank]
        self._task, copies = torch_internals.current_pass(), self.copies
        if not copies or self._seen != self._writes():
            copies = self._gather_with_its_group()
        _window.put_first(self.group)
        return copies[rank]

    def _writes(self) -> int:
        return self._memory.writes if self._memory else 0

    def _was_assigned(self) -> bool:
        """Say whether `weight.data = new` has given the pieces other memory."""
        return list(map(Tensor.data_ptr, self._pieces)) != list(map(Tensor.data_ptr, self._aliases))

    def _gather_with_its_group(self) -> Sequence[Tensor]:
        """Return new copies of this weight, and gather those of its group that this pass lacks."""
        _window.make_room(self.group.room)
        others = (each for each in self.group.sources() if not each.copies)
        due = [self, *(each for each in others if each._task != self._task)]
        columns = _gather(self.group, due, [source._aliases for source in due])
        for source, copies in zip(due, columns, strict=True):
            source.copies, source._seen, source._task = copies, source._writes(), self._task
        return columns[0]


def keep_for_backward(copies: Sequence[tuple[Source, Sequence[Tensor]]]) -> None:
    """Keep the copies of the last group that a step used, since backward begins with those.

    They go when the graph does, or when another step ends.
    """
    _window.make_room(0)
    with DisableTorchFunction(), DisableTorchDispatch():
        for source, own in copies:
            source.copies = list(map(Tensor.detach, own))
    _window.put_first(copies[0][0].group)


def _gather(
    group: Group, sources: Sequence[Source], pieces: Sequence[Sequence[Tensor]]
) -> list[Sequence[Tensor]]:
    """Return each source's copy for each device, made on the streams of the forward pass."""
    forms = [source.form for source in sources]
    with group.streams.restored():
        return list(zip(*gather_values(forms, in_rows(forms, pieces)), strict=True))


class _Window:
    """The groups whose copies are there for backward, of all graphs, the latest used first."""

    def __init__(self) -> None:
        self._groups: list[weakref.ref[Group]] = []
        self._task = -1

    def _living(self) -> list[Group]:
        return [group for each in self._groups if (group := each()) is not None]

    def put_first(self, group: Group) -> None:
        """Note that a group has just been used."""
        others = (other for other in self._living() if other is not group)
        self._groups = list(map(weakref.ref, [group, *others]))
        if (task := torch_internals.current_pass()) not in (-1, self._task):
            self._task = task
            torch_internals.after_this_pass(lambda: self.make_room(0))

    def make_room(self, room: int) -> None:
        """Free all but `room` bytes of copies."""
        groups = self._living()
        kept = latest_within(filter(Group.nbytes, groups), Group.nbytes, room)
        for group in groups:
            if group not in kept:
                group.free()
        self._groups = list(map(weakref.ref, kept))


_window = _Window()


class _Place(NamedTuple):
    """Stands for a saved copy of a weight, or for a view of one."""

    source: Source
    rank: int
    view: tuple[Any, ...] | None
    """The arguments of `as_strided`. None stands for the copy itself."""

    def unpack(self) -> Tensor:
        copy = self.source.copy_on(self.rank, self.view is not None)
        return copy if self.view is None else copy.as_strided(*self.view)


class _Kept(NamedTuple):
    """Any other saved tensor."""

    tensor: Tensor
    version: int

    def unpack(self) -> Tensor:
        _check_version(self.tensor, self.version, self.tensor.shape)
        return self.tensor


def _check_version(tensor: Tensor, expected: int, shape: Sequence[int]) -> None:
    """Raise autograd's own error if a saved tensor has been written to."""
    if (found := version(tensor)) != expected:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace"
            f" operation: [{tensor.dtype} {list(shape)}] is at version {found}; expected version"
            f" {expected} instead."
        )


def _unpack(packed: _Place | _Kept) -> Tensor:
    with DisableTorchFunction(), DisableTorchDispatch():
        return packed.unpack()


class Freeing:
    """Keeps one call of a layer from saving the copies that it is given."""

    def __init__(self) -> None:
        self._copies: dict[torch.UntypedStorage, tuple[Tensor, Source, int]] = {}
        self._first_node = torch_internals.next_sequence_number()

    def add(self, source: Source, copies: Sequence[Tensor]) -> None:
        """Note a weight's copies, one for each device."""
        for rank, copy in enumerate(copies):
            self._copies[copy.untyped_storage()] = copy, source, rank

    @contextmanager
    def hooks(self) -> Iterator[None]:
        """Set the hooks within the context, before which none may be set."""
        own = weakref.proxy(self)  # A graph holds both hooks, and must not hold the copies.
        hooks = saved_tensors_hooks(lambda tensor: own.pack(tensor), _unpack)
        try:
            with hooks:
                yield
        except BaseException:
            if _are_hooks_set():  # Ctrl-C came while `hooks` was being entered or left.
                hooks.__exit__()
            raise

    def pack(self, tensor: Tensor) -> _Place | _Kept:
        """Return what a graph should keep of a tensor that the layer saves."""
        with DisableTorchFunction(), DisableTorchDispatch():
            is_plain = torch_internals.has_storage(tensor) and not tensor.is_conj()
            if is_plain and (found := self._copies.get(tensor.untyped_storage())):
                copy, source, rank = found
                if tensor is copy:
                    return _Place(source, rank, None)
                if tensor.dtype == copy.dtype and not tensor.is_neg():
                    view = tensor.shape, tensor.stride(), tensor.storage_offset()
                    return _Place(source, rank, view)
            # An output must not hold its own node. An operand is kept as the object that it is, as
            # autograd keeps it, so that backward sees an assignment to its `data`.
            node = tensor.grad_fn
            is_new = node is not None and torch_internals.sequence_number(node) >= self._first_node
            return _Kept(tensor.detach() if is_new else tensor, version(tensor))


def may_free() -> bool:
    """Say whether the copies that a layer saves now are for us to free.

    They are not if hooks on saved tensors are set already. Those must see all that one device
    would show them, and checkpointing's free the copies anyway. What a backward pass runs again is
    about to be used, so to free its copies would only gather them a third time.
    """
    if not torch.is_grad_enabled() or torch_internals.current_pass() != -1:
        return False
    return torch_internals.may_hook_saved_tensors() and not _are_hooks_set()


def _are_hooks_set() -> bool:
    """Say whether this thread has hooks on saved tensors. They must not be forbidden.

    To forbid them raises if there are any. This can go with torch 2.7, which lacks
    `_top_saved_tensors_default_hooks`.
    """
    try:
        torch_internals.forbid_hooks_on_saved_tensors("")
    except RuntimeError:
        return True
    finally:
        torch_internals.allow_hooks_on_saved_tensors()
    return False
