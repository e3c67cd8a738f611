"""What a job of one process per device needs from its environment, whoever launched it."""

from __future__ import annotations

import math
import os
from datetime import timedelta

from npu_strategy.runtime.rendezvous import hide_earlier_attempts

_DEFAULT_TIMEOUT = timedelta(minutes=30)  # torch's
LONGEST_SECONDS = 2**31 - 1
HCCL_VARIABLES = ("HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT", "HCCL_HOST_SOCKET_PORT_RANGE")


def prepare_hccl(timeout: timedelta | None, *, one_host: bool) -> timedelta:
    """Fill in the `HCCL_VARIABLES` that the user left unset, and return the group's timeout.

    HCCL ignores the process group's timeout. Left alone, it gives up on a rank that is two minutes
    late, and two jobs on one host fight over its ports.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        hide_earlier_attempts()
    seconds = math.ceil((timeout or _DEFAULT_TIMEOUT).total_seconds())
    os.environ.setdefault("HCCL_CONNECT_TIMEOUT", str(min(max(seconds, 120), 7200)))
    if one_host and "HCCL_IF_BASE_PORT" not in os.environ:
        os.environ.setdefault("HCCL_HOST_SOCKET_PORT_RANGE", "auto")
    execution = os.environ.setdefault("HCCL_EXEC_TIMEOUT", str(min(seconds, LONGEST_SECONDS)))
    if timeout in (None, _DEFAULT_TIMEOUT) and execution.isdecimal():
        # Or else the group's watchdog would cut a longer setting short. HCCL reads 0 as never.
        return max(_DEFAULT_TIMEOUT, timedelta(seconds=int(execution) or LONGEST_SECONDS))
    return timeout or _DEFAULT_TIMEOUT
