"""The NPU accelerator, strategies and precision plug-in for `lightning.pytorch`.

The source files are those of the sibling `pytorch_lightning`, loaded a second time under this name.
"""

from pathlib import Path

import lightning.pytorch  # noqa: F401

__path__ = [str(Path(__file__).parent.with_name("pytorch_lightning"))]

from .registry import *  # type: ignore[import-not-found]  # noqa: F403
from .registry import __all__ as __all__
