"""The test process runs on the preset `sim`, in whichever lane the environment gives."""

import os
import signal

import pytest

import npu_strategy

for name in list(os.environ):
    if name.startswith(("NPU_SIM_", "NPU_STRATEGY_CONFIG", "NPU_STRATEGY_APPLIED", "ASCEND_")):
        del os.environ[name]
npu_strategy.configure("sim")
# A shell starts a background job with Ctrl-C ignored, which the tests' children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

from tests.support import simulator  # noqa: E402
from tests.support.lanes import LANE  # noqa: E402
from tests.support.polling import slow_down_torch_npus_polling  # noqa: E402


def pytest_report_header():
    return f"lane: {LANE.title}"


@pytest.fixture(autouse=True, scope="module")
def _cores_for_the_tests():
    slow_down_torch_npus_polling()


@pytest.fixture(autouse=True)
def _no_faults_left_behind():
    yield
    simulator.clear_faults()
