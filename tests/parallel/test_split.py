"""How batches are cut."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from npu_strategy import DataParallel
from npu_strategy.parallel._split import count_samples, shard_sizes


class Keep(nn.Module):
    """Keeps each device's shard where merging does not reach."""

    def __init__(self):
        super().__init__()
        self.store = SimpleNamespace(shards={})

    def forward(self, batch):
        self.store.shards[torch.npu.current_device()] = batch


def shards_of(batch, **options):
    model = DataParallel(Keep(), [0, 1], **options)
    model(batch)
    return [shard for _, shard in sorted(model.module.store.shards.items())]


@pytest.mark.no_device
@settings(derandomize=True, max_examples=60, database=None)
@given(st.integers(1, 50), st.integers(1, 16), st.integers(1, 2))
def test_shards_are_even_and_never_too_small(samples, devices, smallest):
    sizes = shard_sizes(samples, devices, smallest)
    assert sum(sizes) == samples
    assert len(sizes) <= devices
    assert max(sizes) - min(sizes) <= 1
    assert min(sizes) >= min(smallest, samples)


@pytest.mark.no_device
@pytest.mark.parametrize(
    "batch",
    [
        torch.ones(5, 2),
        np.ones((5, 2)),
        list("abcde"),
        [tuple("abcde"), tuple("vwxyz")],
        {"rate": torch.tensor(0.1), "classes": ["cat", "dog"], "x": torch.ones(5)},
        {"ids": [[1, 2], [3], [4], [5], [6]]},
        ([torch.ones(n) for n in range(1, 6)],),
        ([torch.ones(5), torch.ones(5)],),
        {"a": [torch.ones(5), torch.ones(5)], "b": [torch.ones(7), torch.ones(7)]},
    ],
)
def test_counting_samples(batch):
    assert count_samples(batch) == 5


def test_a_pair_in_a_batch_of_two_is_not_a_list_of_samples():
    x = torch.tensor([[1.0], [2.0]])
    shards = shards_of([x, ("a", "b")])
    assert [(rows.tolist(), names) for rows, names in shards] == [([[1]], ("a",)), ([[2]], ("b",))]


def test_what_is_not_split_is_copied_and_named(caplog):
    shards = shards_of({"x": torch.ones(4), "mask": torch.ones(3, 3)})
    assert [(s["mask"].shape, s["mask"].device.index) for s in shards] == [((3, 3), 0), ((3, 3), 1)]
    assert "['mask'] does not have one row for each sample" in caplog.text


def test_a_batch_encoding_keeps_its_type_and_its_words():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import BatchEncoding

    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    encodings = tokenizer.encode_batch(["a a", "a b", "b b"])
    batch = BatchEncoding({"input_ids": torch.tensor([e.ids for e in encodings])}, encodings)
    _, last = shards_of(batch)
    assert (last.tokens(0), last.input_ids.tolist()) == (["b", "b"], [[1, 1]])
    assert batch.input_ids.shape == (3, 2)


def test_an_opaque_batch_needs_the_hook():
    packed = nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    with pytest.raises(TypeError, match=r"PackedSequence.*split_batch"):
        shards_of(packed)

    def split_batch(batch, devices):
        sequences = nn.utils.rnn.unpack_sequence(batch[0][0])
        return [(((nn.utils.rnn.pack_sequence([s]),), {}), 1) for s in sequences]

    shards = shards_of(packed, split_batch=split_batch)
    assert [(len(shard.data), shard.data.device.index) for shard in shards] == [(2, 0), (1, 1)]


def test_a_hook_that_returns_no_sizes_is_refused():
    with pytest.raises(ValueError, match="pairs of a shard and its number of samples"):
        shards_of(torch.ones(4), split_batch=lambda batch, devices: [batch] * devices)


def test_nothing_to_split_is_said():
    with pytest.warns(UserWarning, match="runs on npu:0 alone"):
        assert shards_of(7) == [7]
