"""Native parts that are compiled on the user's machine, on first use."""

from npu_strategy._build.cache import build, is_built, load
from npu_strategy._build.part import LIBRARIES, Part
