"""torch_npu has a thread for each device that polls a queue with usleep(1), for ever.

In an idle test process, four of them take half a core from the processes that the test has started.
"""

import contextlib
from pathlib import Path

_SLACK_NS = 1_000_000


def slow_down_torch_npus_polling():
    """Those threads only free the parameters of finished tasks. Slowing them needs root."""
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if (task / "comm").read_text().startswith("release_thread"):
                Path("/proc", task.name, "timerslack_ns").write_text(str(_SLACK_NS))
