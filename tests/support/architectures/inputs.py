"""Random texts and images for tiny models."""

import inspect

import torch

from tests.support.architectures.configs import FIRST_SPECIAL_WORD

SAMPLES = 8
_LENGTHS = (16, 9, 12, 16, 10, 14, 11, 13)


def parameters_of(model):
    return inspect.signature(model.forward).parameters


def text():
    """Return padded sentences of several lengths, which are their own labels."""
    ids = torch.randint(4, FIRST_SPECIAL_WORD, (SAMPLES, max(_LENGTHS)))
    is_word = torch.arange(ids.shape[1]) < torch.tensor(_LENGTHS)[:, None]
    return {"input_ids": ids, "attention_mask": is_word.long(), "labels": ids.where(is_word, -100)}


def images(config, *frames):
    """Return one image, or that many frames, for each sample, of the size that a config takes."""
    config = getattr(config, "vision_config", None) or config
    size = getattr(config, "image_size", None) or 64
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    return torch.randn(SAMPLES, *frames, 3, height, width)
