"""The `torch_npu.npu_*` operators that training code calls, as references in plain torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_strategy._sim.decompositions import implement, override
from npu_strategy._sim.operators import (
    derivatives,
    experts,
    fusion_attention,
    layers,
    schemas,
    stock_attention,
)
from npu_strategy._sim.operators.kernel import kernel_of
from npu_strategy._sim.operators.limits import dtype_of

# The releases of torch_npu differ in which backward operators they have.
_KERNELS: dict[str, Callable[..., Any]] = {
    "npu_rms_norm": layers.rms_norm,
    "npu_rms_norm_backward": layers.rms_norm_backward,
    "npu_rotary_mul": layers.rotary_mul,
    "npu_rotary_mul_backward": layers.rotary_mul_backward,
    "npu_swiglu": layers.swiglu,
    "npu_swiglu_backward": layers.swiglu_backward,
    "npu_gelu": layers.gelu,
    "npu_gelu_backward": layers.gelu_backward,
    "npu_geglu": layers.geglu,
    "npu_geglu_grad": layers.geglu_grad,
    "npu_cross_entropy_loss": layers.cross_entropy_loss,
    "npu_cross_entropy_loss_backward": layers.cross_entropy_loss_backward,
    "npu_apply_adam_w.out": layers.apply_adam_w,
    "npu_moe_token_permute": experts.permute,
    "npu_moe_token_permute_grad": experts.permute_grad,
    "npu_moe_token_permute_grad_v2": experts.permute_grad_v2,
    "npu_moe_token_unpermute": experts.unpermute,
    "_npu_moe_token_unpermute": experts.unpermute_and_keep,
    "npu_moe_token_unpermute_grad": experts.unpermute_grad,
    "npu_moe_token_unpermute_grad_v2": experts.unpermute_grad_v2,
    "npu_grouped_matmul": experts.grouped_matmul,
    "npu_grouped_matmul.List": experts.grouped_matmul,
    "npu_fusion_attention": fusion_attention.forward,
    "npu_fusion_attention_grad": fusion_attention.backward,
}
# NCHW, NHWC, ND and NCDHW.
_PLAIN_FORMATS = (0, 1, 2, 30)

# Registrations last as long as their library.
_libraries: list[torch.library.Library] = []


def register_under_torch_npu() -> None:
    """torch_npu's own derivatives and shape functions stay in use."""
    library, kernels = _library("npu", "IMPL"), dict(_KERNELS)
    if _find("npu", "_npu_moe_token_unpermute"):
        # torch 2.7 refuses a second kernel from Python.
        del kernels["npu_moe_token_unpermute"]
        implement("npu::npu_moe_token_unpermute", _unpermute_with_its_derivative)
    for name, function in kernels.items():
        if operator := _find("npu", name):
            override(library, name, kernel_of(function, operator._schema), "PrivateUse1")
    # torch_npu's own code, such as its process group, casts through these too.
    implement("npu::_npu_dtype_cast", _cast)
    implement("npu::npu_dtype_cast", _cast)
    _register_stock_attention()


def register_built_in() -> None:
    library = _define("npu", schemas.SCHEMAS, _KERNELS)
    library.impl("npu_dtype_cast", _cast, "CompositeImplicitAutograd")
    library.impl("npu_format_cast", _cast_format, "CompositeImplicitAutograd")
    _register_stock_attention()


def _register_stock_attention() -> None:
    kernels: Any = {
        "attention": stock_attention.attention,
        "attention_backward": stock_attention.attention_backward,
    }
    _define("npu_strategy", stock_attention.SCHEMAS, kernels)
    implement("aten::scaled_dot_product_attention", stock_attention.scaled_dot_product_attention)


def _define(
    namespace: str, signatures: list[str], kernels: dict[str, Callable[..., Any]]
) -> torch.library.Library:
    library = _library(namespace, "FRAGMENT")
    for signature in signatures:
        library.define(signature)
    for name in (signature.partition("(")[0] for signature in signatures):
        if name in kernels:
            kernel = kernel_of(kernels[name], _find(namespace, name)._schema)
            library.impl(name, kernel, "PrivateUse1")
            # The shapes of grouped products depend on values, so torch.compile must not trace them.
            if "grouped" not in name:
                library.impl(name, kernel, "Meta")
        if name in derivatives.DERIVATIVES:
            derivatives.register(library, name)
    return library


def _library(namespace: str, kind: str) -> torch.library.Library:
    _libraries.append(torch.library.Library(namespace, kind))
    return _libraries[-1]


def _find(namespace: str, name: str) -> Any:
    name, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name, None), overload or "default", None)


def _unpermute_with_its_derivative(*args: Any, **kwargs: Any) -> Any:
    return torch.ops.npu._npu_moe_token_unpermute(*args, **kwargs)[0]


def _cast(tensor: Tensor, dtype: int | torch.dtype, input_dtype: int | None = None) -> Tensor:
    if input_dtype is not None or (wanted := dtype_of(dtype)) is None:
        raise NotImplementedError(
            "npu_dtype_cast with Ascend's own type numbers exists only on Ascend hardware."
        )
    return torch.empty_like(tensor, dtype=wanted).copy_(tensor)


def _cast_format(tensor: Tensor, acl_format: int, **dtypes: int | None) -> Tensor:
    if acl_format not in _PLAIN_FORMATS or any(number is not None for number in dtypes.values()):
        raise NotImplementedError(
            f"The simulator does not have npu_format_cast to format {acl_format}, or with "
            "dtypes. It has only the plain formats, such as 2 (ND)."
        )
    return tensor
