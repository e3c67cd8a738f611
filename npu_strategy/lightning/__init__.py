"""NPUs for Lightning's Trainer and Fabric.

Lightning ships each of the two under two names, and their classes do not mix. So there is a
subpackage for each name, and the two of a pair load the same source files:

    pytorch_lightning    npu_strategy.lightning.pytorch_lightning
    lightning.pytorch    npu_strategy.lightning.pytorch
    lightning_fabric     npu_strategy.lightning.lightning_fabric
    lightning.fabric     npu_strategy.lightning.fabric

These are imported with Lightning in every process, so they defer everything that is slow.
"""

from importlib import import_module

__all__: list[str] = []


def register(namespace: str) -> None:
    """Make the NPU known to one of Lightning's four packages. The import hook calls this."""
    import_module(f"{__name__}.{namespace.removeprefix('lightning.')}")
