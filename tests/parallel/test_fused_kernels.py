"""Fused kernels on split tensors: on the pieces where their graph allows it, else gathered."""

import pytest
import torch

from npu_strategy import fusion
from tests.parallel import sweep
from tests.parallel.support import FIRST, devices_of, new_step, split

BODIES = {
    "pointwise": (True, lambda k, x, w: [k.mul(k.tanh(x), w)]),
    "normalise": (True, lambda k, x, w: [k.div(x, k.max(k.abs(x), [-1], keepdims=True))]),
    "rows and a sum": (True, lambda k, x, w: [k.mean(x, [1]), k.sum(k.mul(x, w), [0, 1])]),
    "centre": (False, lambda k, x, w: [k.sub(x, k.sum(x, [0], keepdims=True))]),
    "mean": (False, lambda k, x, w: [k.mean(x, [0])]),
    "reshape": (False, lambda k, x, w: [k.neg(k.reshape(x, [-1, 2]))]),
    "axes meet": (False, lambda k, x, w: [k.add(x, k.sum(x, [2]))]),
    "weights alone": (False, lambda k, x, w: [k.neg(x), k.neg(w)]),
}


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("rows", [-1, 4])
def test_a_kernel_gives_one_devices_result(name, rows):
    can_split, body = BODIES[name]

    @fusion.kernel(dyn_shape=True)
    def kernel(k):
        for output in body(k, k.load([rows, -1, -1], fusion.float32), k.load([-1], fusion.float32)):
            k.store(output)

    x, weight = torch.randn(4, 4, 4), torch.randn(4)
    sweep.check(kernel, (x, weight), {})
    with new_step():
        output = kernel(split(x.to(FIRST), 0, [1] * 4), weight.to(FIRST))
    assert len(devices_of(sweep.tensors(output)[0])) == (4 if can_split and rows == -1 else 1)
