from npu_strategy import ConfigError
from npu_strategy._backend import check_tuning
from npu_strategy._config.allocator import TUNING_KEYS
from tests.support.lanes import needs_torch_npu
from tests.support.process import last_json, run_python

START_WITH_EACH = """
import json, os, torch

def starts(entry):
    if os.fork() == 0:
        os.environ["PYTORCH_NPU_ALLOC_CONF"] = entry
        try:
            torch.empty(1, device="npu")
            os._exit(0)
        finally:
            os._exit(1)
    return os.wait()[1] == 0

print(json.dumps([starts(entry) for entry in os.environ["ENTRIES"].split()]))
"""
VALUES = {
    **{key: 64 if key.endswith("_mb") else False for key in TUNING_KEYS},
    "garbage_collection_threshold": 0.5,
    "roundup_power2_divisions": 4,
    "base_addr_aligned_kb": 4,
    "page_size": "1g",
    "no_such_key": 1,
}


def is_accepted(key):
    try:
        check_tuning([key])
    except ConfigError:
        return False
    return True


@needs_torch_npu
def test_we_refuse_exactly_the_keys_that_torch_npu_refuses():
    entries = " ".join(f"{key}:{value}" for key, value in VALUES.items())
    starts = last_json(run_python(START_WITH_EACH, ENTRIES=entries))
    assert dict(zip(VALUES, starts, strict=True)) == {key: is_accepted(key) for key in VALUES}
