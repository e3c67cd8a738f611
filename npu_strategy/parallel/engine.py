"""Runs one call of a module on several devices, and returns what one device would have."""

import logging
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from npu_strategy import _runtime
from npu_strategy.parallel import entry_points, outputs, thread_state, torch_internals
from npu_strategy.parallel.accumulation import GradientSums
from npu_strategy.parallel.kept_copies import KeptCopies
from npu_strategy.parallel.placement import Placement
from npu_strategy.parallel.slowness import MeasuredStep
from npu_strategy.parallel.step import Step, active
from npu_strategy.parallel.verify import VerifiedStep
from npu_strategy.parallel.weights import Round, Weights

_logger = logging.getLogger("npu_strategy.parallel")
_UNCOMPILED = "Compiled modules run uncompiled. To compile them, use `npu_ddp`."


class Engine:
    """Runs steps on a fixed list of devices, for `DataParallel` or the Trainer's strategy.

    Args:
        devices: The NPUs' indices. The model and its results are on the first.
        verify: Whether to compare each rule with one device, in the first call.
    """

    def __init__(self, devices: Sequence[int], *, verify: bool = False) -> None:
        torch_internals.check()
        self.devices = tuple(devices)
        self.sums = GradientSums(self.devices)
        self._kept, self._round = KeptCopies(), Round()
        weakref.finalize(self, self._kept.clear).atexit = False  # A graph may outlive the engine.
        self._must_verify = verify
        self._calls: Counter[bool] = Counter()
        """How many calls there have been, with gradients and without."""
        self._said: set[str] = set()

    def run(self, module: nn.Module, call: Callable[[], Any], batch: Any) -> Any:
        """Return `call()`, with its work shared among the devices.

        `call` uses `module` and `batch`, which are on the first device. They are given only so that
        the weights can travel in groups, and as a hint of what is worth cutting.
        """
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._run_uncompiled)(module, call, batch)
        if (outer := active()) and outer.placement.devices:
            if outer.placement.devices[0] != self.devices[0]:
                raise RuntimeError(
                    "A DataParallel is running inside a step that has another first device. Use"
                    " one level of data parallelism: remove the inner DataParallel."
                )
            return call()
        return thread_state.restoring(lambda: self._run(module, call, batch))

    def _run(self, module: nn.Module, call: Callable[[], Any], batch: Any) -> Any:
        """Run one step under its mode, and return its output with plain tensors."""
        modules = list(_modules_in(module, {}).values())
        with torch.get_device_module("npu").device(self.devices[0]):
            _runtime.current_stream(self.devices[0])  # This starts the device, at the first step.
            if len(self.devices) == 1 or self._has_old_backward_hooks(modules):
                return call()
            entry_points.install()
            thread_state.stay_on_these_cores()
            if any(map(torch_internals.is_compiled, modules)):
                self._say(_UNCOMPILED)
            weights = Weights(self.devices, modules, self._kept, self.sums, self._round)
            step = self._new_step(Placement(self.devices, weights), batch)
            try:
                with step:
                    output = [call()]  # `make_plain` must hold the only reference.
            finally:
                weights.end_call()
                step.placement.clear()
            self._report(step)
            return outputs.make_plain(output)

    def _run_uncompiled(self, *arguments: Any) -> Any:
        """Run a step for which `torch.compile` has been made to stand aside, and say so."""
        self._say(_UNCOMPILED)
        return self.run(*arguments)

    def _new_step(self, placement: Placement, batch: Any) -> Step:
        """Make the mode for the next step, which may also verify or measure its calls."""
        is_training = torch.is_grad_enabled()
        self._calls[is_training] += 1
        calls = self._calls[is_training]
        if self._must_verify and calls == 1:
            return VerifiedStep(placement, batch)
        # Measuring costs time on every call of a function, so it grows rarer as the run goes on.
        if calls.bit_count() == 1 and "slow" not in self._said:
            return MeasuredStep(placement, batch)
        return Step(placement, batch)

    def _report(self, step: Step) -> None:
        """Log what a step that verified or measured its calls has found."""
        if isinstance(step, VerifiedStep):
            self._say(step.summary())
        elif isinstance(step, MeasuredStep) and (complaint := step.complaint()):
            self._say(complaint, "slow")

    def _say(self, message: str, topic: str | None = None) -> None:
        """Log a message, unless it or another on the same topic has been logged."""
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            # Any lower level is dropped by a script that has not set up logging.
            _logger.warning("npu_dp: %s", message)

    def _has_old_backward_hooks(self, modules: Sequence[nn.Module]) -> bool:
        """Say whether a module has a hook from `register_backward_hook`, and log it if so.

        Such a hook is put on the module's last operator, of which each device would have its own.
        """
        hooked = list(filter(torch_internals.has_old_backward_hook, modules))
        if hooked:
            self._say(
                f"A {type(hooked[0]).__name__} has a hook from `register_backward_hook`, so the"
                f" step runs on npu:{self.devices[0]} alone. Use `register_full_backward_hook`."
            )
        return bool(hooked)


def _modules_in(module: nn.Module, found: dict[int, nn.Module]) -> dict[int, nn.Module]:
    """Collect a module and all below it. `Module.modules()` takes five times as long."""
    found[id(module)] = module
    for child in torch_internals.children_of(module).values():
        if child is not None and id(child) not in found:
            _modules_in(child, found)
    return found
