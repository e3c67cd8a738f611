"""`lf` is `lightning_fabric` or `lightning.fabric`: the one that this copy of the package serves.

Modules beside this one reach Lightning only through it, and each other by relative imports.
"""

import sys
from typing import TYPE_CHECKING

__all__ = ["lf"]

if TYPE_CHECKING:
    import lightning_fabric as lf
else:
    lf = sys.modules["lightning.fabric" if __package__.endswith(".fabric") else "lightning_fabric"]
