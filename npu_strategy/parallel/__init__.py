"""Data parallelism in one process: a step runs once, on tensors that lie in pieces on the NPUs.

Read `split.py` first, which says what such a tensor is, and then follow one call:

    module.py, engine.py   take a call of the model, and run it under a `Step`
    step.py                sees each torch function, and sends it to a rule or to the first device
    rules/                 run one function on each piece
    placement.py           gives each device its copy or its rows of the other operands
    weights.py             groups the weights, and chooses whose copies kept_copies.py keeps
    transfers.py           moves data between devices, with gradients; crossing.py makes the edges
    outputs.py             turns what the step returns into plain tensors

`sharding.py` makes split tensors of the weights too, and `sharded_calls.py` has what those need
besides the rules. `transformers_experts.py` shares out that library's layers of experts, and
`torch_internals.py` has torch's private names. The other files keep rarer things as on one device.
docs/architecture.md lists which.
"""

from npu_strategy import _moved
from npu_strategy.parallel.engine import Engine
from npu_strategy.parallel.module import DataParallel

__all__ = ["DataParallel", "Engine"]

_moved.keep_names(__name__, _module="module")
