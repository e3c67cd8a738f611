"""Fabric's accelerator and precision plug-ins for NPUs."""

from npu_strategy.lightning._common import plugins

from .upstream import lf


class NPUAccelerator(plugins.AcceleratorMixin, lf.accelerators.Accelerator):
    """Huawei Ascend NPUs, real or simulated."""


class NPUMixedPrecision(plugins.MixedPrecisionMixin, lf.plugins.MixedPrecision):
    """Autocast on the NPU. `scaler` replaces the default `torch.npu.amp.GradScaler` for fp16."""


class NPUFSDPPrecision(plugins.FSDPPrecisionMixin, lf.plugins.FSDPPrecision):
    """Autocast on the NPU under FSDP. `scaler` replaces the default `ShardedGradScaler`."""
