"""Takes away costs that every test process would pay, and that test nothing."""

import ctypes
import gc
import inspect
import types

import torch

_PR_SET_TIMERSLACK = 29
_SLACK_NS = 500_000


def slow_down_polling():
    """Lets short sleeps last longer, in the threads and processes that start from here on.

    torch_npu has a thread for each device that polls a queue with usleep(1), for ever. Four of them
    take a quarter of a core. They only free the parameters of finished tasks.
    """
    ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(_SLACK_NS))


def freeze_the_imports():
    """Hides the objects made so far from the collector. Walking them takes 0.3 s each time."""
    apply = inspect.getattr_static(torch.autograd.Function, "apply")
    # Where `apply` is native, npu_dp asks the collector which modules have a name for it.
    if not isinstance(apply, types.ClassMethodDescriptorType):
        gc.collect()
        gc.freeze()


def skip_the_search_for_a_test_case():
    """Keeps OpInfo from walking the stack, for each operator's samples, to find a unittest case.

    There is none, and `inspect.stack` looks through every imported module for each frame.
    """
    from torch.testing._internal import common_utils
    from torch.testing._internal.opinfo import core

    common_utils.extract_test_fn = core.extract_test_fn = lambda: None


def seed_without_tracebacks():
    """Keeps `torch.manual_seed` from formatting the stack once for each kind of GPU.

    It saves those for an error at the start of a GPU, which no test starts. That is a fifth of the
    time of a sweep, since OpInfo seeds before each sample.
    """
    for module in (torch.cuda, torch.xpu, torch.mtia):
        module.traceback = types.SimpleNamespace(format_stack=list)
