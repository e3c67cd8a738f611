"""A seed gives one device's numbers, so a replay repeats its draws wherever it runs."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from npu_strategy import DataParallel
from npu_strategy._sim.operators import softmax_attention
from npu_strategy.parallel.rules import attention_dropout
from tests.parallel.support import FIRST, Lambda, devices_of, results_and_gradients

X = torch.randn(10, 6, 4, generator=torch.Generator().manual_seed(0))


def attend(h, mask=None, **options):
    """Attention with dropout, in two heads of four numbers, which Ascend's fused kernel takes."""
    query = torch.stack([F.pad(h, (0, 1)), F.pad(h, (1, 0))], 1)
    key = query[:, :1, 1:] if options.get("enable_gqa") else query[:, :, 1:]
    return F.scaled_dot_product_attention(query, key, key.cos(), mask, 0.3, **options)


def attend_in_half_precision(h):
    with torch.autocast("npu", torch.bfloat16):
        output = attend(h)
    assert output.dtype == torch.bfloat16
    return output == 0  # The two round differently, but must drop the same weights.


def blinding_mask():
    """It hides all the keys from some queries."""
    return (X[:, None, :, :1] * X[:, None, None, 1:, 1].abs() > -0.2).to(FIRST)


def attend_and_reuse_the_mask(h, dtype):
    mask = blinding_mask().to(dtype)
    output = attend(h, mask)
    mask.zero_()
    return output


def attend_and_write_to_the_query(h):
    query = h[:, None] * 1
    output = F.scaled_dot_product_attention(query, query, h[:, None], dropout_p=0.3)
    query.zero_()
    return output


def attend_with_a_wider_mask(h):
    """In half precision the mask would be infinite, and some queries would get zeros."""
    return attend(h.half(), ~blinding_mask() * -1e9) == 0


def in_two_layouts(h):
    last = h[..., None].expand(-1, -1, -1, 2).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    return F.dropout(torch.cat([last[:3], last[3:].contiguous()]))


STAY_SPLIT = {
    "dropout": F.dropout,
    "dropout in place": lambda h: F.dropout(h * 1, 0.2, inplace=True),
    "dropout of a transposed tensor": lambda h: F.dropout(h.transpose(0, 1)),
    "dropout of a slice": lambda h: torch.dropout(h[1:, ::2], 0.4, train=True),
    "dropout of an expanded tensor": lambda h: F.dropout(h[:, :1].expand(-1, 5, -1)),
    "dropout of two blocks": lambda h: F.dropout(torch.cat([h, h])),
    "dropout that is off": partial(F.dropout, training=False),
    "dropout1d": F.dropout1d,
    "dropout2d": lambda h: F.dropout2d(h[..., None]),
    "randn_like": lambda h: h * torch.randn_like(h),
    "randint_like": lambda h: h * torch.randint_like(h, 9, dtype=torch.int32),
    "stochastic depth": lambda h: h * torch.empty_like(h[:, :1, :1]).bernoulli_(0.5),
    "normal_ on a view": lambda h: (h * 1)[:, 1:].normal_(),
    "gumbel_softmax": F.gumbel_softmax,
    "attention": attend,
    "attention that is causal": partial(attend, is_causal=True, scale=0.2),
    "attention with grouped queries": partial(attend, enable_gqa=True),
    "attention with a mask": lambda h: attend(h, blinding_mask()),
    "attention with a learnt bias": lambda h: attend(h, (h @ h.mT).mean(0)[:, 1:]),
    "attention that is not fused": lambda h: F.scaled_dot_product_attention(
        *[h[:, None]] * 3, dropout_p=0.3
    ),
    "attention in half precision": attend_in_half_precision,
    "attention whose mask is reused": partial(attend_and_reuse_the_mask, dtype=torch.bool),
    "attention whose bias is reused": partial(attend_and_reuse_the_mask, dtype=torch.float32),
    "attention whose query is reused": attend_and_write_to_the_query,
    "attention with a wider mask": attend_with_a_wider_mask,
}
GATHERED = {
    "dropout after joining two layouts": in_two_layouts,
    "attention without heads": lambda h: F.scaled_dot_product_attention(h, h, h, dropout_p=0.3),
    "alpha_dropout": partial(F.alpha_dropout, training=True),
    "bernoulli": lambda h: h * torch.bernoulli(h.sigmoid()),
    "bernoulli_ with rates": lambda h: h * torch.empty_like(h).bernoulli_(h.detach().sigmoid()),
    "normal": lambda h: torch.normal(h.detach(), 2.0),
    "multinomial": lambda h: torch.multinomial(h[:, 0].softmax(1), 2),
}
LAYERS = {
    "lstm": partial(nn.LSTM, 4, 3, 2, dropout=0.5, batch_first=True),
    "encoder": partial(nn.TransformerEncoderLayer, 4, 2, 8, 0.3, batch_first=True),
    "time-major encoder": partial(nn.TransformerEncoderLayer, 4, 2, 8, 0.3),
}


def outcome(model):
    """The results, the gradients, and the state of every device's generator afterwards."""
    torch.manual_seed(1)
    found = results_and_gradients(model, X.to(FIRST))
    return found, [torch.npu.get_rng_state(device) for device in range(4)]


