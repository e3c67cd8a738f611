"""Makes `torch.nn.DataParallel` work on the built-in device, as torch_npu does on its own.

The import hook calls `install` when that device is loaded. Calls on other devices are passed on.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch


def install() -> None:
    stock = sys.modules["torch.nn.parallel.comm"]
    for name in (
        "broadcast",
        "broadcast_coalesced",
        "gather",
        "reduce_add",
        "reduce_add_coalesced",
        "scatter",
    ):
        setattr(stock, name, _on_npu(name, getattr(stock, name)))

    parallel_apply = _with_thread_state(torch.nn.parallel.parallel_apply)
    for module in ("", ".parallel_apply", ".data_parallel"):
        vars(sys.modules[f"torch.nn.parallel{module}"])["parallel_apply"] = parallel_apply


def _first_tensor(value: Any) -> torch.Tensor | None:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return value if isinstance(value, torch.Tensor) else None


def _on_npu(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    """torch's own are built on `torch._C` functions that are absent, or for CUDA only."""

    @functools.wraps(stock)
    def collective(*args: Any, **kwargs: Any) -> Any:
        tensor = _first_tensor([*args, *kwargs.values()])
        if not hasattr(torch, "npu") or (tensor is not None and tensor.is_cuda):
            return stock(*args, **kwargs)
        from npu_strategy import comm

        # torch's callers expect complex tensors back as real ones.
        if args and name not in ("reduce_add", "reduce_add_coalesced"):
            args = (_as_real(args[0]), *args[1:])
        if name == "scatter" and len(args) == 5 and args[4] is not None:
            args = (*args[:4], [_as_npu_stream(stream) for stream in args[4]])
        return getattr(comm, name)(*args, **kwargs)

    return collective


def _as_real(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.view_as_real(value) if value.is_complex() else value
    return [_as_real(item) for item in value]


def _as_npu_stream(stream: Any) -> Any:
    """torch makes its copy streams as plain `torch.Stream`s."""
    if type(stream) is not torch.Stream:
        return stream
    return torch.get_device_module("npu").Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def _with_thread_state(stock: Callable[..., Any]) -> Callable[..., Any]:
    """torch's threads drop inference mode, and ask only CUDA whether autocast is on."""

    @functools.wraps(stock)
    def parallel_apply(modules: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if not hasattr(torch, "npu"):
            return stock(modules, *args, **kwargs)
        inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        autocast = torch.get_autocast_dtype("npu"), torch.is_autocast_enabled("npu")

        def call(module: Any, /, *inputs: Any, **keywords: Any) -> Any:
            with (
                torch.inference_mode(inference),
                torch.set_grad_enabled(grad),
                torch.autocast("npu", *autocast),
            ):
                return module(*inputs, **keywords)

        return stock([functools.partial(call, module) for module in modules], *args, **kwargs)

    return parallel_apply
