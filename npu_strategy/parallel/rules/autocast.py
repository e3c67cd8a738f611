"""Lets a layer's rule convert the copies of a weight once for a step, and not at every use."""

import torch

from npu_strategy.parallel.rules.call import Apply, Call


def casting_once(apply: Apply) -> Apply:
    """Wrap the rule of a function whose operands autocast converts to half precision.

    Only a function of the list `lower_precision_fp` may be given this, which torch_npu has in
    https://github.com/Ascend/pytorch/blob/0c9b75c7/torch_npu/csrc/aten/AutoCastOps.cpp.
    """

    def run(call: Call) -> object:
        if not (torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled()):
            return apply(call)
        try:
            call.placement.autocast_to = torch.get_autocast_dtype("npu")
            return apply(call)
        finally:
            call.placement.autocast_to = None

    return run
