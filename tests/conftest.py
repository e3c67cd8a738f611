"""The test process runs on the preset `sim`, in whichever lane the environment gives."""

import os
import signal
from pathlib import Path

import pytest

import npu_strategy

for name in list(os.environ):
    if name.startswith(("NPU_SIM_", "NPU_STRATEGY_CONFIG", "NPU_STRATEGY_APPLIED", "ASCEND_")):
        del os.environ[name]
_paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parent / "support/startup")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))
npu_strategy.configure("sim")
# A shell starts a background job with Ctrl-C ignored, which the tests' children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

from npu_strategy import _sim  # noqa: E402
from tests.support import overhead, peers, simulator  # noqa: E402
from tests.support.lanes import LANE  # noqa: E402

overhead.seed_without_tracebacks()
if isinstance(LANE, _sim.Vendor):
    overhead.slow_down_polling()


def pytest_report_header():
    return f"lane: {LANE.title}"


def pytest_collection_finish():
    # Some tests import the benchmarks' harness, which replaces the fork server's list of imports.
    peers.choose_the_fork_servers_imports()
    overhead.freeze_the_imports()


@pytest.fixture(autouse=True)
def _no_faults_left_behind():
    yield
    simulator.clear_faults()
