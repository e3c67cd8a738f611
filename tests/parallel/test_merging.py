"""What is said where the shards' results cannot be merged exactly, and the ambiguous cases."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchmetrics.text import WordErrorRate

from npu_strategy import DataParallel
from tests.parallel.support import Lambda


def test_attributes_that_differ_are_merged_with_a_warning():
    def forward(self, x):
        self.positives += len(x[x > 0])
        self.total += 2 * x.mean().item()
        self.per_column += (x > 0).sum(0)

    model = DataParallel(Lambda(forward), [0, 1])
    module = model.module
    module.positives, module.total = 5, 1.0
    module.per_column = torch.ones(4, dtype=torch.int64, device="npu:0")
    x = torch.arange(-7.0, 13.0).view(5, 4)
    with pytest.warns(UserWarning, match="npu_dp") as caught:
        model(x)
    assert len(caught) == 3
    assert (module.positives, module.total) == (17, pytest.approx(1 + 2 * x.mean().item()))
    assert module.per_column.tolist() == [4] * 4


def test_counts_that_are_equal_by_chance_are_still_added():
    def forward(self, x):
        self.hits += (x > 0).sum().item()
        self.calls += 1

    model = DataParallel(Lambda(forward), [0, 1])
    model.module.hits = model.module.calls = 0
    model(torch.tensor([1, 1, 0, 0, 1, 1]))
    model(torch.tensor([1, 0, 0, 0, 0, 1]))
    assert (model.module.hits, model.module.calls) == (6, 2)


def test_none_from_some_replicas_is_left_out_with_a_warning():
    model = DataParallel(Lambda(lambda self, x: x.mean() if x[0] > 0 else None), [0, 1, 2])
    with pytest.warns(UserWarning, match="None on some devices only"):
        assert model(torch.arange(5.0)).item() == pytest.approx(3)


def test_outputs_that_cannot_be_joined():
    model = DataParallel(Lambda(lambda self, x: {"ids": x.expand(len(x), -1)}), [0, 1])
    with pytest.raises(ValueError, match=r"output\['ids'\] has the shapes"):
        model(torch.ones(5))


@pytest.mark.parametrize("time_first", [False, True])
def test_sequences_of_other_lengths_are_not_joined_end_to_end(time_first):
    def generate(self, x):
        tokens = x.new_ones(2, 5 + x.device.index, 3)
        return tokens.transpose(0, 1) if time_first else tokens

    with pytest.raises(ValueError, match="Pad it"):
        DataParallel(Lambda(generate), [0, 1])(torch.ones(4))


def test_an_ambiguous_shape_is_read_as_in_earlier_calls():
    def forward(self, x):
        return self.layer(x).expand(3, -1, -1), self.layer.weight * 2, self.layer.bias

    model = DataParallel(Lambda(forward), [0, 1])
    for samples in (10, 6):
        shapes = [output.shape for output in model(torch.randn(samples, 4))]
        assert shapes == [(3, samples, 3), (3, 4), (3,)]


def test_flattened_rows_that_are_equal_by_chance_are_joined():
    assert DataParallel(Lambda(lambda self, x: x.flatten()))(torch.zeros(8, 3)).shape == (24,)


def test_selections_of_one_length_by_chance_are_joined():
    model = DataParallel(Lambda(lambda self, x: x[x > 0].tolist()), [0, 1])
    assert model(torch.tensor([1, 0, 2, 0, 3, 4])) == [1, 2, 3, 4]


def test_a_metric_that_is_updated_for_each_sample():
    def forward(self, guesses, truths):
        for guess, truth in zip(guesses, truths, strict=True):
            self.errors.update(guess, truth)

    model = DataParallel(Lambda(forward), [0, 1])
    model.module.errors = WordErrorRate().to("npu:0")
    model(["a b", "a c", "a b", "c c", "a b"], ["a b"] * 5)
    assert model.module.errors.compute().item() == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("forward", "samples", "message"),
    [
        (lambda self, x: (x, 2 * self.layer(x).sum()), 6, "The loss is not a plain mean"),
        (lambda self, x: x.mean(0), 6, "`output` has no dimension that follows the batch"),
        (lambda self, x: {"n": len(x)}, 2, "may count samples or be a constant"),
    ],
)
def test_an_assumption_is_logged_once(forward, samples, message, caplog):
    model = DataParallel(Lambda(forward), [0, 1])
    for _ in range(2):
        model(torch.randn(samples, 4))
    assert caplog.text.count(message) == 1


def contrast(self, x):
    features = F.normalize(self.layer(x))
    return F.cross_entropy(features @ features.T, torch.arange(len(x), device=x.device))


def count_tokens(self, x):
    self.tokens += x[:, 1:].numel()


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (contrast, "compare samples with each other"),
        (lambda self, x: self.rnn(x[:, None].expand(-1, 5, -1))[0], "GRU has `batch_first=False`"),
        (lambda self, x: self.center.copy_(x.mean(0)), "each change `Lambda.center`"),
        (lambda self, x: self.table(x[:, 0].long() % 5), "each change `Embedding.weight`"),
        (
            lambda self, x: setattr(self, "prior", torch.distributions.Normal(x, 1)),
            "Normal is kept",
        ),
        (lambda self, x: setattr(self, "best", min(self.best, x.mean())), "those that changed it"),
        (count_tokens, "equal increments are taken once"),
    ],
)
def test_a_result_that_differs_from_one_devices_is_warned_of(forward, message):
    module = Lambda(forward)
    module.rnn, module.table, module.tokens = nn.GRU(4, 2), nn.Embedding(5, 2, max_norm=0.1), 0
    module.best = 10.0
    module.register_buffer("center", torch.zeros(4))
    with pytest.warns(UserWarning, match=message):
        DataParallel(module, [0, 1])(torch.arange(24.0).view(6, 4))


@pytest.mark.filterwarnings("error:npu_dp")
def test_as_many_classes_as_samples_is_no_comparison_of_samples():
    model = DataParallel(
        Lambda(lambda self, x: (x * self.layer.weight) @ self.layer.weight.T), [0, 1]
    )
    assert model(torch.ones(6, 4)).shape == (6, 3)
