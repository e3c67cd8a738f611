"""An allocator is chosen once in a process, so each kind has a process of its own."""

import json
import shutil
import sys

import pytest
import torch

from npu_strategy import ConfigError, memory
from tests.memory.support import ARENA_SIZE, MIB, VARIABLE, block
from tests.support.lanes import needs_built_in_device, needs_torch_npu
from tests.support.process import ROOT, last_json, run, run_python

ROLES = ("alloc", "free", "init", "reset", "memory_fraction", "base_alloc", "reset_peak")


@pytest.mark.full
@pytest.mark.parametrize("kind", ["direct", "arena", "plugin"])
def test_the_contract_holds(kind, plugin_library):
    settings = {
        "direct": {},
        "arena": {"limit": ARENA_SIZE},
        "plugin": {"library": str(plugin_library), **{role: f"test_{role}" for role in ROLES}},
    }[kind]
    files = ["tests/memory/test_contract.py", "tests/memory/particulars.py"]
    chosen = {VARIABLE: json.dumps({"kind": kind, **settings})}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *files]
    result = run(*command, config=None, cwd=ROOT, **chosen)
    assert "error while" not in result.stderr


@pytest.mark.full
def test_the_example_plugin_is_chosen_by_its_config_and_lightning_logs_it(tmp_path, plugin_library):
    shutil.copy(ROOT / "examples/allocator_plugin/plugin.yaml", tmp_path)
    shutil.copy(plugin_library, tmp_path)
    code = """
        import ctypes, json, torch, pytorch_lightning as pl
        from pytorch_lightning.demos.boring_classes import BoringModel

        trainer = pl.Trainer(
            accelerator="npu", devices=1, max_steps=2, log_every_n_steps=1,
            logger=pl.loggers.CSVLogger("logs"), callbacks=[pl.callbacks.DeviceStatsMonitor()],
            enable_checkpointing=False, enable_progress_bar=False, limit_val_batches=0,
        )
        kept = torch.ones(1000, device="npu")
        trainer.fit(BoringModel())
        print(json.dumps(ctypes.CDLL("./libplugin.so").plugin_live_bytes()))
    """
    assert last_json(run_python(code, config="plugin.yaml", cwd=tmp_path)) >= 4096
    header, *rows = next(tmp_path.rglob("metrics.csv")).read_text().splitlines()
    name = "DeviceStatsMonitor.on_train_batch_end/allocated_bytes.all.current"
    logged = [row.split(",")[header.split(",").index(name)] for row in rows]
    assert min(float(value) for value in logged if value) > 4096


CHOICES = """
    import json, os, torch
    from npu_strategy import memory

    def arena_leaves_room_for_hccl():
        memory.use_allocator("arena", limit="99%")
        torch.empty(1, device="npu")

    def limit_above_capacity():
        memory.use_allocator("caching", limit="9GiB")
        memory.stats()
        torch.empty(1, device="npu")

    def caching_limit():
        memory.use_allocator("caching", limit="64MiB")
        torch.empty(1, device="npu")
        assert torch.npu.current_device() == 0
        torch.empty(100 << 20, dtype=torch.uint8, device="npu:3")

    def tuning():
        vars(torch.npu.memory).pop("_set_allocator_settings", None)  # as in torch-npu 2.7.1
        os.environ["PYTORCH_NPU_ALLOC_CONF"] = "max_split_size_mb:64"
        memory.use_allocator("caching", max_split_size_mb=48, expandable_segments=False)
        memory.use_allocator("caching", max_split_size_mb=32, base_addr_aligned_kb=4)
        torch.empty(1, device="npu")
        return memory.stats()["max_split_size"], os.environ["PYTORCH_NPU_ALLOC_CONF"]

    def tuning_in_two_places():
        os.environ["PYTORCH_ALLOC_CONF"] = "max_split_size_mb:64"
        memory.use_allocator("caching", max_split_size_mb=32)

    def without_the_unpadded_malloc():
        from npu_strategy import _C
        _C.hide_function("aclrtMallocAlign32", True)
        memory.use_allocator("direct")
        return torch.ones(3, device="npu").sum().item()

    def stock_plugin():
        torch.npu.change_current_allocator(
            torch.npu.NPUPluggableAllocator(os.environ["LIBRARY"], "plugin_alloc", "plugin_free")
        )
        tensor = torch.empty(1, device="npu")
        return memory.stats()["allocation.all.current"]

    outcomes = {}
    for case in (arena_leaves_room_for_hccl, limit_above_capacity, caching_limit, tuning,
                 tuning_in_two_places, without_the_unpadded_malloc, stock_plugin):
        answer, question = os.pipe()
        if os.fork() == 0:
            try:
                outcome = case()
            except Exception as error:
                outcome = f"{type(error).__name__}: {error}"
            os.write(question, json.dumps(outcome).encode())
            os._exit(0)
        os.close(question)
        outcomes[case.__name__] = json.loads(os.read(answer, 1 << 16) or '"crashed"')
        os.wait()
    print(json.dumps(outcomes))
"""


