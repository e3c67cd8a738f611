"""The torch function mode under which a step runs. It sends every call to a rule, or gathers."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from npu_strategy import _triggers
from npu_strategy._tree import map_tensors, tensors_in
from npu_strategy.parallel import sharded_calls, torch_internals
from npu_strategy.parallel.crossing import Streams
from npu_strategy.parallel.placement import Decline, Placement
from npu_strategy.parallel.rules import RULES, elementwise, layouts
from npu_strategy.parallel.rules.call import Call, Kind, Rule
from npu_strategy.parallel.sharded_layers import run_layer
from npu_strategy.parallel.split import (
    Gathered,
    Pending,
    Split,
    Wrapper,
    clock,
    copy_to_first,
    detached,
    make_whole,
    note_write,
    resolve,
    still_earlier,
    wrap,
)
from npu_strategy.parallel.torch_internals import DisableTorchFunction
from npu_strategy.parallel.transfers import scatter
from npu_strategy.parallel.writes import written

# torch passes the types of a call's arguments that have `__torch_function__`, each once.
_ONLY_SPLIT = (Split,)
_ORDINARY = frozenset({Tensor, nn.Parameter})
_KNOWN = _ORDINARY | {Split, Pending, Gathered}
_NEEDS_A_SPLIT = (Kind.PLAIN, Kind.WRAPPER)
# These take their values as Python data, which may hold tensors that torch does not report.
_PARSED_BY_HAND = frozenset({Tensor.new, Tensor.new_tensor})

RECOMPUTING = threading.RLock()
"""Held during a recomputation, since each device's thread may find that it has yet to be done."""


