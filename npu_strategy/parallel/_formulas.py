"""Does a step's arithmetic on scalars again, on the whole batch's.

The mean of the shards' perplexities is not the batch's perplexity. The exponential of their
combined loss is.
"""

from collections.abc import Sequence
from typing import Any

import torch

from npu_strategy.parallel._crossing import move
from npu_strategy.parallel._habits import Habits, Shard
from npu_strategy.parallel._reader import Formula, reductions_in
from npu_strategy.parallel._reduction import Reduction, as_number
from npu_strategy.parallel._scalars import combine, combine_known, is_integral
from npu_strategy.parallel._tree import Path, all_equal

_SCALES = ("mul", "div", "true_divide")


class _Unknown(Exception):
    pass


class Formulas:
    def __init__(self, shards: Sequence[Shard], root: torch.device, habits: Habits) -> None:
        self._shards = shards
        self._root = root
        self._habits = habits

    def redo(self, values: Sequence[Any], path: Path) -> Any | None:
        """The whole batch's counterpart of `values`, if they came from one formula."""
        origins = [s.reader.watched(v) for s, v in zip(self._shards, values, strict=True)]
        if not all(isinstance(origin, Formula) for origin in origins):
            return None
        try:
            result = self._evaluate(origins, path)
        except _Unknown:
            return None
        like = values[0]
        if not isinstance(like, torch.Tensor):
            return as_number(result)
        result = result.to("cpu" if like.is_cpu else self._root, like.dtype)
        return result if like.requires_grad else result.detach()

    def _evaluate(self, formulas: Sequence[Any], path: Path) -> Any:
        first = formulas[0]
        if not all_equal([(f.method, len(f.operands), f.options) for f in formulas]):
            raise _Unknown
        operands = []
        for position, column in enumerate(zip(*(f.operands for f in formulas), strict=True)):
            values, origins = zip(*column, strict=True)
            where = (*path, position)
            if all(isinstance(origin, Formula) for origin in origins):
                operands.append(self._evaluate(origins, where))
            elif all(isinstance(origin, Reduction) for origin in origins):
                operands.append(combine_known(origins, values, self._shards, self._root))
                if operands[-1] is None:
                    raise _Unknown
            elif any(origins):
                raise _Unknown
            else:
                operands.append(self._plain_operand(first, position, values, where))
        return getattr(operands[0], first.method)(*operands[1:], **first.options)

    def _plain_operand(
        self, formula: Formula, position: int, values: Sequence[Any], path: Path
    ) -> Any:
        """A constant, or a count that Python worked out."""
        first, is_equal = values[0], all_equal(values)
        if isinstance(first, torch.Tensor):
            if not is_equal or is_integral(first):
                raise _Unknown
            return first if first.is_cpu else move(first, self._root)
        if formula.method not in _SCALES or position == 0:
            if not is_equal:
                raise _Unknown
            return first
        scales_a_sum = any(r.kind == "sum" for r in reductions_in(formula.operands[0][1]))
        # In `loss * 4`, on shards of four, the 4 may be their size.
        counts = [round(1 / v) for v in values] if scales_a_sum and 0 < min(values) < 1 else values
        may_count = self._habits.follows_size(
            path, counts, self._shards, if_unsure=type(first) is int
        )
        are_whole_numbers = all(float(value).is_integer() for value in values)
        if are_whole_numbers and self._habits.have_differed(path, values):
            return combine("sum", values, self._root)
        if scales_a_sum and formula.method != "mul":
            if all(v % s.size == 0 for v, s in zip(values, self._shards, strict=True)):
                return combine("sum", values, self._root)
            raise _Unknown
        if may_count or not is_equal:
            raise _Unknown
        return first
