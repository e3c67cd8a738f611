"""Values at which a rule's own arithmetic could differ from the function that it stands for."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from npu_strategy import DataParallel
from tests.parallel.support import FIRST, Lambda, assert_matches_cpu, devices_of, on_cpu

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def activation(module, x):
    """Return a layer's result, in which a row of zeros stays one."""
    h = F.linear(x, module.layer.weight)
    assert h.is_cpu or len(devices_of(h)) > 1
    return h


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
@pytest.mark.parametrize("ignored", [0, -100])
def test_an_absent_class_may_have_an_infinite_weight(loss, ignored):
    labels = torch.tensor([1, 2, ignored, 1, 2, 2, ignored, 1])
    weight = torch.tensor([math.inf, 0.5, 2])

    def forward(self, x, labels, weight):
        return loss(activation(self, x), labels, weight, ignore_index=ignored)

    assert Lambda(forward)(X, labels, weight).isfinite()
    assert_matches_cpu(Lambda(forward), X, labels, weight)


def test_a_class_in_a_byte_is_not_taken_for_the_ignored_one():
    def forward(self, x, labels):
        return F.cross_entropy(activation(self, x).repeat(1, 60), labels)

    assert_matches_cpu(Lambda(forward), X, torch.tensor([156, 1] * 4, dtype=torch.uint8))


NORMS = {
    "a second derivative": lambda h: torch.autograd.grad(h.norm(), h, create_graph=True)[0],
    "a second one of order 3": lambda h: torch.autograd.grad(h.norm(3), h, create_graph=True)[0],
    "a second one of std": lambda h: torch.autograd.grad(h.std(), h, create_graph=True)[0],
    "a high order": lambda h: torch.linalg.vector_norm(h, 12, 0),
    "half precision": lambda h: (h.half() * 300).norm(2, 0).float() / 300,
    "a wider dtype": lambda h: torch.linalg.vector_norm(h.bfloat16(), dtype=torch.float32),
    "all zeros": lambda h: (h * 0).norm(2, 0),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("scale", [0, 1e-5])
def test_a_norms_gradient_when_one_device_has_zeros_or_tiny_rows(name, scale):
    x = torch.cat([X[:6], X[6:] * scale])
    assert_matches_cpu(Lambda(lambda self, x: NORMS[name](activation(self, x))), x, tolerance=1e-3)


@pytest.mark.parametrize("value", [0.1, 0.7, 1000.1, 10000.1])
def test_a_constant_feature_has_no_spread(value):
    def forward(self, x):
        h = activation(self, x) * 0 + value
        return torch.stack([h.std(0), h.var(0)])

    spread = DataParallel(Lambda(forward))(torch.cat([X, X[:6]]))
    assert spread.device == FIRST
    assert not on_cpu(spread).any()


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize(
    ("name", "scale"), [("std", 1e25), ("std", 1e-25), ("std", 0), ("var", 5e18)]
)
def test_a_spread_whose_squares_are_out_of_range(name, scale, has_gradient):
    def forward(self, x):
        return getattr(activation(self, x) * scale, name)(0)

    x = X.repeat(64, 1)
    with torch.set_grad_enabled(has_gradient):
        found, expected = DataParallel(Lambda(forward))(x), Lambda(forward)(x)
    assert found.device == FIRST
    assert expected.isfinite().all()
    torch.testing.assert_close(on_cpu(found), expected, atol=0, rtol=1e-5)


def test_one_tensor_may_be_both_masks_of_attention():
    class Masked(nn.MultiheadAttention):
        def forward(self, x, mask):
            return super().forward(x, x, x, key_padding_mask=mask, attn_mask=mask)

    torch.manual_seed(0)
    assert_matches_cpu(Masked(4, 2), torch.randn(4, 4, 4), torch.randn(4, 4))


@pytest.mark.parametrize("shard", [False, True])
def test_a_greatest_norm_of_zero_clears_the_rows_that_are_read(shard):
    assert_matches_cpu(nn.Embedding(9, 4, max_norm=0.0), torch.arange(8), shard=shard)


def test_a_sparse_gradient_for_a_sharded_weight_is_refused_by_name():
    module = Lambda(lambda self, ids: F.embedding(ids, self.layer.weight, sparse=True))
    output = DataParallel(module, shard=True)(torch.arange(3))
    with pytest.raises(RuntimeError, match=r"sparse gradient.*nn\.Embedding\(sparse=True\)"):
        output.sum().backward()