class Step(TorchFunctionMode):
    """Sends each torch call to its rule, or runs it on the first device.

    Args:
        placement: The devices and the copies on them. Without one, nothing whole is cut.
        batch: Its shapes hint at what is worth cutting. They cannot change a result.
    """

    def __init__(self, placement: Placement | None = None, batch: Any = None) -> None:
        self.placement = placement or Placement()
        tensors = [tensor for tensor in tensors_in(batch) if not tensor.is_nested]
        self.batch_lengths = {tensor.shape[:1] for tensor in tensors}
        self._batch_shapes = {tensor.shape for tensor in tensors if tensor.is_floating_point()}
        self._streams = Streams(self.placement.devices)
        self._replayed = range(0)
        """In a recomputation, the times by `clock` since the recomputed code first began."""
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        """For each tensor that was gathered in those times, by id: itself, and a split copy."""
        self._task = -1
        """The backward pass to which the placement's copies belong."""

    def __exit__(self, kind: Any, *_: Any) -> None:
        # torch takes a mode off the stack while it handles a call, and Ctrl-C may leave it off.
        if kind is None or torch_internals.mode_stack()[-1:] == [self]:
            torch_internals.pop_mode()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Make one call by its rule, or on the first device if it has none or that declines."""
        kwargs, rule = kwargs or {}, RULES.get(func)
        if rule is None or func in _PARSED_BY_HAND:
            # Setters and constructors leave their values out of `types`.
            types = tuple({*types, *map(type, tensors_in((args, kwargs)))})
            if (handler := sharded_calls.HANDLERS.get(func)) and not _ORDINARY.issuperset(types):
                with suppress(Decline):
                    return handler(self, func, args, kwargs)
        is_split = types == _ONLY_SPLIT
        given: Sequence[Tensor] = ()
        if not is_split and types and not _ORDINARY.issuperset(types):
            # There is a `Pending`, a `Gathered` or a foreign subclass, which no rule may see.
            given = tensors_in((args, kwargs))
            for tensor in given:
                resolve(tensor)
            is_about_wrapper = rule and rule.kind is Kind.WRAPPER and isinstance(args[0], Wrapper)
            if not _KNOWN.issuperset(types):  # Another subclass has rules of its own.
                rule = None
            if not (is_about_wrapper or (rule and rule.kind is Kind.OPEN)):
                args, kwargs = map_tensors(self.current, (args, kwargs))
            is_split = any(isinstance(t, Wrapper) for t in tensors_in((args, kwargs)))
        if rule is not None and (is_split or rule.kind not in _NEEDS_A_SPLIT):
            try:
                found = self.by_rule(rule, func, args, kwargs, is_split)
                return _with_wrappers(found, given) if given else found
            except Decline:
                pass
        found = self.on_first_device(func, args, kwargs, is_split)
        if given or is_split:
            return _with_wrappers(found, given or tensors_in((args, kwargs)))
        return found

    def by_rule(self, rule: Rule, func: Any, args: Any, kwargs: Any, is_split: bool) -> Any:
        """Make the call by its rule, or raise `Decline`."""
        call = Call(rule, func, args, kwargs, rule.is_in_place, self.placement, self)
        if rule.kind is Kind.OPEN:
            return rule.apply(call)
        if kwargs:
            _read_keywords(call)
        # A transfer would drop a transform's extra axis or a tangent, and cannot be traced.
        if torch_internals.is_transformed() and rule.kind is not Kind.WRAPPER:
            raise Decline
        if call.is_in_place:
            return _write(call)
        if rule.kind is Kind.HEAVY:
            found = run_layer(call) if is_split else rule.apply(call)
        else:
            found = rule.apply(call) if is_split else self._on_the_batch(call)
        if rule.kind is Kind.WRAPPER or (type(found) is Split and not found.is_order_in_doubt):
            return found
        return layouts.settled(found, func, args, kwargs)

    def _on_the_batch(self, call: Call) -> Any:
        """Cut the first argument that is shaped like a tensor of the batch, and apply the rule."""
        for position, whole in enumerate(call.args):
            if type(whole) is Tensor and not whole.is_nested and whole.shape in self._batch_shapes:
                if not whole.is_floating_point():
                    break
                x = self.placement.split(whole, range(whole.ndim))
                if max(x.cut.sizes) == 1 and not whole.is_contiguous():
                    x = layouts.in_order(x.pieces, x.cut, layouts.order_of(whole))
                call.args = (*call.args[:position], x, *call.args[position + 1 :])
                found = call.rule.apply(call)
                return whole if found is x else found
        raise Decline

    def on_first_device(self, func: Any, args: Any, kwargs: Any, is_split: bool) -> Any:
        """Call any function on gathered copies of its arguments.

        A split tensor that the function writes to, or returns a view of, is gathered for good.
        Where it can be, a sharded tensor is given the copy's new values instead.
        """
        rewritten: list[Tensor] = []
        if is_split or self.placement.entries:
            targets = written(func, args, kwargs)
            if is_split:
                targets, rewritten = sharded_calls.spare_shards(func, args, kwargs, targets)
            self.placement.forget(list(map(make_whole, targets)))
        if not is_split:
            return func(*args, **kwargs)
        copies = {id(x): (x, copy_to_first(x)) for x in _splits_in(args, kwargs)}
        _report_gather(name_of(func), [x for x, _ in copies.values()])
        placed = map_tensors(lambda t: copies[id(t)][1] if id(t) in copies else t, (args, kwargs))
        found = func(*placed[0], **placed[1])
        if rewritten:
            return sharded_calls.write_back([copies[id(x)] for x in rewritten], found)
        with DisableTorchFunction():
            outputs = tensors_in(found)
            viewed = [x for x, copy in copies.values() if _is_viewed(x, copy, outputs)]
        for x in viewed:
            make_whole(x)
        return self.on_first_device(func, args, kwargs, True) if viewed else found

    def current(self, x: Tensor) -> Tensor:
        """Return what a function should get in place of `x`, which differs if `x` is `Gathered`."""
        if not isinstance(x, Gathered):
            return x
        if x.since not in self._replayed or x.whole.shape != vars(x)["shape"]:
            return x.whole
        # It was still split when this code first ran, and a recomputation must do the same work.
        if id(x) not in self._stand_ins:
            with torch.enable_grad():
                self._stand_ins[id(x)] = x, wrap(scatter(x.whole, x.cut), x.cut)
        return self.current(self._stand_ins[id(x)][1])

    def gathering(self, name: str, tensors: Sequence[Tensor]) -> None:
        """Note that `name`, which is no torch function, is about to gather these tensors."""
        _report_gather(name, tensors)

    @contextmanager
    def cutting(self, may_cut: bool) -> Iterator[None]:
        """Allow or forbid the cutting of whole tensors, within the context."""
        before, self.placement.may_cut = self.placement.may_cut, may_cut
        try:
            yield
        finally:
            self.placement.may_cut = before

    def bookmark(self) -> Callable[[], Any]:
        """Return a maker of contexts in which autograd's threads run code as it would run now."""
        since, may_cut = next(clock), self.placement.may_cut
        return lambda: self._resumed(since, may_cut)

    @contextmanager
    def _resumed(self, since: int, may_cut: bool) -> Iterator[None]:
        """Put the step's mode, device and streams back, for code that backward runs again.

        The code first ran at the time `since`, and must make the same cuts as it did then.
        """
        # The other devices' threads may be waiting for the lock, so a nested pass cannot use them.
        with RECOMPUTING, torch.autograd.set_multithreading_enabled(False):
            self._keep_copies_for_this_pass()
            outer = self._replayed, self._stand_ins
            self._replayed, self._stand_ins = range(since, next(clock)), {}
            try:
                with self._first_device_current(), self._streams.restored():  # noqa: SIM117
                    with self.cutting(may_cut), only(self):
                        yield
            finally:
                self._replayed, self._stand_ins = outer
                self.placement.drop_casts()

    def _first_device_current(self) -> AbstractContextManager[Any]:
        """Make the first device current. Each of autograd's threads has its own device current."""
        devices = self.placement.devices
        return torch.get_device_module("npu").device(devices[0]) if devices else nullcontext()

    def _keep_copies_for_this_pass(self) -> None:
        """Let the recomputations of one backward pass share copies, and free those after it."""
        task = torch_internals.current_pass()
        if task != self._task and not self._replayed:  # Reentrant checkpointing nests passes.
            self._task = task
            self.placement.clear()
            if task != -1:
                torch_internals.after_this_pass(self.placement.end_pass)

    def prepare_for_backward(self) -> None:
        """Free the copies that a backward pass, which is about to start, will not need."""
        if self._replayed:
            self.placement.clear_all_but_weights()
        else:
            self.placement.clear()


