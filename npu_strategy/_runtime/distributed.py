"""What a job of one process per device needs on NPUs, whichever framework runs it."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

DEFAULT_TIMEOUT = timedelta(minutes=30)  # torch's
# The first-generation 910 and the 310P refuse to start with a longer HCCL_EXEC_TIMEOUT.
_LONGEST_EXEC_SECONDS = 17340
# Lists what `set_hccl_defaults` has set, so that no later run takes it for the user's choice. It is
# a variable too, because that run may be in a child process.
_DEFAULTS = "NPU_STRATEGY_HCCL_DEFAULTS"


@dataclass(frozen=True)
class Announcement:
    """A process group that a framework is about to make, and which uses HCCL."""

    one_host: bool
    #: The index of this rank's NPU.
    device: int


_announced: Announcement | None = None


def set_hccl_defaults(timeout: timedelta | None, *, one_host: bool) -> None:
    """Fill in the variables of HCCL that the user left unset, from the process group's timeout.

    HCCL ignores that timeout. Left alone, it gives up on a rank that is two minutes late, and two
    jobs on one host fight over its ports.
    """
    unset_hccl_defaults()
    seconds = math.ceil((timeout or DEFAULT_TIMEOUT).total_seconds())
    defaults = {
        "HCCL_CONNECT_TIMEOUT": str(min(max(seconds, 120), 7200)),
        "HCCL_EXEC_TIMEOUT": str(min(seconds, _LONGEST_EXEC_SECONDS)),
    }
    if one_host and "HCCL_IF_BASE_PORT" not in os.environ:
        defaults["HCCL_HOST_SOCKET_PORT_RANGE"] = "auto"
    ours = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(ours | {_DEFAULTS: json.dumps(ours)})


def add_hccl_default(name: str, value: str) -> None:
    """Set one more variable, which `unset_hccl_defaults` removes with the others."""
    ours = json.loads(os.environ.get(_DEFAULTS, "{}")) | {name: value}
    os.environ.update({name: value, _DEFAULTS: json.dumps(ours)})


def remove_hccl_default(name: str) -> None:
    """Remove one variable, if it is a default of ours and not the user's choice."""
    ours = json.loads(os.environ.get(_DEFAULTS, "{}"))
    if name in ours:
        del ours[name], os.environ[name]
        os.environ[_DEFAULTS] = json.dumps(ours)


def announce_group(*, one_host: bool, device: int) -> None:
    """Note that the next process group is the framework's own, which uses HCCL."""
    global _announced
    _announced = Announcement(one_host, device)


def take_announcement() -> Announcement | None:
    """Return, once, what has been announced. Any other group gets None."""
    global _announced
    announced, _announced = _announced, None
    return announced


def unset_hccl_defaults() -> None:
    """Remove the variables that `set_hccl_defaults` has set, unless they have changed since."""
    for name, value in json.loads(os.environ.pop(_DEFAULTS, "{}")).items():
        if os.environ.get(name) == value:
            del os.environ[name]


def has_hccl_defaults() -> bool:
    """Whether Lightning or Accelerate is making this job's process group, or has made it."""
    return _DEFAULTS in os.environ


def register_comm_hook(model: Any, state: object, hook: Callable[..., Any]) -> None:
    """Register a communication hook with a DDP model, hiding the name of a bfloat16 hook.

    torch knows those hooks by their names, and refuses them off GPUs. The wrapper can go when
    `_check_comm_hook` accepts any device that has bfloat16:
    https://github.com/pytorch/pytorch/blob/main/torch/nn/parallel/distributed.py
    """
    if model.device_type == "npu" and hook.__name__.startswith("bf16_compress"):
        refused = hook

        def hook(state, bucket):  # type: ignore[no-untyped-def]  # DDP checks any annotations.
            return refused(state, bucket)

    model.register_comm_hook(state, hook)
