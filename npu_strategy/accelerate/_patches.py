"""Every patch to Accelerate. Each leaves a run that is not on NPUs as it was.

A patch is made as soon as its module has loaded, before another can import the function by name.
"""

import functools
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from npu_strategy import _hook, runtime
from npu_strategy._wrapping import wrap_if_present
from npu_strategy.errors import ConfigError, UserError
from npu_strategy.runtime import profiler
from npu_strategy.runtime.distributed import prepare_hccl
from npu_strategy.runtime.torch_patches import register_comm_hook


def apply(module: str) -> None:
    """Patch one of Accelerate's modules. The import hook calls this."""
    for path, wrapper in _WRAPPERS[module].items():
        owner, _, name = path.rpartition(".")
        wrap_if_present(
            getattr(sys.modules[module], owner) if owner else sys.modules[module], name, wrapper
        )


def _is_npu_run() -> bool:
    return _hook.is_configured() or runtime.is_available()


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def _read_file(stock: Callable[[Any], None], file: Any) -> None:
    """Accept what YAML makes of `gpu_ids: [0, 1]`, `gpu_ids: 3` and `mixed_precision: no`."""
    stock(file)
    if file.distributed_type == "MULTI_NPU" or _is_npu_run():
        if isinstance(file.gpu_ids, list):
            file.gpu_ids = ",".join(map(str, file.gpu_ids))
        elif isinstance(file.gpu_ids, int):
            file.gpu_ids = str(file.gpu_ids)
        if file.mixed_precision is False:
            file.mixed_precision = "no"


def _prepare_launch(
    stock: Callable[[Namespace], Any], arguments: Namespace, *, distributed: bool
) -> Any:
    # Only the launcher of one process tells it to use the CPU.
    if not distributed and (arguments.cpu or getattr(arguments, "use_cpu", False)):
        return stock(arguments)
    from npu_strategy.accelerate import _launcher

    if _is_npu_run() or (distributed and _launcher.is_meant_for_npus(arguments)):
        try:
            _launcher.check(arguments, distributed=distributed)
        except UserError as error:
            raise SystemExit(f"accelerate launch: {error}") from None
        _launcher.warn_of_ignored_settings(arguments)
    return stock(arguments)


def _probe_bf16(stock: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    # Asking would start an NPU in the launcher. Each rank asks for itself.
    return _is_npu_run() or stock(*args, **kwargs)


def _start_state(stock: Callable[..., None], state: Any, cpu: bool = False, **kwargs: Any) -> None:
    is_first = not state._shared_state
    if is_first and not cpu and not _is_set("ACCELERATE_USE_CPU") and _is_npu_run():
        runtime.require()
        if int(os.environ.get("LOCAL_RANK", -1)) != -1:
            _refuse_a_shared_device()
            one_host = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
            kwargs["timeout"] = prepare_hccl(kwargs.get("timeout"), one_host=one_host)
            if kwargs.get("backend") is None and _fsdp_keeps_tensors_on_cpu():
                kwargs["backend"] = "npu:hccl,cpu:gloo"
    stock(state, cpu, **kwargs)


def _refuse_a_shared_device() -> None:
    """torchrun and notebook_launcher count no devices, and Accelerate would wrap around."""
    processes, devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), runtime.device_count()
    # A script may have masked each rank down to a device of its own.
    if processes > devices and not (devices == 1 and "ASCEND_RT_VISIBLE_DEVICES" in os.environ):
        raise ConfigError(
            f"{processes} processes on this machine need an NPU each, and it has only {devices}. "
            "Start fewer processes, or select more devices."
        )


def _fsdp_keeps_tensors_on_cpu() -> bool:
    """When Accelerate adds gloo to NCCL."""
    full = os.environ.get("FSDP_STATE_DICT_TYPE") == "FULL_STATE_DICT"
    return _is_set("ACCELERATE_USE_FSDP") and (full or _is_set("FSDP_OFFLOAD_PARAMS"))


def _fsdp2_scaler(stock: Callable[..., Any], **kwargs: Any) -> Any:
    # torch's generic scaler needs an operator that torch_npu's own scaler avoids.
    if kwargs.get("device") != "npu":
        return stock(**kwargs)
    del kwargs["device"]
    return sys.modules["torch"].npu.amp.GradScaler(**kwargs)


def _register_hook(stock: Callable[[Any, Any], None], handler: Any, model: Any) -> None:
    if getattr(model, "device_type", None) == "npu":
        model = SimpleNamespace(register_comm_hook=functools.partial(register_comm_hook, model))
    stock(handler, model)


def _build_profiler(stock: Callable[[Any], Any], handler: Any) -> Any:
    if "npu" not in (handler.activities or ()):
        return stock(handler)
    if others := sorted(set(handler.activities) - {"cpu", "npu"}):
        raise ValueError(f"The NPU's profiler cannot record {others}. Pass ['cpu', 'npu'].")
    flags = ("record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules")
    options = {name: getattr(handler, name) for name in ("on_trace_ready", *flags)}
    return profiler.create(handler.schedule_option, host="cpu" in handler.activities, **options)


_WRAPPERS: dict[str, dict[str, Callable[..., Any]]] = {
    "accelerate.accelerator": {"get_fsdp2_grad_scaler": _fsdp2_scaler},
    "accelerate.commands.config.config_args": {"ClusterConfig.__post_init__": _read_file},
    "accelerate.commands.launch": {"is_bf16_available": _probe_bf16},
    "accelerate.state": {"PartialState.__init__": _start_state},
    "accelerate.utils.dataclasses": {
        "DistributedDataParallelKwargs.register_comm_hook": _register_hook,
        "ProfileKwargs.build": _build_profiler,
    },
    "accelerate.utils.launch": {
        "prepare_deepspeed_cmd_env": functools.partial(_prepare_launch, distributed=True),
        "prepare_multi_gpu_env": functools.partial(_prepare_launch, distributed=True),
        "prepare_simple_launcher_cmd_env": functools.partial(_prepare_launch, distributed=False),
    },
}
