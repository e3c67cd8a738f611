"""The repairs that a job gets when Accelerate puts it on NPUs, whether or not it has asked for us.

None of them attaches the process. A job that is not on NPUs enters only `_load_file`, which looks
for a sign that it should be. docs/accelerate.md lists the repairs.
"""

import functools
import os
import re
import sys
import warnings
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from npu_strategy import _env, _runtime
from npu_strategy._applier import Patch, Stock, Table, incompatible, version_of
from npu_strategy._backend import series
from npu_strategy._patches import repairs, transfer_to_npu
from npu_strategy._patches import torch as torch_patches
from npu_strategy._runtime import cluster
from npu_strategy.errors import ConfigError, UserError

# The key under which Accelerate, from 1.16 on, saves the NPU's random state.
_RANDOM_STATE = "torch_npu_manual_seed"
# Accelerate refuses a key that it does not know, so a file asks for NPUs in a comment.
_NEEDS_NPUS = re.compile(rb"^# *npu-strategy: *needs NPUs\b", re.MULTILINE | re.IGNORECASE)
_WHOLE_NUMBERS = ("num_processes", "num_machines", "machine_rank", "main_process_port")


@dataclass
class _Job:
    #: The launcher's config file, not all of which reaches its arguments.
    file: Any = None
    file_needs_npus: bool = False
    #: Whether Accelerate's state has been started on NPUs.
    is_on_npus: bool = False


_job = _Job()


def install() -> None:
    for table in TABLES:
        table.apply()


def check() -> None:
    """Raise unless the installed Accelerate is new enough, and every patch fits it."""
    _require_version("1.11", "it")
    for table in TABLES:
        table.check()


def _require_version(oldest: str, feature: str) -> None:
    if series(version_of("accelerate")) < series(oldest):
        raise incompatible("accelerate", f"{feature} needs {oldest} or newer")


def _has_npus() -> bool:
    """Whether Accelerate would choose an NPU. It has imported torch_npu, if that is installed."""
    torch_npu = _runtime.torch_npu()
    return bool(torch_npu and torch_npu.npu.is_available())


def _may_use_npus() -> bool:
    return _runtime.is_asked_for() or _has_npus()


def _launches_on_npus() -> bool:
    return _job.file_needs_npus or _may_use_npus()


def _runs_on_npus() -> bool:
    return _job.is_on_npus or _runtime.is_asked_for()


def _load_file(stock: Stock, config_file: str | None) -> Any:
    """Note whether the launcher's file asks for NPUs. Every launch comes through here."""
    _job.file = file = stock(config_file)
    path = config_file or getattr(sys.modules[_FILES], "default_config_file", None)
    is_marked = path and _NEEDS_NPUS.search(Path(path).read_bytes())
    _job.file_needs_npus = bool(is_marked) or getattr(file, "distributed_type", "") == "MULTI_NPU"
    if _launches_on_npus():
        _convert_values(file.__dict__)
    return file


def _convert_values(settings: dict[str, Any]) -> None:
    """Accept `gpu_ids: [0, 1]`, `gpu_ids: 3`, `mixed_precision: no` and quoted numbers."""
    ids = settings.get("gpu_ids")
    if isinstance(ids, list):
        settings["gpu_ids"] = ",".join(map(str, ids))
    elif isinstance(ids, int):
        settings["gpu_ids"] = str(ids)
    if settings.get("mixed_precision") is False:
        settings["mixed_precision"] = "no"
    for name in _WHOLE_NUMBERS:
        if isinstance(value := settings.get(name), str) and value.strip().isdecimal():
            settings[name] = int(value)


def _prepare_launch(distributed: bool, stock: Stock, arguments: Namespace) -> Any:
    """Check that the launch has its NPUs and can start, before the launcher starts a process.

    Accelerate would train on the CPU if it found no NPU, whatever its file says.
    """
    from npu_strategy._patches import accelerate_launcher

    # Only the launcher of one process tells it to use the CPU.
    if not distributed and (arguments.cpu or getattr(arguments, "use_cpu", False)):
        return stock(arguments)
    try:
        if _runtime.is_asked_for() or not _has_npus():
            _runtime.require()
        accelerate_launcher.check(arguments, _job.file, distributed=distributed)
    except UserError as error:
        raise SystemExit(f"accelerate launch: {error}") from None
    return stock(arguments)


