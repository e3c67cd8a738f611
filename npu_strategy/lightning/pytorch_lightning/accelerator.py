"""The Trainer's `accelerator="npu"`."""

from npu_strategy.lightning._accelerator import AcceleratorMixin

from ._upstream import pl


class NPUAccelerator(AcceleratorMixin, pl.accelerators.Accelerator):
    """Huawei Ascend NPUs, real or simulated."""
