"""Fabric's `accelerator="npu"`."""

from npu_strategy.lightning._accelerator import AcceleratorMixin

from ._upstream import lf


class NPUAccelerator(AcceleratorMixin, lf.accelerators.Accelerator):
    """Huawei Ascend NPUs, real or simulated."""
