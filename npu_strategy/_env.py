"""The environment variables that several packages read. Every Python process imports this."""

import os

CONFIG = "NPU_STRATEGY_CONFIG"
DISABLE = "NPU_STRATEGY_DISABLE"
MASK = "ASCEND_RT_VISIBLE_DEVICES"


def config_name() -> str:
    """The configuration that this job has named, or an empty string."""
    return os.environ.get(CONFIG, "").strip()


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on")
