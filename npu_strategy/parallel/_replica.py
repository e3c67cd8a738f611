"""A module's likeness on one device: the same classes and attributes, that device's tensors.

The weights' copies and the threads last from step to step. The Python objects around them are
cheap enough to make for each call, so they can never be stale, and a checkpointed segment finds
its module as it was in the forward pass.
"""

import copy
import operator
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate, chain
from types import CellType, FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from npu_strategy.parallel import _crossing
from npu_strategy.parallel._workers import Stopped

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MEMBERS = ("_parameters", "_buffers", "_modules")
_DICTS_PER_MODULE = 1 + len(_MEMBERS) + len(HOOKS)
_MACHINERY = frozenset(vars(nn.Module()))
_INERT = frozenset({type(None), bool, int, float, str, bytes, torch.dtype})
_DICTS = (dict, OrderedDict, defaultdict, Counter)
_HYPERPARAMETERS = "AttributeDict"  # The class of a LightningModule's `hparams`.
# A longer container is data, such as a vocabulary. It is copied, but not searched on every step.
_LONGEST_SEARCHED = 64


class Survey:
    """What one walk over a module finds, for all its replicas."""

    def __init__(self, module: nn.Module, root: torch.device) -> None:
        self.root = root
        self.modules: list[nn.Module] = []
        self.attributes: list[list[str]] = []
        """For each module, the names of the attributes that a replica may need its own of."""
        self.metric_types = _metric_types()
        self._parameters: dict[int, Tensor] = {}
        self._buffers: dict[int, Tensor] = {}
        self._visit(module, set())
        self.parameters = self._on_root(self._parameters)
        self.buffers = self._on_root(self._buffers)
        self.has_batch_norm = any(
            isinstance(found, nn.modules.batchnorm._BatchNorm)
            and (found.training or not found.track_running_stats)
            for found in self.modules
        )

    def _visit(self, module: nn.Module, seen: set[int]) -> None:
        if id(module) in seen or isinstance(module, self.metric_types):
            return
        seen.add(id(module))
        state = vars(module)
        if "_orig_mod" in state["_modules"] or state.get("_compiled_call_impl") or "_c" in state:
            _refuse_compiled(module)
        self.modules.append(module)
        self.attributes.append(
            [name for name in state.keys() - _MACHINERY if type(state[name]) not in _INERT]
        )
        for parameter in state["_parameters"].values():
            if parameter is not None:
                self._parameters[id(parameter)] = parameter
        for buffer in state["_buffers"].values():
            if buffer is not None:
                self._buffers[id(buffer)] = buffer
        for child in state["_modules"].values():
            if child is not None:
                self._visit(child, seen)

    def _on_root(self, tensors: Mapping[int, Tensor]) -> list[Tensor]:
        """Leave out constants that are kept on the host, which the replicas share."""
        found = []
        for tensor in tensors.values():
            if nn.parameter.is_lazy(tensor):
                raise RuntimeError(
                    "A lazy module has no weights to copy yet. Run one batch through the model"
                    " first, for example in `setup()`."
                )
            if tensor.device == self.root:
                found.append(tensor)
            elif tensor.requires_grad or not tensor.is_cpu:
                module = self.modules[0]
                named = (*module.named_parameters(), *module.named_buffers())
                name = next(name for name, other in named if other is tensor)
                raise RuntimeError(
                    f"`{name}` is on {tensor.device}, but the module must be on the first device."
                    f" Move it with `.to('{self.root}')`."
                )
        return found


def _metric_types() -> tuple[type, ...]:
    metrics = sys.modules.get("torchmetrics")
    return (metrics.Metric, metrics.MetricCollection, metrics.MetricTracker) if metrics else ()


def _refuse_compiled(module: nn.Module) -> None:
    compiled = type(module).__name__ == "OptimizedModule" or module._compiled_call_impl
    if compiled or isinstance(module, torch.jit.ScriptModule):
        raise RuntimeError(
            f"A compiled or scripted module ({type(module).__name__}) is bound to its own weights,"
            " so it cannot be replicated. Use the plain module, or `npu_ddp`."
        )


