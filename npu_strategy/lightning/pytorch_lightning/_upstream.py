"""`pl` is `pytorch_lightning` or `lightning.pytorch`: the one that this copy of the package serves.

Modules beside this one reach Lightning only through it, and each other by relative imports.
"""

import sys
from typing import TYPE_CHECKING

__all__ = ["pl"]

if TYPE_CHECKING:
    import pytorch_lightning as pl
else:
    pl = sys.modules[
        "lightning.pytorch" if __package__.endswith(".pytorch") else "pytorch_lightning"
    ]
