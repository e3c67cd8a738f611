import pytest
import torch

from npu_strategy import _sim

LANE = _sim.choose()

needs_torch_npu = pytest.mark.skipif(
    not isinstance(LANE, _sim.Vendor), reason="torch-npu is not installed"
)
needs_built_in_device = pytest.mark.skipif(
    not isinstance(LANE, _sim.BuiltIn), reason="torch-npu owns the npu device"
)
# torch_npu adds its transfers to torch's as overloads, so in a CUDA build it is CUDA's that run.
needs_stock_transfers = pytest.mark.skipif(
    isinstance(LANE, _sim.Vendor) and torch.backends.cuda.is_built(),
    reason="torch_npu's own scatter and broadcast need a CPU build of torch",
)
