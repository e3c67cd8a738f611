"""A step's weights: which of them travel together, and whose copies are kept after the step."""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from npu_strategy.comm import buffers
from npu_strategy.parallel import comparison, torch_internals
from npu_strategy.parallel.accumulation import GradientSums
from npu_strategy.parallel.broadcasts import AddUp, send
from npu_strategy.parallel.crossing import Gradients, Streams
from npu_strategy.parallel.kept_copies import KeptCopies
from npu_strategy.parallel.regathering import Lockstep
from npu_strategy.parallel.split import Split
from npu_strategy.parallel.transfers import npu
from npu_strategy.parallel.weak import LiveSet

# Weights travel, and their gradients are summed, in groups of about this many bytes. Until its sum
# is made, a group's gradients take memory twice.
_GROUP_BYTES = 32 * 2**20
# A comparison makes the host wait. Copies that are less than this share of all the weights' bytes,
# such as a plain training step's buffers, are sent again instead.
_SHARE_WORTH_KEEPING = 0.1
# A device's thread may run ahead in backward, and hold the weights' gradients once for each call.
# So a pass through more calls than this runs on one thread.
_CALLS_WITH_THREADS = 2

ORDINARY = (Tensor, nn.Parameter)


def can_travel(tensor: Tensor, source: torch.device) -> bool:
    """Say whether a tensor is an ordinary dense one on `source`."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return tensor.device == source and is_dense and not buffers.stands_for_others(type(tensor))


class _Awaited:
    """Sums the gradients of one call's copies. It lives for as long as that call's graph does."""

    def __init__(self, sums: GradientSums, lockstep: Lockstep | None) -> None:
        self._sums, self._lockstep = sums, lockstep

    def __call__(self, weights: Sequence[Tensor], rows: list[Gradients]) -> Gradients:
        return self._sums.add_up(weights, rows)


class Round:
    """Counts the calls whose graphs await one backward pass.

    A siamese network makes two, and an unrolled one makes many. The last round's count is the guess
    for this one's. A wrong guess costs a transfer or a comparison, and never changes a result.
    """

    def __init__(self) -> None:
        self.calls, self.expected, self._arrivals = 0, 1, 0
        self._awaited: LiveSet[_Awaited] = LiveSet()

    def add_call(self, sums: GradientSums) -> AddUp:
        """Count a call, and return what its graph must use to sum gradients."""
        if sums.arrivals != self._arrivals:  # A backward pass has ended the round.
            self._awaited, self.expected, self._arrivals = LiveSet(), self.calls, sums.arrivals
        self.calls = len(list(self._awaited)) + 1
        awaited = _Awaited(sums, Lockstep() if self.calls > _CALLS_WITH_THREADS else None)
        self._awaited.add(awaited)
        return awaited


class Weights:
    """The parameters and buffers of one step that are whole on the first device.

    Args:
        devices: Where their copies go.
        modules: The step's modules.
        kept: The copies that last from one step to the next.
        sums: Adds up the copies' gradients.
        this_round: The earlier steps that still await a backward pass.
    """

    def __init__(
        self,
        devices: tuple[int, ...],
        modules: Sequence[nn.Module],
        kept: KeptCopies,
        sums: GradientSums,
        this_round: Round,
    ) -> None:
        self.devices, self.modules, self.sums, self._kept = devices, modules, sums, kept
        self.add_up: AddUp = sums.add_up
        """What a graph calls to sum the gradients of the copies."""
        self._is_update_due = False
        if torch.is_grad_enabled():
            self.add_up = this_round.add_call(sums)
            is_last = this_round.calls == this_round.expected
            self._is_update_due = is_last and not sums.is_accumulating
        self.will_recompute = False
        """Whether the backward pass is likely to use the weights again, as in checkpointing."""
        self._for_recomputation = KeptCopies()

    @functools.cached_property
    def _all(self) -> dict[int, Tensor]:
        """Every parameter and then every buffer, by id, in the order of their modules."""
        return {
            id(tensor): tensor
            for tensors_of in (torch_internals.parameters_of, torch_internals.buffers_of)
            for module in self.modules
            for tensor in tensors_of(module).values()
            if type(tensor) is Split or (type(tensor) in ORDINARY and not tensor.is_nested)
        }

    @functools.cached_property
    def groups(self) -> dict[int, list[Tensor]]:
        """The group of each weight, by id. Frozen weights are grouped apart from trained ones."""
        groups: dict[int, list[Tensor]] = {}
        filling: dict[tuple[type, bool], tuple[list[Tensor], int]] = {}
        source = npu(self.devices[0])
        for key, tensor in self._all.items():
            if type(tensor) is not Split and can_travel(tensor, source):
                kind, size = (type(tensor), tensor.requires_grad), tensor.nbytes
                group, total = filling.get(kind) or ([], 0)
                if total + size > _GROUP_BYTES:
                    group, total = [], 0
                group.append(tensor)
                groups[key], filling[kind] = group, (group, total + size)
        return groups

    @functools.cached_property
    def lasting(self) -> set[int]:
        """The ids of the weights whose copies are kept, because no optimizer will change them."""
        weights = (self._all[key] for key in self.groups)
        steady = [w for w in weights if not (self._is_update_due and w.requires_grad)]
        promising = list(filter(self._kept.is_promising, steady))
        return set(map(id, promising)) if self._are_worth_keeping(promising) else set()

    def _are_worth_keeping(self, weights: Sequence[Tensor]) -> bool:
        return bool(weights) and _size(weights) >= _SHARE_WORTH_KEEPING * _size(self._all.values())

    def send(self, weights: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        """Return `copies[rank][position]`, in no graph, and keep those that should last."""
        if self.lasting.isdisjoint(map(id, weights)):
            return send(weights, self.devices)
        with torch_internals.InferenceMode(False):  # A graph cannot save an inference tensor.
            first, *others = send(weights, self.devices)
        streams = Streams(self.devices)
        for weight, *copies in zip(weights, *others, strict=True):
            if id(weight) in self.lasting:
                self._kept.keep(weight, copies, streams)
        return [first, *(detached(row) for row in others)]

    def compared_copies(self, watch: Callable[[Tensor], object]) -> dict[int, Sequence[Tensor]]:
        """Return the kept copies that equal their weights now, by the weights' ids.

        `watch` is called with each weight before it is compared, and must notice later writes.
        """
        stores = self._for_recomputation, self._kept
        if not any(stores):
            return {}
        source = npu(self.devices[0])
        weights = {key: self._all[key] for key in self.groups if can_travel(self._all[key], source)}
        found = stores[0].candidates(weights) | stores[1].candidates(weights)
        sources = [weights[key] for key in found]
        if not self._are_worth_keeping(sources):
            return {}
        for weight in sources:
            watch(weight)
        results = comparison.are_equal(sources, [copies[0] for copies in found.values()])
        for key, is_equal in zip(list(found), results, strict=True):
            for store in stores:
                store.note(key, is_equal)
            if not is_equal:
                del found[key]
        return found

    def set_aside(self, copied: Iterable[tuple[Tensor, Sequence[Tensor]]]) -> None:
        """Keep these weights' copies, one for each device, until the backward pass has ended."""
        streams = Streams(self.devices)
        for weight, copies in copied:
            if weight not in self._kept:
                self._for_recomputation.keep(weight, detached(copies[1:]), streams)

    def end_call(self) -> None:
        """Drop the copies from earlier steps whose weights an optimizer is about to change."""
        self._kept.end_call(self.lasting if self._kept else ())

    def end_pass(self) -> None:
        """Drop the copies that were set aside."""
        self.will_recompute = False
        self._for_recomputation.clear()


def detached(copies: Iterable[Tensor]) -> list[Tensor]:
    """Return new tensors with the memory of `copies`, unseen by any dispatch mode."""
    with torch_internals.DisableTorchDispatch():
        return list(map(Tensor.detach, copies))


def _size(tensors: Iterable[Tensor]) -> int:
    """Add up the bytes of tensors. Asking a sharded one for `nbytes` would go through the rules."""
    return sum(t.shape.numel() * t.dtype.itemsize for t in tensors)
