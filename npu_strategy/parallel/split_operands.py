"""Gives every device a copy of a split operand, or a piece of it that is cut in another way."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from npu_strategy.parallel import saved_copies
from npu_strategy.parallel.broadcasts import broadcast
from npu_strategy.parallel.split import Split, copy_to_first
from npu_strategy.parallel.transfers import Cut, gather, scatter


class SplitOperands:
    """Places the operands of one step that are split already, such as sharded weights.

    Args:
        modules: The step's modules.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules

    def pieces(self, x: Split, cut: Cut) -> Sequence[Tensor]:
        """Return the values of `x`, to be read, cut as given."""
        return _by_way_of_the_first(x, cut)

    def copies(self, x: Split, devices: tuple[int, ...]) -> Sequence[Tensor]:
        """Return all the values of `x`, to be read, on each of the devices."""
        return _by_way_of_the_first(x, devices)

    def clear(self) -> None:
        """Free the copies, at the end of a step and before a backward pass."""


def _by_way_of_the_first(x: Split, key: Cut | tuple[int, ...]) -> Sequence[Tensor]:
    """Gather a split tensor, and then cut it or copy it to every device, as `key` says."""

    def send(whole: Tensor) -> Sequence[Tensor]:
        if isinstance(key, Cut):
            return scatter(whole, key)
        return [copy for (copy,) in broadcast([whole], key)]

    own, made = x.cut, send(copy_to_first(x))
    if torch.is_grad_enabled():
        saved_copies.track(x.pieces, made, lambda pieces: send(gather(pieces, own)))
    return made