def active() -> Step | None:
    """Return the step that is running on this thread, if there is one."""
    modes = torch_internals.mode_stack() if torch_internals.mode_count() else ()
    return next((mode for mode in reversed(modes) if isinstance(mode, Step)), None)


def set_modes(modes: Sequence[Any]) -> list[Any]:
    """Replace this thread's stack of torch function modes, and return the old one."""
    before = [torch_internals.pop_mode() for _ in range(torch_internals.mode_count())]
    for mode in modes:
        torch_internals.push_mode(mode)
    return before[::-1]


@contextmanager
def only(*steps: Step) -> Iterator[None]:
    """Run under these steps alone. Under two, the outer one would split the inner one's pieces."""
    others = [mode for mode in torch_internals.mode_stack() if not isinstance(mode, Step)]
    modes = set_modes([*others, *steps])
    try:
        yield
    finally:
        set_modes(modes)


def _read_keywords(call: Call) -> None:
    """Decline the keywords that no rule handles, and put an input given by name first."""
    kwargs = call.kwargs
    if kwargs.get("out") is not None or kwargs.get("generator") is not None:
        raise Decline
    call.is_in_place |= bool(kwargs.get("inplace"))
    if not call.args:
        name = next((name for name in ("input", "query", "tensors") if name in kwargs), None)
        if name is None or "condition" in kwargs:  # `where` takes its input second.
            raise Decline
        call.args, call.kwargs = (kwargs[name],), {k: v for k, v in kwargs.items() if k != name}


