"""Chooses the backend once per process, takes it through its life cycle, and offers its device.

Code above this package never asks which backend it got: it probes :func:`capabilities`. Importing
the package imports neither torch nor the configuration's dependencies.
"""

from npu_strategy._backend import npu, torch_npu
from npu_strategy._runtime import distributed
from npu_strategy._runtime.ascend import advise_on_failed_import, find_cann
from npu_strategy._runtime.chooser import check, check_enabled, choose
from npu_strategy._runtime.device import (
    all_in_plain_format,
    capabilities,
    check_precision,
    checked_stream,
    current_stream,
    describe,
    device_count,
    empty_cache,
    host_addresses,
    in_plain_format,
    npu_index,
    open_device,
    profile,
    profiler,
    with_real_zeros,
)
from npu_strategy._runtime.health import (
    check_health,
    is_reported_once,
    raise_in_main_thread,
    raw_stream,
    remember_failure,
)
from npu_strategy._runtime.lifecycle import (
    Exit,
    at_exit,
    attach,
    configure,
    devices_with_memory,
    is_asked_for,
    is_available,
    is_started,
    prepare,
    require,
    start,
)
from npu_strategy._runtime.storages import follow_storage, use_count
