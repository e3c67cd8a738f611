import pytest

from npu_strategy import runtime

LANE = runtime.diagnose("sim").lane

needs_torch_npu = pytest.mark.skipif(
    LANE is not runtime.Lane.VENDOR, reason="torch-npu is not installed"
)
needs_built_in_device = pytest.mark.skipif(
    LANE is not runtime.Lane.BUILT_IN, reason="torch-npu owns the npu device"
)
