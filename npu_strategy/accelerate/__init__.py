"""Patches to Accelerate, which the import hook applies. There is nothing here to call."""

__all__: list[str] = []
