"""Batches for vision-language models, each family of which takes its images in its own form."""

import contextlib
import inspect

import torch
from torch import randn
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves

from tests.support.architectures.configs import WIDTH
from tests.support.architectures.inputs import SAMPLES, images, parameters_of, text

_SIDE = 4
"""An image that is given as patches has this many along each side."""
_PATCHES = _SIDE**2


def _each(*values):
    return torch.tensor([values] * SAMPLES)


def _ones(*shape):
    return torch.ones(SAMPLES, *shape, dtype=torch.long)


def _positions():
    """Return each patch's column and row."""
    return torch.cartesian_prod(*[torch.arange(_SIDE)] * 2).flip(1).repeat(SAMPLES, 1, 1)


def _patches(vision):
    return randn(SAMPLES, _PATCHES, 3 * vision.patch_size**2)


def _packed(vision):
    """Yield all the images' patches as the rows of one tensor, in each likely shape of a row."""
    patch = vision.patch_size
    frames = getattr(vision, "temporal_patch_size", getattr(vision, "patch_temporal", 1))
    for row in [(3 * frames * patch**2,), (3, patch, patch)]:
        yield randn(SAMPLES * _PATCHES, *row)


def _tiles(vision):
    """Return an overview and one tile of each image."""
    pixels = images(vision, 2)
    return {"pixel_values": pixels, "image_sizes": _each(*pixels.shape[-2:])}


def _in_one_row(vision):
    patch = vision.patch_size
    pixels = randn(1, 3, patch, SAMPLES * _PATCHES * patch)
    return {"pixel_values": pixels, "target_sizes": _each(_SIDE, _SIDE).int()}


def _merged_patches(vision):
    side = vision.patch_size * vision.spatial_merge_size
    pixels = randn(SAMPLES * _PATCHES, side, side, 3)
    return {"pixel_values": pixels, "image_grid_thw": _each(1, _SIDE, _SIDE)}


def _crops(vision):
    return {
        "pixel_values": _patches(vision),
        "image_token_pooling": torch.arange(_PATCHES).view(4, 4).repeat(SAMPLES, 1),
        "image_grids": _each(2, 2, 0, 0),
        "image_num_crops": _ones(),
    }


def _with_positions(vision):
    return {"pixel_values": _patches(vision), "image_position_ids": _positions()}


def _small_images(_):
    return {"pixel_values": randn(SAMPLES, 3, 8, 8), "image_sizes": _each(8, 8)}


def _for_actions(vision):
    return {
        "pixel_values": images(vision, 1),
        "pixel_attention_mask": _ones(1).bool(),
        "state": randn(SAMPLES, 32),
        **{name: randn(SAMPLES, 8, 32) for name in ("actions", "noise")},
        "timestep": torch.rand(SAMPLES),
    }


def _with_a_question(vision, *frames):
    return {"pixel_values": images(vision, *frames), "qformer_input_ids": text()["input_ids"]}


def _rows_and_columns(vision):
    return {
        "flattened_patches": torch.cat([_positions() + 1.0, randn(SAMPLES, _PATCHES, WIDTH)], 2)
    }


# By model type, a function from the config of its vision tower to the arguments for its images.
_OWN_FORMS = {
    "apertus1p5": _small_images,
    "chameleon": _small_images,
    "deepseek_vl_hybrid": lambda vision: {
        "pixel_values": images(vision),
        "high_res_pixel_values": randn(SAMPLES, 3, 64, 64),
    },
    "diffusion_gemma": _with_positions,
    "emu3": _small_images,
    "evolla": lambda _: {"protein_input_ids": text()["input_ids"]},
    "fuyu": lambda config: {"image_patches": _patches(config)},
    "gemma4": _with_positions,
    "gemma4_unified": _with_positions,
    "granite4_vision": _tiles,
    "granite_docling": lambda vision: {
        "pixel_values": images(vision, 1),
        "pixel_attention_mask": _ones(1).bool(),
    },
    "idefics": lambda vision: {
        "pixel_values": images(vision, 1),
        "image_attention_mask": _ones(16, 1),
    },
    "inkling2": _merged_patches,
    "inkling2_loop": _merged_patches,
    "inkling_mm_model": lambda vision: {
        "pixel_values": randn(SAMPLES * 4, 2, vision.patch_size, vision.patch_size, 3)
    },
    "instructblip": _with_a_question,
    "instructblipvideo": lambda vision: _with_a_question(vision, 4),
    "kosmos-2": lambda vision: {"pixel_values": images(vision)},
    "kosmos-2.5": _rows_and_columns,
    "lfm2_vl": lambda vision: {
        "pixel_values": _patches(vision),
        "spatial_shapes": _each(_SIDE, _SIDE),
        "pixel_attention_mask": _ones(_PATCHES),
    },
    "llava_next": _tiles,
    "llava_next_video": _tiles,
    "llava_onevision": _tiles,
    "minicpm_ocr": _in_one_row,
    "minicpmv4_6": _in_one_row,
    "minicpmv4_7": _in_one_row,
    "mllama": lambda vision: {
        "pixel_values": images(vision, 1, 1),
        "aspect_ratio_ids": _ones(1),
        "aspect_ratio_mask": _ones(1, 1),
    },
    "molmo2": _crops,
    "molmo3": lambda vision: _crops(vision) | {"image_position_ids": pad(_positions(), (1, 0))},
    "nemotron_h_omni": lambda vision: {
        "pixel_values": _patches(vision).flatten(0, 1),
        "image_grid_hw": _each(_SIDE, _SIDE),
    },
    "pi0": _for_actions,
    "pi05": _for_actions,
    "pix2struct": _rows_and_columns,
    "udop": lambda config: {"pixel_values": images(config), "bbox": torch.rand(SAMPLES, 16, 4)},
    "video_llava": lambda vision: {"pixel_values_images": images(vision)},
}


