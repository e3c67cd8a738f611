"""Every change that we make to another library: a table for each, and one applier.

Each module says when its table is applied. `sim` and `toolkit` never run on Ascend.
"""

from npu_strategy._patches.applier import Patch, Stock, Table, incompatible, report, version_of
