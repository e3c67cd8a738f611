import functools
import importlib

import pytest

from npu_strategy.accelerate._patches import _WRAPPERS
from tests.support.lanes import needs_built_in_device
from tests.support.process import last_json, run_python


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("module", "path"), [(module, path) for module, paths in _WRAPPERS.items() for path in paths]
)
def test_accelerate_still_has_each_function_and_it_is_patched(module, path):
    function = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    assert "npu_strategy" in function.__code__.co_filename


@needs_built_in_device
def test_without_a_config_accelerate_runs_on_the_cpu_as_if_we_were_absent():
    code = """
        import json, os, torch
        from accelerate import Accelerator
        device = Accelerator().device.type
        print(json.dumps([device, hasattr(torch, "npu"), [v for v in os.environ if "HCCL" in v]]))
    """
    assert last_json(run_python(code, config=None)) == ["cpu", False, []]