def _write(call: Call) -> Any:
    """Apply a rule that writes to its first argument."""
    if call.func is Tensor.scatter_ and type(call.args[0]) is Tensor:
        return elementwise.scatter_into_whole(call)
    x = call.input
    is_partial = x.view_base is not None and len(x.view_base.pieces) != len(x.pieces)
    if is_partial and any(t.requires_grad for t in tensors_in((call.args, call.kwargs))):
        raise Decline  # Either all of a tensor's pieces require a gradient, or none does.
    if x.shared_data and any(m.viewed_argument is not None for m in x.shared_data.members()):
        raise Decline  # torch must judge a write to memory that a custom function's view shows.
    found = call.rule.apply(call)
    if found is not None:  # An assignment to an index is made of other writes.
        note_write(x)
    return found


def _with_wrappers(found: Any, given: Sequence[Tensor]) -> Any:
    """Where a result is the `whole` of a gathered argument, return that argument in its place.

    Functions such as `contiguous` may return their input. A hook on the bare whole would miss the
    gradient of the tensor's earlier uses, which the wrapper knows of.
    """
    candidates = (each for x in given if isinstance(x, Gathered) for each in (x, x.view_base))
    wrappers = {id(x.whole): x for x in candidates if isinstance(x, Gathered) and x.is_used}
    if not wrappers:
        return found
    with DisableTorchFunction():
        wrappers = {key: x for key, x in wrappers.items() if still_earlier(x)}
    return map_tensors(lambda tensor: wrappers.get(id(tensor), tensor), found)


def _splits_in(*values: Any) -> list[Wrapper]:
    """List the wrappers among these values, each once."""
    return list({id(t): t for t in tensors_in(values) if isinstance(t, Wrapper)}.values())


def _is_viewed(x: Tensor, copy: Tensor, outputs: Sequence[Tensor]) -> bool:
    """Say whether a function has returned a view of `copy`, the gathered copy of `x`."""
    return type(x) is Split and any(torch_internals.is_alias(copy, output) for output in outputs)


def _outside_a_step(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Handle a call on a wrapper that has outlived its step, or that another thread holds."""
    return Step().__torch_function__(func, types, args, kwargs)


def _below_autograd(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Handle an operator that C++ code called on a wrapper. Autograd has already had its turn."""
    aten, wrappers = torch.ops.aten, _splits_in(args, kwargs)
    with DisableTorchFunction():
        x = wrappers[0]
        is_same = func is aten.view.default and tuple(args[1]) == x.shape
        is_tracked = all(w.requires_grad or not w.pieces[0].requires_grad for w in wrappers)
        # A collective carries no gradient on one device either.
        has_gradient = func is not aten.detach.default and func.namespace != "c10d"
        if has_gradient and torch.is_grad_enabled() and not is_tracked:
            raise RuntimeError(
                f"npu_dp: C++ code called {func} on a split tensor, which would lose its gradient."
                " Pass that code `tensor.as_subclass(torch.Tensor)`, which is an ordinary tensor."
            )
        if type(x) is not Gathered and (
            is_same or func in (aten.detach.default, aten.alias.default)
        ):
            found = detached(x, Pending)
            found.wants_grad = type(x) is Pending and x.wants_grad
            return found
        args, kwargs = map_tensors(make_whole, (args, kwargs or {}))
        return func(*args, **kwargs)


# The rules need the wrappers' classes, so those cannot name their handlers themselves.
Wrapper.__torch_function__ = classmethod(_outside_a_step)  # type: ignore[assignment]
Wrapper.__torch_dispatch__ = classmethod(_below_autograd)  # type: ignore[assignment]


def name_of(func: Any) -> str:
    """Return the name by which a message calls a function or an attribute."""
    name = getattr(func, "__name__", None) or getattr(func, "name", type(func).__name__)
    if name not in ("__get__", "__set__"):
        return str(name)
    # An attribute that is written in Python, such as `is_npu`, has only its getter's name.
    attribute = func.__self__
    return name_of(attribute.fget if isinstance(attribute, property) else attribute)


def _report_gather(name: str, tensors: Sequence[Tensor]) -> None:
    """Tell the listeners, of which there are none outside preflight, what `name` gathers."""
    for listener in _triggers.on_gather:
        with DisableTorchFunction():
            size = sum(x.numel() * x.itemsize for x in tensors if type(x) is Split)
        listener(name, size)
