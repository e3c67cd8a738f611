"""Tiny random models of the architectures that transformers and diffusers have, with batches.

`names` lists them. `build` makes one, and raises if its sizes cannot be cut down.
"""

import copy
import functools

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.support.architectures import diffusion
from tests.support.architectures.batches import BATCHES
from tests.support.architectures.configs import tiny_config

_MOST_WEIGHTS = 6_000_000
# A model type that serves several tasks is built for the first of them.
_TASKS = {
    "seq2seq": "SEQ_TO_SEQ_CAUSAL_LM",
    "ctc": "CTC",
    "speech": "SPEECH_SEQ_2_SEQ",
    "audio": "AUDIO_CLASSIFICATION",
    "clip": "ZERO_SHOT_IMAGE_CLASSIFICATION",
    "vlm": "IMAGE_TEXT_TO_TEXT",
    "masked": "MASKED_LM",
    "causal": "CAUSAL_LM",
    "detect": "OBJECT_DETECTION",
    "masks": "UNIVERSAL_SEGMENTATION",
    "segment": "SEMANTIC_SEGMENTATION",
    "depth": "DEPTH_ESTIMATION",
    "image": "IMAGE_CLASSIFICATION",
    "video": "VIDEO_CLASSIFICATION",
}
_FORECASTERS = {
    "autoformer": "AutoformerForPrediction",
    "informer": "InformerForPrediction",
    "patchtsmixer": "PatchTSMixerForPrediction",
    "patchtst": "PatchTSTForPrediction",
    "time_series_transformer": "TimeSeriesTransformerForPrediction",
}


@functools.cache
def _catalogue():
    """Map each architecture's name to its task and to the name of its class."""
    found = {name: ("diffusion", name) for name in diffusion.MODELS}
    tables = {
        task: getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES")
        for task, table in _TASKS.items()
    }
    for task, table in (tables | {"series": _FORECASTERS}).items():
        for name, classes in table.items():
            found.setdefault(name, (task, classes if isinstance(classes, str) else classes[0]))
    return found


def names():
    """List transformers' model types, and those of diffusers' classes that we can configure."""
    return list(_catalogue())


def task_of(name):
    return _catalogue()[name][0]


def build(name, *, has_dropout=False, **own):
    """Make an architecture's model on the CPU. `own` sets fields of a transformers config."""
    task, class_name = _catalogue()[name]
    if task == "diffusion":
        torch.manual_seed(0)
        return _without_zeros(diffusion.model(name))
    config = tiny_config(name, task, has_dropout, **own)
    return from_config(getattr(transformers, class_name), config)


def from_config(make, config):
    """Return `make(config)`, or raise before any memory is taken if that would be large."""
    with torch.device("meta"):
        count = sum(weight.numel() for weight in make(copy.deepcopy(config)).parameters())
    if count > _MOST_WEIGHTS:
        raise ValueError(f"it still has {count} weights")
    torch.manual_seed(0)
    return _without_zeros(make(config))


def _without_zeros(model):
    """Fill the weights that start as zeros, since they would hide the gradients behind them."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and not weight.any():
                weight.normal_(std=0.02)
    return model


def batches(name, model):
    """Yield the arguments that the model may take, likeliest first. Its config cannot say which."""
    torch.manual_seed(0)
    task = task_of(name)
    yield from [diffusion.batch(name)] if task == "diffusion" else BATCHES[task](model)