def _probe_bf16(stock: Stock, *args: Any, **kwargs: Any) -> bool:
    """Tell the launcher that bfloat16 is available. Each rank then asks its own chip.

    Asking the chip here would start an NPU in the launcher. This can go when the launcher no longer
    asks:
    https://github.com/huggingface/accelerate/blob/main/src/accelerate/commands/launch.py
    """
    return True


def _start_state(stock: Stock, state: Any, /, *args: Any, **kwargs: Any) -> None:
    """Make the repairs and set HCCL's defaults, before Accelerate first picks a device."""
    on_cpu = (args[0] if args else kwargs.get("cpu")) or _env.is_on("ACCELERATE_USE_CPU")
    if not on_cpu and not state._shared_state:
        cluster.check_started_by_a_launcher()
        _job.is_on_npus = True
        if _runtime.is_asked_for():
            check()
            _runtime.require()
        repairs.install()
        if _makes_hccl_group(kwargs.get("backend")):
            _check_a_device_for_each_rank()
            one_host = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
            _runtime.distributed.set_hccl_defaults(kwargs.get("timeout"), one_host=one_host)
            device = int(os.environ["LOCAL_RANK"]) % _runtime.npu().device_count()
            _runtime.distributed.announce_group(one_host=one_host, device=device)
            torch_patches.TABLE.apply()
    stock(state, *args, **kwargs)


def _makes_hccl_group(backend: str | None) -> bool:
    is_rank = int(os.environ.get("LOCAL_RANK", -1)) != -1
    has_group = sys.modules["torch"].distributed.is_initialized()
    return is_rank and not has_group and "hccl" in transfer_to_npu.translate(backend or "hccl")


def _check_a_device_for_each_rank() -> None:
    """Refuse more ranks than NPUs. Accelerate would put several on one, which HCCL cannot join."""
    processes, devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), _runtime.npu().device_count()
    # A script may have masked each rank down to a device of its own.
    if processes > devices and not (devices == 1 and _env.MASK in os.environ):
        message = (
            f"{processes} processes on this machine need an NPU each, and it has only {devices}. "
            "Start fewer processes, or select more devices."
        )
        if _runtime.is_asked_for():
            raise ConfigError(message)
        # The group works until its first collective, which a script may never make.
        warnings.warn(message, stacklevel=1)


def _add_gloo(stock: Stock, state: Any, cpu: Any, sagemaker: Any, backend: Any) -> Any:
    """Add gloo to HCCL when FSDP will pass CPU tensors, as its offload and full state dicts do.

    This can go when Accelerate adds it for NPUs as it does for NCCL:
    https://github.com/huggingface/accelerate/blob/main/src/accelerate/state.py
    """
    chosen, kind = stock(state, cpu, sagemaker, backend)
    full = os.environ.get("FSDP_STATE_DICT_TYPE") == "FULL_STATE_DICT"
    uses_cpu = _env.is_on("ACCELERATE_USE_FSDP") and (full or _env.is_on("FSDP_OFFLOAD_PARAMS"))
    if kind == "MULTI_NPU" and backend is None and uses_cpu:
        chosen = "npu:hccl,cpu:gloo"
    return chosen, kind


