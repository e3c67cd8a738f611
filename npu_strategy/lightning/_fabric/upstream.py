"""`lf` is `lightning_fabric` or `lightning.fabric`: the one that this copy of the package serves.

Its neighbours reach Lightning only through it, and each other by relative imports.
"""

import sys
from typing import TYPE_CHECKING

from npu_strategy.lightning import namespace_of

__all__ = ["lf"]

if TYPE_CHECKING:
    import lightning_fabric as lf
else:
    lf = sys.modules[namespace_of(__package__)]
