"""Frees the replicas that refer to themselves, as one does whose hook is a bound method.

They hold what the step stored on them, such as activations. Python's collector would come to them
only after hundreds of steps, since device memory does not hurry it.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from npu_strategy.parallel._replica import Replica


class Cycles:
    def __init__(self) -> None:
        self._spent: list[weakref.ref[nn.Module]] = []

    def add(self, replicas: Sequence[Replica], weights: Iterable[Tensor]) -> None:
        """Activation checkpointing needs the replicas until their last backward pass."""
        modules = [module for replica in replicas for module in replica.captured]
        if not modules:
            return
        if not torch.is_grad_enabled():
            self._spent += modules
            return
        spent = self._spent

        def on_backward(gradients: Any) -> None:
            if not torch._C._autograd._get_current_graph_task_keep_graph():
                spent.extend(modules)

        node = next((weight.grad_fn for weight in weights if weight.grad_fn is not None), None)
        broadcast = None if node is None else node.next_functions[0][0]
        if broadcast is not None:
            broadcast.register_prehook(on_backward)

    def cut(self) -> None:
        is_in_backward = torch._C._current_graph_task_id() != -1
        while self._spent and not is_in_backward:
            if (module := self._spent.pop()()) is not None:
                vars(module).clear()
