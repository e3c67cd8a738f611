"""Fused kernels, written in the builder vocabulary of torch_npu's DVM. See docs/fusion.md."""

from torch import bfloat16, float16, float32, int32, int64
from torch import bool as bool_

from npu_strategy.fusion._autograd import differentiable
from npu_strategy.fusion._builder import Builder
from npu_strategy.fusion._graph import Scalar, Value
from npu_strategy.fusion._kernel import Kernel, kernel

__all__ = [
    "Builder",
    "Kernel",
    "Scalar",
    "Value",
    "bfloat16",
    "bool_",
    "differentiable",
    "float16",
    "float32",
    "int32",
    "int64",
    "kernel",
]
