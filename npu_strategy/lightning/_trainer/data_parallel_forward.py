"""The Trainer's `npu_dp_forward`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from .data_parallel import ReplicatingStrategy
from .upstream import pl

# By name, each module to split, and the `forward` that it has as an instance attribute, if any.
_Forwards = dict[str, tuple[nn.Module, Any]]


class NPUDataParallelForwardStrategy(ReplicatingStrategy):
    """`npu_dp_forward`: runs each step once, and splits only its calls of `forward`.

    This is exact for any loss and for manual optimization.

    Args:
        modules: The names of the submodules to split. By default, the LightningModule's own
            `forward`, or its children if it has none.
        kwargs: As for `NPUDataParallelStrategy`, where a batch is a call's `(args, kwargs)`.
    """

    strategy_name = "npu_dp_forward"

    def __init__(self, modules: Sequence[str] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._modules = [modules] if isinstance(modules, str) else modules
        self._diverted: _Forwards = {}
        self._has_split = False

    def setup(self, trainer: "pl.Trainer") -> None:
        self._targets()
        self._has_split = False
        super().setup(trainer)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().training_step, *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().predict_step, *args, **kwargs)

    def backward(self, *args: Any, **kwargs: Any) -> Tensor:
        # Activation checkpointing may call a split module again.
        with self._splitting():
            return super().backward(*args, **kwargs)

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._splitting():
            output = step(*args, **kwargs)
        if not self._has_split:
            names = ", ".join(f"`self.{name or 'forward'}`" for name in self._targets())
            self._engine.notices.warn(
                f"The step did not call {names}, so it ran on {self.root_device} alone. Name the"
                " submodules that it does call: `NPUDataParallelForwardStrategy(modules=[...])`."
            )
        return output

    def _targets(self) -> dict[str, nn.Module]:
        """Looked up on each step, since a layer may be replaced in mid-run."""
        module = self.lightning_module
        assert module is not None
        if self._modules is not None:
            return {name: _submodule(module, name) for name in self._modules}
        if type(module).forward is not pl.LightningModule.forward:
            return {"": module}
        return dict(_callable_children(module))

    def _splitting(self) -> AbstractContextManager[None]:
        """Only during a step, so that callbacks, copies and pickles see a plain module."""
        return self._diverting(self._diverted or self._find_forwards(), to_engine=True)

    def _find_forwards(self) -> _Forwards:
        return {name: (m, vars(m).get("forward")) for name, m in self._targets().items()}

    @contextmanager
    def _diverting(self, forwards: _Forwards, to_engine: bool) -> Iterator[None]:
        previous = self._diverted
        self._divert(forwards, to_engine)
        try:
            yield
        finally:
            self._divert(forwards, bool(previous))

    def _divert(self, forwards: _Forwards, to_engine: bool) -> None:
        self._diverted = forwards if to_engine else {}
        for name, (module, own_forward) in forwards.items():
            forward = partial(self._forward, name, module) if to_engine else own_forward
            if forward is None:
                vars(module).pop("forward", None)
            else:
                vars(module)["forward"] = forward

    def _forward(self, name: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        from npu_strategy.parallel._engine import forward_call

        self._has_split = True
        with self._diverting(self._diverted, to_engine=False):
            return self._engine.run(forward_call(module, "forward", args, kwargs, module_name=name))


def _submodule(module: nn.Module, name: str) -> nn.Module:
    try:
        return module.get_submodule(name)
    except AttributeError:
        children = [child for child, _ in module.named_children()]
        raise ValueError(
            f"`modules` names {name!r}, which {type(module).__name__} does not have. Its children"
            f" are {children}."
        ) from None


def _callable_children(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The children that have weights, looking inside lists and dicts of modules."""
    for name, child in module.named_children():
        if next(child.parameters(), None) is None or hasattr(child, "compute"):
            continue
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _callable_children(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child
