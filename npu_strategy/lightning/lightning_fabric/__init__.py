"""The NPU accelerator, strategies and precision plug-in for `lightning_fabric`."""

# Lightning comes first: its import may load this package, which must not be under way by then.
import lightning_fabric  # noqa: F401

from .registry import *  # noqa: F403
from .registry import __all__ as __all__
