"""NPU tensors between the processes of one host, without a copy.

Queues, pipes and process arguments of ``torch.multiprocessing`` need nothing from here. These
functions are for choosing the receiving device, taking a message back, or allocating up front.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from npu_strategy.ipc._tensors import (
        Handle,
        HandleError,
        collect,
        empty,
        is_valid,
        revoke_unread,
        share,
    )

__all__ = ["Handle", "HandleError", "collect", "empty", "is_valid", "revoke_unread", "share"]


# Every NPU run imports this package for its patches, while torch itself may be half imported.
def __getattr__(name: str) -> object:
    if name in __all__:
        from npu_strategy.ipc import _tensors

        return getattr(_tensors, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
