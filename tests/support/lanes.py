import pytest

from npu_strategy import _sim

LANE = _sim.choose()

needs_torch_npu = pytest.mark.skipif(
    not isinstance(LANE, _sim.Vendor), reason="torch-npu is not installed"
)
needs_built_in_device = pytest.mark.skipif(
    not isinstance(LANE, _sim.BuiltIn), reason="torch-npu owns the npu device"
)