def assert_matches_one_npu(model, **options):
    found = outcome(DataParallel(copy.deepcopy(model), **options))
    torch.testing.assert_close(found, outcome(model.to(FIRST)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", STAY_SPLIT | GATHERED)
def test_a_function_draws_one_devices_numbers(name):
    def forward(self, x):
        output = (STAY_SPLIT | GATHERED)[name](self.layer(x))
        places.append(devices_of(output))
        return output

    places = []
    assert_matches_one_npu(Lambda(forward))
    assert name in GATHERED or places[0] == [0, 1, 2, 3]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_draws_one_devices_numbers(name):
    assert_matches_one_npu(LAYERS[name]())


def test_attention_stays_on_the_first_device_if_its_kernel_draws_another_mask(monkeypatch):
    def forward(self, x):
        output = attend(self.layer(x))
        places.append(devices_of(output))
        return output

    monkeypatch.setattr(attention_dropout, "_result_dtypes", {})
    monkeypatch.setattr(softmax_attention, "_generator_of", lambda *_: torch.Generator())
    places = []
    assert_matches_one_npu(Lambda(forward))
    assert places[0] == [0]


@pytest.mark.parametrize("name", ["a mask", "a learnt bias", "grouped queries"])
def test_attention_works_on_a_few_scores_at_a_time(name, monkeypatch):
    def scores(problem, query, *others):
        sizes.add(query.shape[:2])
        return stock(problem, query, *others)

    stock, sizes = attention_dropout.Problem.scores, set()
    monkeypatch.setattr(attention_dropout.Problem, "scores", scores)
    monkeypatch.setattr(attention_dropout, "_MOST_AT_ONCE", 40)
    function = STAY_SPLIT[f"attention with {name}"]
    assert_matches_one_npu(Lambda(lambda self, x: function(self.layer(x))))
    assert sizes == {(1, 1)}


@pytest.mark.parametrize("reentrant", [False, True])
def test_attention_draws_its_mask_again_when_it_is_recomputed(reentrant):
    assert_matches_one_npu(
        Lambda(lambda self, x: checkpoint(attend, self.layer(x), use_reentrant=reentrant))
    )


def test_a_draw_follows_the_layout_of_a_recurrent_layers_output_with_one_sample_a_device():
    model = Lambda(lambda self, x: F.dropout(self.lstm(x[:4])[0]))
    model.lstm = nn.LSTM(4, 3, batch_first=True)
    assert_matches_one_npu(model)


def time_major(h):
    return h.transpose(0, 1).contiguous().transpose(0, 1)


def expanded_mask(h):
    return (X[: len(h), :, :1].to(FIRST) > 0).expand(h.shape)


LAYOUTS = {
    "einsum": lambda h: torch.einsum("bti,bsi->tbs", h, h),
    "einsum with a weight": lambda h: torch.einsum("bti,tij->btj", h, h.new_ones(6, 3, 2)),
    "cast": lambda h: time_major(h).half().float(),
    "masked_fill": lambda h: time_major(h).masked_fill(h > 0, 1),
    "two orders": lambda h: h + time_major(h),
    "an expanded mask": lambda h: torch.where(expanded_mask(h), h, 1),
    "an expanded mask and time-major": lambda h: expanded_mask(h) * time_major(h),
    "a time-major whole": lambda h: time_major(X[: len(h), :, :3].to(FIRST)) + h,
    "a gathered function of an expanded tensor": lambda h: h + h[:, :1].expand_as(h).cummax(2)[0],
    "sort": lambda h: time_major(h).sort()[0],
    "flip": lambda h: time_major(h).flip(1),
    "index": lambda h: time_major(h)[:, :, [0, 2]],
    "attention": lambda h: F.scaled_dot_product_attention(*[time_major(h)[:, None]] * 3),
    "batch norm": lambda h: F.batch_norm(h.mT, None, None, training=True),
    "batch norm of images": lambda h: F.batch_norm(
        h.unflatten(1, (2, 3)).permute(0, 3, 1, 2), None, None, training=True
    ),
    "dropout": lambda h: F.dropout(time_major(h)),
    "noise": lambda h: torch.randn_like(time_major(h)) * h,
}


@pytest.mark.parametrize("samples", [3, 6], ids=["one sample a device", "more"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_draw_follows_one_devices_layout(name, samples):
    def forward(self, x):
        h = LAYOUTS[name](self.layer(x[:samples]))
        places.append(devices_of(h))
        return F.dropout(h) + torch.randn_like(h)

    places = []
    assert_matches_one_npu(Lambda(forward))
    assert len(places[0]) == min(samples, 4)


def test_a_draw_follows_the_layout_if_only_the_first_piece_has_one_sample():
    assert_matches_one_npu(Lambda(lambda self, x: F.dropout(time_major(self.layer(x))[2:] * 2)))


def test_noise_for_an_expanded_gradient_is_one_devices():
    def forward(self, x):
        h = self.layer(x)
        h.register_hook(lambda gradient: gradient + torch.randn_like(gradient))
        return h.sum(1)

    assert_matches_one_npu(Lambda(forward))


def test_verify_compares_draws_and_leaves_them_as_they_were():
    assert_matches_one_npu(LAYERS["encoder"](), verify=True)


def test_a_replay_from_a_hook_outside_the_step_repeats_the_draws():
    """Cached contrastive losses embed the batch a second time in this way."""

    def forward(self, x):
        def embed():
            return attend(F.dropout(self.layer(x)))

        def replay(_):
            torch.npu.set_rng_state(state, 0)
            draws.append(embed())

        state = torch.npu.get_rng_state(0)
        draws.append(embed())
        loss = draws[0].sum()
        loss.register_hook(replay)
        return loss

    draws = []
    DataParallel(Lambda(forward))(X).backward()
    first, second = draws
    torch.testing.assert_close(second.cpu(), first.cpu())
