"""What the sharded strategies have in common, in the Trainer and in Fabric."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from npu_strategy import runtime
from npu_strategy.lightning._precision import insist_on, scaler_state


@contextmanager
def mesh_on_npus(arguments: dict[str, Any]) -> Iterator[None]:
    """Hide a `device_mesh` shape from Lightning, which would build it on CUDA; then build it."""
    if not isinstance(shape := arguments.get("device_mesh"), tuple):
        yield
        return
    del arguments["device_mesh"]
    try:
        yield
    finally:
        arguments["device_mesh"] = shape
    arguments["device_mesh"] = dist.device_mesh.init_device_mesh("npu", shape)


class ShardedPrecision:
    """Comes before a stock `FSDPPrecision`, which autocasts on CUDA and takes no scaler."""

    precision: Any

    def __init__(self, precision: Any, scaler: Any = None) -> None:
        if scaler is not None and precision != "16-mixed":
            raise ValueError(f"`precision={precision!r}` does not use a scaler. Leave it out.")
        runtime.require()  # This is what turns the default scaler from CUDA to the NPU.
        super().__init__(precision)  # type: ignore[call-arg]
        if scaler is not None:
            self.scaler = scaler

    def forward_context(self) -> AbstractContextManager[Any]:
        dtype = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}.get(self.precision)
        if dtype is None:
            return super().forward_context()  # type: ignore[misc,no-any-return]
        return insist_on(torch.autocast("npu", dtype), self.precision)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(scaler_state(state_dict))  # type: ignore[misc]


def refuse_fp16_mixed(precision: str) -> None:
    if precision == "16-mixed":
        raise ValueError(
            "ModelParallelStrategy has no gradient scaler, so it cannot use `precision='16-mixed'`."
            " Use 'bf16-mixed'."
        )