class Replica:
    def __init__(
        self,
        survey: Survey,
        device: torch.device,
        tensors: Mapping[int, Tensor],
        stand_in: Callable[[Any], Any],
    ) -> None:
        """`tensors` are by the `id` of the original, and `stand_in` makes a metric's proxy."""
        self.device = device
        self._survey = survey
        self._stand_in = stand_in
        self.modules: list[Any] = [object.__new__(type(module)) for module in survey.modules]
        self.counterparts: dict[int, Any] = dict(tensors)
        """This replica's objects, by the `id` of the original."""
        self.counterparts.update(zip(map(id, survey.modules), self.modules, strict=True))
        self.containers: list[tuple[Any, Any, Any, str]] = []
        """(original, this replica's, its first contents, attribute name), to find changes by."""
        self.versions: list[tuple[Tensor, int, str]] = []
        self.captured: list[weakref.ref[nn.Module]] = []
        """The modules that hooks, lambdas or attributes refer to, and that may be in a cycle."""
        self._dicts: list[dict[Any, Any]] = []
        for entry in zip(self.modules, survey.modules, survey.attributes, strict=True):
            self._fill(*entry)
        self._lengths: list[int] = []
        self._values: list[Any] = []
        self._names: list[str] = []

    def _fill(self, shell: nn.Module, module: nn.Module, attributes: list[str]) -> None:
        state = vars(module).copy()
        self._dicts.append(state)
        for group in _MEMBERS:
            members = state[group] = state[group].copy()
            self._dicts.append(members)
            for name, member in members.items():
                known = self.counterparts.get(id(member))
                members[name] = self._translate(member, name) if known is None else known
        for group in HOOKS:
            hooks = state[group]
            own = state[group] = OrderedDict()
            self._dicts.append(own)
            if hooks:
                own.update({key: self._translate(hook, group) for key, hook in hooks.items()})
        for name in attributes:
            state[name] = self._translate(state[name], name)
        object.__setattr__(shell, "__dict__", state)

    def seal(self) -> None:
        """Note the state that the step starts from, flat, so that comparing with it is quick."""
        self._lengths = list(map(len, self._dicts))
        self._names = list(chain.from_iterable(map(dict.keys, self._dicts)))
        self._values = list(chain.from_iterable(map(dict.values, self._dicts)))

    def changes(self) -> dict[int, dict[str, Any]]:
        """By index, each module that the step changed, with the attributes that it had before."""
        values = chain.from_iterable(map(dict.values, self._dicts))
        same_lengths = self._lengths == list(map(len, self._dicts))
        if same_lengths and all(map(operator.is_, self._values, values)):
            return {}
        changed = {}
        starts = [0, *accumulate(self._lengths)]
        for index, first in enumerate(range(0, len(self._dicts), _DICTS_PER_MODULE)):
            last = first + _DICTS_PER_MODULE
            before = self._values[starts[first] : starts[last]]
            after = list(chain.from_iterable(map(dict.values, self._dicts[first:last])))
            if len(before) != len(after) or not all(map(operator.is_, before, after)):
                names = self._names[starts[first] : starts[first + 1]]
                changed[index] = dict(zip(names, before, strict=False))
        return changed

    def stop(self) -> None:
        """Make the replica's next call of any module raise."""
        for module in self.modules:
            vars(module)["forward"] = _raise_stopped

    def _translate(self, value: Any, name: str, move: bool = True) -> Any:
        """This replica's counterpart of `value`. What it does not know is shared."""
        kind = type(value)
        if kind in _INERT:
            return value
        if id(value) in self.counterparts:
            return self._known(value)
        if kind is tuple:
            if len(value) > _LONGEST_SEARCHED:
                return value
            return tuple([self._translate(item, name, move) for item in value])
        if kind is torch.device:
            return self.device if value == self._survey.root else value
        if kind in (list, deque, set, *_DICTS) or kind.__name__ == _HYPERPARAMETERS:
            return self._copy_container(value, name, move)
        if isinstance(value, Tensor) and move and value.device == self._survey.root:
            result: Any = self._copy_tensor(value, name)
        elif isinstance(value, self._survey.metric_types):
            result = self._stand_in(value)
        elif kind is MethodType:
            function, owner = (self._translate(v, name) for v in (value.__func__, value.__self__))
            result = MethodType(function, owner)
        elif kind is partial:
            function, args = self._translate((value.func, value.args), name)
            keywords = {key: self._translate(item, name) for key, item in value.keywords.items()}
            result = partial(function, *args, **keywords)
            vars(result).update(vars(value))
        elif kind is FunctionType and (value.__closure__ or value.__defaults__):
            result = self._rebind(value, name)
        else:
            return value
        self.counterparts[id(value)] = result
        return result

    def _known(self, value: Any) -> Any:
        counterpart = self.counterparts.get(id(value), value)
        if counterpart is not value and isinstance(value, nn.Module):
            self.captured.append(weakref.ref(counterpart))
        return counterpart

    def _copy_tensor(self, tensor: Tensor, name: str) -> Tensor:
        # An inference tensor has no version, by which to see that the step changed it in place.
        grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            is_home = tensor.device == self.device
            result = tensor.clone() if is_home else _crossing.move(tensor, self.device)
        self.versions.append((tensor, result._version, name))
        return result

    def _copy_container(self, container: Any, name: str, move: bool) -> Any:
        result = self.counterparts[id(container)] = copy.copy(container)
        if len(container) <= _LONGEST_SEARCHED and type(container) is not set:
            is_dict = isinstance(container, dict)
            # Lists are where steps collect their results, which no replica needs a copy of.
            for key, item in container.items() if is_dict else enumerate(container):
                if type(item) not in _INERT:
                    inner = f"{name}[{key!r}]" if is_dict else f"{name}[...]"
                    result[key] = self._translate(item, inner, move and is_dict)
        self.containers.append((container, result, copy.copy(result), name))
        return result

    def _rebind(self, function: Any, name: str) -> Any:
        """Point a lambda or a hook that has captured the module, or parts of it, at the replica."""
        self.counterparts[id(function)] = function  # It may have captured itself.
        cells = tuple(self._rebind_cell(cell, name) for cell in function.__closure__ or ())
        defaults = tuple(map(self._known, function.__defaults__ or ()))
        result = FunctionType(
            function.__code__, function.__globals__, function.__name__, defaults, cells
        )
        result.__kwdefaults__ = function.__kwdefaults__
        vars(result).update(vars(function))
        return result

    def _rebind_cell(self, cell: CellType, name: str) -> CellType:
        try:
            captured = cell.cell_contents
        except ValueError:
            return cell
        if type(captured) in _INERT:
            return cell  # The same cell, so that `nonlocal` still works.
        translated = self._translate(captured, name)
        return cell if translated is captured else CellType(translated)


def _raise_stopped(*args: Any, **kwargs: Any) -> NoReturn:
    raise Stopped