@pytest.fixture(scope="module")
def outcomes(plugin_library):
    return last_json(run_python(CHOICES, LIBRARY=plugin_library))


def test_an_arena_leaves_room_for_hccl(outcomes):
    assert outcomes["arena_leaves_room_for_hccl"].startswith("OutOfMemoryError")
    assert "400.00 MiB must stay free for HCCL" in outcomes["arena_leaves_room_for_hccl"]


def test_a_limit_is_checked_and_reaches_every_device(outcomes):
    assert "but the device has 8" in outcomes["limit_above_capacity"]
    assert outcomes["caching_limit"].startswith("OutOfMemoryError")
    assert "64.00 MiB allowed" in outcomes["caching_limit"]


@needs_torch_npu
def test_tuning_keys_reach_any_torch_npu_but_no_child_process(outcomes):
    assert outcomes["tuning"] == [32 * MIB, "max_split_size_mb:64"]
    assert "exits if PYTORCH_ALLOC_CONF is set" in outcomes["tuning_in_two_places"]


def test_an_older_cann_is_served(outcomes):
    assert outcomes["without_the_unpadded_malloc"] == 3


@needs_torch_npu
def test_asking_about_a_stock_plugin_is_an_error_instead_of_an_abort(outcomes):
    assert "use_allocator('plugin'" in outcomes["stock_plugin"]


@needs_built_in_device
def test_the_built_in_device_takes_a_stock_plugin(outcomes):
    assert outcomes["stock_plugin"] == 1


def test_a_missing_library_or_symbol_is_named(plugin_library, tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.so"):
        memory.Pool(library=tmp_path / "absent.so", alloc="a", free="f")
    with pytest.raises(ConfigError, match=r"lacks a function.*no_such_free"):
        memory.Pool(library=plugin_library, alloc="plugin_alloc", free="no_such_free")
    with pytest.raises(OSError, match=r"absent\.so"):
        torch.npu.NPUPluggableAllocator(str(tmp_path / "absent.so"), "a", "f")
    with pytest.raises(AttributeError, match="no_such_free"):
        torch.npu.NPUPluggableAllocator(str(plugin_library), "plugin_alloc", "no_such_free")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: memory.use_allocator("arena"), ConfigError, "needs its size"),
        (lambda: memory.use_allocator("slab"), ConfigError, "slab"),
        (lambda: memory.use_allocator("direct", limt="1GiB"), ConfigError, "limt"),
        (lambda: memory.set_limit("9GiB"), ConfigError, "the device has 8GiB"),
        (lambda: memory.set_limit("lots"), ConfigError, "lots"),
        (lambda: memory.stats("cpu"), ValueError, "Expected an NPU"),
        (lambda: memory.stats(7), RuntimeError, "no npu:7"),
        (lambda: memory.record_stream(torch.ones(1), None), ValueError, "on an NPU"),
        (lambda: memory.erase_stream(block(1), 0), TypeError, "torch.npu.Stream"),
        (lambda: memory.use_pool(None).__enter__(), TypeError, "Pool"),
        (lambda: memory.trace("/absent/trace.html").__enter__(), OSError, "writable directory"),
    ],
)
def test_misuse_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@needs_torch_npu
@pytest.mark.full
def test_a_job_that_gives_torch_npu_a_plugin_itself_ends_cleanly(plugin_library):
    script = """
        import os, torch
        names = os.environ["LIBRARY"], "plugin_alloc", "plugin_free"
        torch.npu.change_current_allocator(torch.npu.NPUPluggableAllocator(*names))
        weight = torch.ones(4, device="npu", requires_grad=True)
        (weight * 2).sum().backward()
        print(weight.grad.device, weight.grad.sum().item())
    """
    assert run_python(script, LIBRARY=plugin_library).stdout.splitlines()[-1] == "npu:0 8.0"
