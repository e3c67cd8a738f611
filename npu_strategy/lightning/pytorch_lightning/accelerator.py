"""The Trainer's `accelerator="npu"`."""

from npu_strategy.lightning._accelerator import AcceleratorMixin

from ._upstream import pl


class NPUAccelerator(AcceleratorMixin, pl.accelerators.Accelerator):
    """Huawei Ascend NPUs, real or simulated."""

    def setup(self, trainer: "pl.Trainer") -> None:
        if isinstance(trainer.profiler, pl.profilers.PyTorchProfiler):  # type: ignore[attr-defined]
            pl.utilities.rank_zero_warn(
                "PyTorchProfiler records only the host's side of NPU operators. For device times,"
                f" use `{__package__}.NPUProfiler`."
            )
