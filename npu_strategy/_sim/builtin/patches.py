"""What torch_npu patches in torch for its own device, done on attaching to the built-in one."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from npu_strategy import _tree, _triggers
from npu_strategy._applier import Patch, Stock, Table

_SCALER_MODULE = "torch.distributed.fsdp.sharded_grad_scaler"


def install() -> None:
    DATA_PARALLEL_TABLE.require()
    # Checking it now would import all of FSDP.
    _triggers.after_import(_SCALER_MODULE, SCALER_TABLE.require)


def _collective(name: str, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Serve one of `torch.nn.DataParallel`'s collectives with ours, unless it involves CUDA.

    torch's own call `torch._C` functions that only a CUDA build has, and torch_npu replaces.
    """
    leaves = _tree.leaves((args, kwargs))
    places = [leaf.device if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    if any(str(place).startswith("cuda") for place in places):
        return stock(*args, **kwargs)
    # This is the one import that points up: here the device is a user of our public collectives.
    from npu_strategy import comm

    # torch's callers expect complex tensors back as real ones.
    if args and not name.startswith("reduce_add"):
        args = (_tree.map_tensors(_as_real, args[0]), *args[1:])
    return getattr(comm, name)(*args, **kwargs)


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _keep_thread_state(stock: Stock, modules: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """Run each replica under the caller's inference mode and NPU autocast.

    `parallel_apply` starts a thread for each replica. It passes on neither inference mode nor
    autocast's dtype, and asks only CUDA whether autocast is on. This can go when it passes them on:
    https://github.com/pytorch/pytorch/blob/main/torch/nn/parallel/parallel_apply.py
    """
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


def _default_to_npu(
    stock: Stock, scaler: Any, device: str = "npu", *args: Any, **kwargs: Any
) -> None:
    """Make the NPU the default device of FSDP's scaler, as torch_npu does by replacing the class.

    `_patches/cuda_amp.py` is not enough, because it leaves "cuda" alone on a machine with a GPU.
    """
    stock(scaler, device, *args, **kwargs)


_COLLECTIVES = "broadcast broadcast_coalesced gather reduce_add reduce_add_coalesced scatter"
DATA_PARALLEL_TABLE = Table(
    "torch",
    [
        Patch("torch.nn.parallel.comm", name, functools.partial(_collective, name))
        for name in _COLLECTIVES.split()
    ]
    + [
        Patch(f"torch.nn.parallel{module}", "parallel_apply", _keep_thread_state)
        for module in ("", ".parallel_apply", ".data_parallel")
    ],
)
SCALER_TABLE = Table(
    "torch", [Patch(_SCALER_MODULE, "ShardedGradScaler.__init__", _default_to_npu)]
)
