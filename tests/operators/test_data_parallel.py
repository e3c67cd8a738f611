"""`npu_dp`'s rules for the operators, against one device, with inputs cut in many ways."""

import copy

import pytest
import torch
import torch_npu
from torch import nn

from npu_strategy import DataParallel, _triggers
from tests.operators.support import ints, r
from tests.parallel import sweep
from tests.parallel.support import (
    DEVICES,
    FIRST,
    Flops,
    devices_of,
    new_step,
    results_and_gradients,
    split,
)

TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
PACKED = {"actual_seq_qlen": (1, 3, 4, 6, 8), "actual_seq_kvlen": (2, 4, 5, 7, 9)}


def attention(layout, **options):
    return lambda *tensors: torch_npu.npu_fusion_attention(
        *tensors[:3], 2, layout, *tensors[3:], **options
    )[:3]


def causal_and_packed(*tensors):
    return attention("TND", atten_mask=TRIANGLE.to(FIRST), sparse_mode=3, **PACKED)(*tensors)


def with_dropout(layout, **options):
    """Also gives the seed, the offset and the count that the backward operator would be given."""

    def attend(*tensors):
        torch.manual_seed(5)
        torch.rand(1, device=FIRST)
        given = {"keep_prob": 0.7, "scale": 0.4, **options}
        if "sparse_mode" in given:
            given["atten_mask"] = TRIANGLE.to(FIRST)
        found = torch_npu.npu_fusion_attention(*tensors[:3], 2, layout, *tensors[3:], **given)
        return found[0], *(each.detach() for each in found[1:3]), torch.tensor(found[4:])

    return attend


def loss(reduction):
    return lambda *tensors: torch_npu.npu_cross_entropy_loss(*tensors, reduction=reduction)[:2]


def grouped(**options):
    def multiply(rows, matrices, groups):
        given = {"group_list": groups, "group_type": 0, "split_item": 2, **options}
        return torch_npu.npu_grouped_matmul([rows], [matrices], **given)[0]

    return multiply


def weights_gradient(rows, gradient, ends):
    return grouped(group_type=2)(rows.contiguous().T, gradient.contiguous(), ends)


PLACES = torch.tensor([3, 7, 0, 4, 1, 6, 5, 2], dtype=torch.int32)
ROWS, MATRICES = r(8, 4).detach(), r(3, 4, 2).detach()
TARGET = torch.tensor([0, 1, -100, 2, 1, 0, 0, -100])
# The first argument's axis 0 is a batch of 8, except in the layout SBH.
CASES = {
    "rms_norm": (torch_npu.npu_rms_norm, r(8, 3, 4), r(4)),
    "rms_norm of two axes": (torch_npu.npu_rms_norm, r(8, 3, 4), r(3, 4)),
    "rotary_mul": (torch_npu.npu_rotary_mul, r(8, 2, 3, 4), r(8, 1, 3, 4), r(8, 1, 3, 4, seed=1)),
    "rotary_mul with shared tables": (
        torch_npu.npu_rotary_mul,
        r(8, 3, 2, 4),
        *[r(1, 3, 1, 4)] * 2,
    ),
    "swiglu": (torch_npu.npu_swiglu, r(8, 4)),
    "geglu": (torch_npu.npu_geglu, r(8, 2, 4), 1),
    "gelu": (torch_npu.npu_gelu, r(8, 4)),
    "dtype_cast": (torch_npu.npu_dtype_cast, r(8, 4), torch.float16),
    "format_cast": (torch_npu.npu_format_cast, r(8, 4), 2),
    "loss": (loss("none"), r(8, 3), TARGET),
    "BNSD": (
        attention("BNSD"),
        *(r(8, 2, 3, 4), r(8, 1, 2, 4), r(8, 1, 2, 4, seed=1), r(1, 2, 3, 2), None),
        ints(8, 1, 3, 2, high=4) == 0,
    ),
    "BNSD with dropout": (
        with_dropout("BNSD"),
        *(r(8, 2, 3, 4), r(8, 1, 2, 4), r(8, 1, 2, 4, seed=1), None, None),
        ints(8, 1, 3, 2, high=4) == 0,
    ),
    "causal BSH with dropout": (
        with_dropout("BSH", sparse_mode=3),
        *(r(8, 2, 8), r(8, 3, 4), r(8, 3, 4, seed=1)),
    ),
    "grouped product": (grouped(), ROWS, MATRICES, torch.tensor([3, 3, 8])),
    "groups by count": (grouped(group_list_type=1), ROWS, MATRICES, torch.tensor([1, 0, 7])),
    "permute": (torch_npu.npu_moe_token_permute, r(8, 4), ints(8, 2, high=3)),
    "unpermute": (torch_npu.npu_moe_token_unpermute, r(8, 4), PLACES, r(4, 2)),
    "unpermute without shares": (torch_npu.npu_moe_token_unpermute, r(8, 4), PLACES),
    "TND": (causal_and_packed, r(8, 2, 4), r(9, 1, 4), r(9, 1, 4, seed=1)),
}
OTHERS = {
    "SBH": (attention("SBH"), r(3, 4, 8), r(2, 4, 8), r(2, 4, 8, seed=1)),
    "SBH with dropout": (with_dropout("SBH"), r(3, 4, 8), r(2, 4, 8), r(2, 4, 8, seed=1)),
    "mean loss": (loss("mean"), r(8, 3), TARGET),
    "summed loss": (loss("sum"), r(8, 3), TARGET),
    "permute that drops rows": (torch_npu.npu_moe_token_permute, r(8, 4), ints(8, 2, high=3), 9),
    "weights' gradient": (weights_gradient, ROWS, r(8, 2).detach(), torch.tensor([3, 3, 8])),
}


