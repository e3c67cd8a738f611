"""The checked YAML configuration, and the environment that carries it to every process."""

from npu_strategy.config.activation import activate, active
from npu_strategy.config.loading import Source, load
from npu_strategy.config.schema import Config

__all__ = ["Config", "Source", "activate", "active", "load"]
