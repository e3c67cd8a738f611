import re
import sys

import pytest

from tests.support.process import ROOT, run

pytestmark = [pytest.mark.full, pytest.mark.no_device]


@pytest.mark.parametrize(
    ("example", "last_words"),
    [
        ("device_loader.py", r"epoch 2: batches on npu:0, loss 0\.0"),
        ("shared_loader.py", r"learning rate 0\.1: loss 0\.0000 on npu:2"),
        ("shared_weights.py", r"step 30: the evaluator sees a loss of 0\.0"),
    ],
)
def test_an_example_learns(example, last_words):
    result = run(sys.executable, ROOT / "examples" / example)
    assert re.search(last_words, result.stdout), result.stdout
    assert "Traceback" not in result.stderr
