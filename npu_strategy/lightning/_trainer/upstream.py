"""`pl` is `pytorch_lightning` or `lightning.pytorch`: the one that this copy of the package serves.

Its neighbours reach Lightning only through it, and each other by relative imports.
"""

import sys
from typing import TYPE_CHECKING

from npu_strategy.lightning import namespace_of

__all__ = ["pl"]

if TYPE_CHECKING:
    import pytorch_lightning as pl
else:
    pl = sys.modules[namespace_of(__package__)]
