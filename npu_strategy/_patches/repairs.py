"""The repairs of wrong results and crashes, which every job on NPUs gets.

A job gets them when it attaches, and also when Accelerate puts it on NPUs without its having asked
for us. Such a job keeps torch_npu's allocator and sharing, so no repair may attach the process.
"""

from npu_strategy import _runtime


def install() -> None:
    """Make the repairs. This may be called again, and then finishes an interrupted call."""
    from npu_strategy._patches import (
        accelerate_device,
        cuda_amp,
        deepspeed,
        determinism,
        diffusers,
        lost_arguments,
        modules,
        streams,
        transformers,
    )

    cuda_amp.install()
    lost_arguments.TABLE.require()
    modules.install()
    streams.install()
    deepspeed.TABLE.apply()
    accelerate_device.TABLE.apply()
    determinism.install()
    diffusers.install()
    transformers.install()
    if _runtime.torch_npu():
        from npu_strategy._patches import failed_launches, fused_optimizers, scaler

        failed_launches.install()
        fused_optimizers.TABLE.require()
        scaler.TORCH_TABLE.require()
        scaler.TABLE.require()
        scaler.SECOND_TABLE.apply()
