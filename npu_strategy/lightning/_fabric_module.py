"""`DataParallel` as Fabric calls it."""

import inspect
from typing import Any

from torch import nn

from npu_strategy.lightning._journal import LogJournal
from npu_strategy.parallel import DataParallel
from npu_strategy.parallel._engine import Engine, forward_call


class FabricDataParallel(DataParallel[nn.Module]):
    def _make_engine(self, **options: Any) -> Engine:
        return super()._make_engine(journal=LogJournal, **options)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # To run `training_step` or a marked method through this wrapper, Fabric swaps the module's
        # `forward` for a closure that calls that method on the original, never on a replica.
        redirection = vars(self.module).get("forward")
        if getattr(redirection, "__name__", None) != "wrapped_forward":
            return super().forward(*args, **kwargs)
        assert redirection is not None
        captured = inspect.getclosurevars(redirection).nonlocals
        self.module.forward = captured["original_forward"]
        method = captured["method_name"]
        return self._engine.run(
            forward_call(self.module, method, args, kwargs, move_from_host=True)
        )
