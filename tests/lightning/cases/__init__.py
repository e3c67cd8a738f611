"""LightningModules and batches as people write them. Each must give one CPU's result."""

from tests.lightning.cases import batch_statistics, batches, losses, models, reporting, state  # noqa: F401
from tests.lightning.cases.base import CASES

__all__ = ["CASES"]
