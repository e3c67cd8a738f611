"""`torch.nn.DataParallel` itself."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.nn.parallel._functions import Broadcast

import npu_strategy
from tests.support import simulator
from tests.support.lanes import needs_built_in_device, needs_stock_transfers
from tests.support.ranks import launch


def compare_with_one_cpu(source, dtype, wrap):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(4, 5, dtype=dtype), nn.Linear(5, 2, dtype=dtype))
    model = copy.deepcopy(reference).to("npu:0")
    devices = set()
    model.register_forward_hook(lambda _, __, output: devices.add(output.device.index))
    x = torch.randn(11, 4, dtype=dtype)

    output = wrap(model)(x.to(source))
    output.abs().mean().backward()
    reference(x).abs().mean().backward()

    assert devices == {0, 1, 2, 3} or wrap is not nn.DataParallel
    assert output.device == torch.device("npu", 0)
    torch.testing.assert_close(output.cpu(), reference(x))
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(found.grad.cpu(), expected.grad)


def compare_while_the_task_queues_lag(wrap):
    # Older releases of torch hand each replica the real view of a complex weight.
    has_complex = wrap is not nn.DataParallel or "complex" in inspect.getsource(Broadcast)
    with simulator.fault("aclrtStreamWaitEvent", count=0, delay=0.005):
        for source in ("cpu", "npu:0"):
            for dtype in (torch.float32, torch.complex64)[: 1 + has_complex]:
                compare_with_one_cpu(source, dtype, wrap)


@needs_stock_transfers
@pytest.mark.parametrize("setting", [{"PER_STREAM_QUEUE": 1}, {"TASK_QUEUE_ENABLE": 0}])
def test_matches_one_cpu(setting):
    launch(compare_while_the_task_queues_lag, nn.DataParallel, hosts=0, **setting)


def test_our_own_class_needs_neither_setting():
    launch(compare_while_the_task_queues_lag, npu_strategy.DataParallel, hosts=0)


@needs_built_in_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_replicas_keep_autocast_and_inference_mode(dtype):
    seen = []
    layer = nn.Linear(4, 2).to("npu:0")
    layer.register_forward_hook(lambda _, __, out: seen.append((out.dtype, out.is_inference())))
    with torch.inference_mode(), torch.autocast("npu", dtype):
        nn.DataParallel(layer, [0, 1])(torch.ones(4, 4))
    assert seen == [(dtype, True)] * 2


@needs_built_in_device
def test_a_transfer_from_the_cpu_to_cuda_is_left_to_torch():
    with pytest.raises(
        (AttributeError, AssertionError, RuntimeError), match=r"_scatter|CUDA|NVIDIA"
    ):
        torch.nn.parallel.comm.scatter(torch.ones(2), [torch.device("cuda", 0)])
