"""For each task, the batches that a model of that task may take."""

import torch

from tests.support.architectures import vision_language
from tests.support.architectures.configs import CLASSES
from tests.support.architectures.inputs import SAMPLES, images, parameters_of, text


def _classes(*shape):
    return torch.randint(CLASSES, shape)


def _language(model):
    yield text()


def _image(model):
    yield {"pixel_values": images(model.config), "labels": _classes(SAMPLES)}


def _video(model):
    frames = images(model.config, model.config.num_frames)
    yield {"pixel_values": frames, "labels": _classes(SAMPLES)}


def _depth(model):
    yield {"pixel_values": images(model.config)}


def _segments(model):
    pixels = images(model.config)
    yield {"pixel_values": pixels, "labels": _classes(SAMPLES, *pixels.shape[2:])}


def _pairs(model):
    batch = text() | {"pixel_values": images(model.config)}
    del batch["labels"]
    yield batch | {"return_loss": True}
    yield batch


def _boxes(model):
    counts = [1 + sample % 3 for sample in range(SAMPLES)]
    labels = [{"class_labels": _classes(n), "boxes": 0.2 + 0.3 * torch.rand(n, 4)} for n in counts]
    yield {"pixel_values": images(model.config), "labels": labels}


def _masks(model):
    yield {
        "pixel_values": images(model.config),
        "mask_labels": list(torch.rand(SAMPLES, 2, 64, 64).round()),
        "class_labels": list(_classes(SAMPLES, 2)),
    }


def _sounds(model):
    """Yield waveforms, and then spectrograms with their axes in either order."""
    config = getattr(model.config, "encoder_config", None) or model.config
    if "input_values" in parameters_of(model) and not hasattr(config, "num_mel_bins"):
        is_sound = torch.arange(6000) < torch.randint(5000, 6001, (SAMPLES, 1))
        yield {"input_values": torch.randn(SAMPLES, 6000), "attention_mask": is_sound.long()}
    fields = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel"
    bins = next((getattr(config, field) for field in fields if hasattr(config, field)), 80)
    for shape in [(64, bins), (bins, 64)]:
        batch = {model.main_input_name: torch.randn(SAMPLES, *shape)}
        yield batch | {"attention_mask": torch.ones(SAMPLES, 64, dtype=torch.long)}
        yield batch


def _transcripts(model):
    for batch in _sounds(model):
        yield batch | {"labels": torch.randint(4, 20, (SAMPLES, 4))}


def _classified_sounds(model):
    for batch in _sounds(model):
        yield batch | {"labels": _classes(SAMPLES)}


def _series(model):
    yield {"past_values": torch.randn(SAMPLES, 32, 3), "future_values": torch.randn(SAMPLES, 4, 3)}
    past = 35  # The context, and the longest lag.
    yield {
        "past_values": torch.randn(SAMPLES, past),
        "past_time_features": torch.randn(SAMPLES, past, 2),
        "past_observed_mask": torch.ones(SAMPLES, past),
        "future_values": torch.randn(SAMPLES, 4),
        "future_time_features": torch.randn(SAMPLES, 4, 2),
    }


BATCHES = {
    "audio": _classified_sounds,
    "causal": _language,
    "clip": _pairs,
    "ctc": _transcripts,
    "depth": _depth,
    "detect": _boxes,
    "image": _image,
    "masked": _language,
    "masks": _masks,
    "segment": _segments,
    "seq2seq": _language,
    "series": _series,
    "speech": _transcripts,
    "video": _video,
    "vlm": vision_language.batches,
}
