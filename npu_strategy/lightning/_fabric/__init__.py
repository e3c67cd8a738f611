"""Fabric's classes. `npu_strategy.lightning` says under which names they are loaded."""