def _save_state(stock: Stock, directory: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Add the NPU's random state to a checkpoint, if Accelerate has left it out.

    This can go when 1.16 is the oldest release that we support:
    https://github.com/huggingface/accelerate/blob/main/src/accelerate/checkpointing.py
    """
    saved = stock(directory, *args, **kwargs)
    if file := _file_of_random_states(directory):
        states = sys.modules["accelerate.utils"].load(file)
        if _RANDOM_STATE not in states:
            states[_RANDOM_STATE] = _runtime.npu().get_rng_state_all()
            sys.modules["torch"].save(states, file)
    return saved


def _load_state(stock: Stock, directory: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Restore the NPU's random state from a checkpoint.

    Before 1.16 Accelerate skips it. Since then it only logs a failure, as with fewer devices than
    were saved. This can go when such a checkpoint loads:
    https://github.com/huggingface/accelerate/blob/main/src/accelerate/checkpointing.py
    """
    loaded = stock(directory, *args, **kwargs)
    if file := _file_of_random_states(directory):
        states = sys.modules["accelerate.utils"].load(file).get(_RANDOM_STATE)
        if isinstance(states, list):  # One state for each device.
            _runtime.npu().set_rng_state_all(states[: _runtime.npu().device_count()])
    return loaded


def _file_of_random_states(directory: Any) -> Path | None:
    """This rank's file of random states, if there is one and the rank is on an NPU."""
    state = sys.modules["accelerate.state"].PartialState()
    file = Path(directory, f"random_states_{state.process_index}.pkl")
    return file if state.device.type == "npu" and file.exists() else None


def _load_optimizer(stock: Stock, plugin: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuse a sharded FSDP checkpoint under a release that would load nothing into the optimizer.

    This can go when 1.13 is the oldest release that we support:
    https://github.com/huggingface/accelerate/blob/main/src/accelerate/utils/fsdp_utils.py
    """
    if plugin.state_dict_type.name != "FULL_STATE_DICT":
        _require_version("1.13", "resuming from a sharded FSDP checkpoint")
    return stock(plugin, *args, **kwargs)


def _fsdp2_scaler(stock: Stock, **kwargs: Any) -> Any:
    """Give FSDP2 the NPU's own gradient scaler.

    torch's generic scaler needs an operator that torch_npu's own avoids. This can go when
    `get_fsdp2_grad_scaler` chooses by device:
    https://github.com/huggingface/accelerate/blob/main/src/accelerate/utils/fsdp_utils.py
    """
    if kwargs.get("device") != "npu":
        return stock(**kwargs)
    del kwargs["device"]
    return _runtime.npu().amp.GradScaler(**kwargs)


def _register_hook(stock: Stock, handler: Any, model: Any) -> None:
    """Register DDP's hook through `_runtime.distributed`, which lets bfloat16 hooks onto NPUs."""
    if getattr(model, "device_type", None) == "npu":
        register = functools.partial(_runtime.distributed.register_comm_hook, model)
        model = SimpleNamespace(register_comm_hook=register)
    stock(handler, model)


def _build_profiler(stock: Stock, handler: Any) -> Any:
    """Let `ProfileKwargs` take the activity "npu", and build torch_npu's profiler for it.

    This can go when it knows that activity:
    https://github.com/huggingface/accelerate/blob/main/src/accelerate/utils/dataclasses.py
    """
    if "npu" not in (handler.activities or ()):
        return stock(handler)
    if others := sorted(set(handler.activities) - {"cpu", "npu"}):
        raise ValueError(f"The NPU's profiler cannot record {others}. Pass ['cpu', 'npu'].")
    flags = ("record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules")
    options = {name: getattr(handler, name) for name in ("on_trace_ready", *flags)}
    return _runtime.profile(handler.schedule_option, host="cpu" in handler.activities, **options)


_one_process, _ranks = (functools.partial(_prepare_launch, flag) for flag in (False, True))
_FILES = "accelerate.commands.config.config_args"
_HANDLERS = "accelerate.utils.dataclasses"
_LAUNCH = [
    Patch("accelerate.commands.launch", "is_bf16_available", _probe_bf16),
    Patch("accelerate.utils.launch", "prepare_simple_launcher_cmd_env", _one_process),
    Patch("accelerate.utils.launch", "prepare_multi_gpu_env", _ranks),
    Patch("accelerate.utils.launch", "prepare_deepspeed_cmd_env", _ranks),
]
_START = [Patch("accelerate.state", "PartialState.__init__", _start_state)]
_RUN = [
    Patch("accelerate.state", "PartialState._prepare_backend", _add_gloo),
    Patch("accelerate.checkpointing", "save_accelerator_state", _save_state),
    Patch("accelerate.checkpointing", "load_accelerator_state", _load_state),
    Patch("accelerate.utils.fsdp_utils", "load_fsdp_optimizer", _load_optimizer),
    Patch("accelerate.accelerator", "get_fsdp2_grad_scaler", _fsdp2_scaler),
    Patch(_HANDLERS, "DistributedDataParallelKwargs.register_comm_hook", _register_hook),
    Patch(_HANDLERS, "ProfileKwargs.build", _build_profiler),
]
TABLES = (
    Table("accelerate", [Patch(_FILES, "load_config_from_file", _load_file)]),
    Table("accelerate", _LAUNCH, when=_launches_on_npus),
    Table("accelerate", _START, when=_may_use_npus),
    Table("accelerate", _RUN, when=_runs_on_npus),
)