def _pictures(model):
    """Yield the forms in which a model may take one image for each sample."""
    config = getattr(model.config, "vlm_config", model.config)
    vision, takes = getattr(config, "vision_config", config), parameters_of(model)
    if own_form := _OWN_FORMS.get(model.config.model_type):
        yield own_form(vision)
    elif "image_grid_thw" in takes:
        merging = {"image_merge_sizes": _ones()} if "image_merge_sizes" in takes else {}
        for patches in _packed(vision):
            yield {"pixel_values": patches, "image_grid_thw": _each(1, _SIDE, _SIDE)} | merging
    else:
        for pixels in (images(config), images(config, 1)):
            if "image_sizes" in takes:
                yield {"pixel_values": pixels, "image_sizes": _each(*pixels.shape[-2:])}
            yield {"pixel_values": pixels}


def _counts_of_placeholders(model, picture):
    """Yield how many tokens an image may stand for, beginning with what the model makes of it."""
    with contextlib.suppress(Exception), torch.no_grad():
        owner = model if hasattr(model, "get_image_features") else model.model
        takes = inspect.signature(owner.get_image_features).parameters
        features = owner.get_image_features(**{k: v for k, v in picture.items() if k in takes})
        rows = sum(t[..., 0].numel() for t in tree_leaves(features.pooler_output))
        yield rows // SAMPLES
    yield from (4, 16, 17, 64, 1, 10)


def _placeholder(config):
    """Return the token that stands for a part of an image, or None if the text has none."""
    if config.model_type in ("evolla", "idefics", "mllama"):  # They attend across to the images.
        return None
    if config.model_type.startswith("kosmos"):  # A mask marks the places.
        return 3
    config = getattr(config, "vlm_config", config)
    names = "image_token_id", "video_token_id"
    found = [getattr(config, name, None) for name in names]
    found.append(getattr(config, "vocabulary_map", {}).get("<image>"))
    return next((token for token in found if token is not None), None)


def _text_with(model, token, count):
    """Return sentences that have an image's placeholders after their first word."""
    batch, config = text(), model.config
    batch["input_ids"].masked_fill_(batch["input_ids"] == token, 4)
    inserted = [token] * count
    if config.model_type == "ovis2_5":
        inserted = [config.image_start_token_id, *inserted, config.image_end_token_id]
    for name, value in {"input_ids": inserted, "attention_mask": 1, "labels": -100}.items():
        first, rest = batch[name].tensor_split([1], 1)
        batch[name] = torch.cat(
            [first, torch.tensor(value).expand(SAMPLES, len(inserted)), rest], 1
        )
    marks = {"mm_token_type_ids", "token_type_ids", "image_embeds_position_mask"}
    is_image = (batch["input_ids"] == token).long()
    return batch | dict.fromkeys(marks & parameters_of(model).keys(), is_image)


def batches(model):
    token, takes = _placeholder(model.config), parameters_of(model)
    for picture in _pictures(model):
        if token is not None:
            for count in dict.fromkeys(_counts_of_placeholders(model, picture)):
                yield _text_with(model, token, count) | picture
        elif "input_ids" in takes:
            yield text() | picture
        else:
            yield {"labels": text()["labels"]} | picture
