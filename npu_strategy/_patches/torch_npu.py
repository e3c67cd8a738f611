"""The patches to torch_npu, applied on attaching."""

from typing import Any

from npu_strategy._patches.applier import Patch, Stock, Table


def _separate_gradients(stock: Stock, optimizer: Any) -> None:
    """The fused optimizers move each gradient's whole storage, so it must hold no other.

    The gradients that `npu_dp` sums in one collective are views of one buffer.
    """
    if not optimizer.is_params_grads_combined:
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            gradient = parameter.grad
            if gradient is not None and gradient.untyped_storage().nbytes() > gradient.nbytes:
                parameter.grad = gradient.clone()
    stock(optimizer)


TABLE = Table(
    "torch_npu",
    [
        Patch(
            "torch_npu.optim.npu_fused_optim_base",
            "NpuFusedOptimizerBase._maybe_init_combined_params_and_grads",
            _separate_gradients,
        )
    ],
)
