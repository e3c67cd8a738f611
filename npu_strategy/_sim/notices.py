"""What the simulator says where it does less than Ascend."""

import warnings


def warn_of_host_trace() -> None:
    warnings.warn(
        "The simulator has no device profiler. This trace holds the host's times, which say "
        "nothing of an NPU's.",
        stacklevel=1,
    )
