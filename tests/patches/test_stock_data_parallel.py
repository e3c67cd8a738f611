"""`torch.nn.DataParallel` itself."""

import copy

import pytest
import torch
from torch import nn

from tests.support.lanes import needs_built_in_device


@pytest.mark.parametrize("source", ["cpu", "npu:0"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_matches_one_cpu(source, dtype):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(4, 5, dtype=dtype), nn.Linear(5, 2, dtype=dtype))
    model = copy.deepcopy(reference).to("npu:0")
    devices = set()
    model.register_forward_hook(lambda _, __, output: devices.add(output.device.index))
    x = torch.randn(11, 4, dtype=dtype)

    output = nn.DataParallel(model)(x.to(source))
    output.abs().mean().backward()
    reference(x).abs().mean().backward()

    assert devices == {0, 1, 2, 3}
    assert output.device == torch.device("npu", 0)
    torch.testing.assert_close(output.cpu(), reference(x))
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(found.grad.cpu(), expected.grad)


@needs_built_in_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_replicas_keep_autocast_and_inference_mode(dtype):
    seen = []
    layer = nn.Linear(4, 2).to("npu:0")
    layer.register_forward_hook(lambda _, __, out: seen.append((out.dtype, out.is_inference())))
    with torch.inference_mode(), torch.autocast("npu", dtype):
        nn.DataParallel(layer, [0, 1])(torch.ones(4, 4))
    assert seen == [(dtype, True)] * 2