# Each of these has so many cuts that it takes seconds.
SLOW = ("BNSD", "BNSD with dropout", "TND", "SBH with dropout")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.full] if name in SLOW else [])
        for name in CASES | OTHERS
    ],
)
def test_any_cut_gives_the_result_of_one_device(name):
    function, *args = (CASES | OTHERS)[name]
    expected, *_ = sweep.run(function, (args, {}), FIRST)
    whole, even, *others = sweep.layouts(args)
    for layout in [whole, even, *others[::2]]:
        found, *_ = sweep.run(function, (args, {}), FIRST, layout)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_a_batch_stays_split(name):
    function, first, *rest = (a.to(FIRST) if torch.is_tensor(a) else a for a in CASES[name])
    batch = split(first, 0, [2] * 4)
    with new_step():
        found = function(batch, *rest)
    assert devices_of(found[0] if isinstance(found, tuple) else found) == [0, 1, 2, 3]


class GroupedProduct(torch.autograd.Function):
    """The operator has no derivative, so training code gives it one in this way."""

    @staticmethod
    def forward(ctx, rows, matrices, counts):
        ctx.save_for_backward(rows, matrices, counts)
        options = {"group_list": counts, "group_list_type": 1, "split_item": 2}
        return torch_npu.npu_grouped_matmul([rows], [matrices], group_type=0, **options)[0]

    @staticmethod
    def backward(ctx, gradient):
        rows, matrices, counts = ctx.saved_tensors
        options = {"group_list": counts, "group_list_type": 1, "split_item": 2}
        [of_rows] = torch_npu.npu_grouped_matmul([gradient], [matrices.mT], group_type=0, **options)
        [of_matrices] = torch_npu.npu_grouped_matmul([rows.T], [gradient], group_type=2, **options)
        return of_rows, of_matrices, None


class Experts(nn.Module):
    """Five experts, of which each token chooses two, made of Ascend's operators."""

    def __init__(self):
        super().__init__()
        self.first, self.router = nn.Linear(8, 8), nn.Linear(8, 5)
        self.up, self.down = nn.Parameter(r(5, 8, 32)), nn.Parameter(r(5, 16, 8))

    def forward(self, x):
        x = self.first(x)
        shares, chosen = self.router(x).softmax(1).topk(2)
        counts = nn.functional.one_hot(chosen, 5).sum((0, 1))
        rows, places = torch_npu.npu_moe_token_permute(x, chosen.int())
        rows = torch_npu.npu_swiglu(GroupedProduct.apply(rows, self.up, counts))
        rows = GroupedProduct.apply(rows, self.down, counts)
        return torch_npu.npu_moe_token_unpermute(rows, places, probs=shares)


@pytest.mark.parametrize("tokens", [12, 3])
def test_a_layer_of_experts_is_shared_from_end_to_end(tokens, monkeypatch):
    torch.manual_seed(0)
    model, x, gathered = Experts().to(FIRST), r(tokens, 8).detach().to(FIRST), []
    monkeypatch.setattr(_triggers, "on_gather", [lambda name, _: gathered.append(name)])
    parallel = DataParallel(copy.deepcopy(model), DEVICES)
    with Flops() as flops:
        found = results_and_gradients(parallel, x)
    torch.testing.assert_close(found, results_and_gradients(model, x), atol=1e-4, rtol=1e-4)
    if tokens == 12:
        assert gathered == []
        assert flops.shares() == [0.25] * 4
