"""Tiny forms of diffusers' models. Their constructors share no names, so each has an entry."""

import torch
from torch import randn

from tests.support.architectures.inputs import SAMPLES

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
_CHANNELS = {"in_channels": 4, "out_channels": 4}
_CAPTIONS = {"cross_attention_dim": 32, "caption_channels": 16}
_JOINT = {"joint_attention_dim": 16, "pooled_projection_dim": 16}
_STAGES = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 8}
_CONDITIONED = _STAGES | {
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "cross_attention_dim": 16,
    "attention_head_dim": 2,
}
_AUTOENCODER = _STAGES | {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}

# The inputs. A tuple is the shape of one sample of noise, and a function is given the batch's size.
_TIME = {"timestep": lambda samples: torch.randint(1, 100, (samples,))}
_PROMPT = _TIME | {"encoder_hidden_states": (6, 16)}
_IMAGE = _PROMPT | {"hidden_states": (4, 8, 8)}
_VIDEO = _PROMPT | {"hidden_states": (4, 2, 8, 8)}
_POOLED = {"pooled_projections": (16,)}


def _all_words(samples):
    return torch.ones(samples, 6)


# By class, the arguments of its constructor and its inputs.
MODELS = {
    "AuraFlowTransformer2DModel": (
        {"sample_size": 8, "num_mmdit_layers": 1, "num_single_dit_layers": 1}
        | {"attention_head_dim": 8, "num_attention_heads": 2, "pos_embed_max_size": 16}
        | {"joint_attention_dim": 16, "caption_projection_dim": 16},
        _IMAGE,
    ),
    "AutoencoderKL": (_AUTOENCODER, {"sample": (3, 8, 8)}),
    "AutoencoderKLWan": (
        {"base_dim": 4, "z_dim": 4, "dim_mult": [1] * 4, "num_res_blocks": 1},
        {"sample": (3, 5, 16, 16)},
    ),
    "CogVideoXTransformer3DModel": (
        _HEADS
        | _CHANNELS
        | {"time_embed_dim": 8, "text_embed_dim": 16, "max_text_seq_length": 6}
        | {"sample_width": 8, "sample_height": 8, "sample_frames": 5},
        _PROMPT | {"hidden_states": (2, 4, 8, 8)},
    ),
    "ControlNetModel": (
        _CONDITIONED | {"conditioning_embedding_out_channels": (8, 8)},
        _PROMPT | {"sample": (4, 8, 8), "controlnet_cond": (3, 16, 16)},
    ),
    "FluxTransformer2DModel": (
        _HEADS | _JOINT | {"in_channels": 4, "num_single_layers": 1, "axes_dims_rope": (4, 4, 8)},
        _PROMPT
        | _POOLED
        | {"hidden_states": (16, 4)}
        | {"img_ids": lambda _: randn(16, 3), "txt_ids": lambda _: randn(6, 3)},
    ),
    "HunyuanVideoTransformer3DModel": (
        _HEADS
        | _CHANNELS
        | {"num_single_layers": 1, "num_refiner_layers": 1, "rope_axes_dim": (4, 4, 8)}
        | {"text_embed_dim": 16, "pooled_projection_dim": 16},
        _VIDEO | _POOLED | {"encoder_attention_mask": _all_words, "guidance": _TIME["timestep"]},
    ),
    "LTXVideoTransformer3DModel": (
        _HEADS | _CHANNELS | _CAPTIONS,
        _PROMPT
        | {"hidden_states": (32, 4), "encoder_attention_mask": _all_words}
        | {"num_frames": 2, "height": 4, "width": 4},
    ),
    "Lumina2Transformer2DModel": (
        {"sample_size": 8, "in_channels": 4, "hidden_size": 24, "cap_feat_dim": 16}
        | {"num_layers": 1, "num_refiner_layers": 1, "num_attention_heads": 3, "num_kv_heads": 1}
        | {"multiple_of": 2, "axes_dim_rope": (4, 2, 2), "axes_lens": (32, 32, 32)},
        _IMAGE | {"encoder_attention_mask": lambda samples: _all_words(samples).bool()},
    ),
    "PixArtTransformer2DModel": (
        _HEADS | _CAPTIONS | {"sample_size": 8},
        _IMAGE | {"added_cond_kwargs": {"resolution": None, "aspect_ratio": None}},
    ),
    "QwenImageTransformer2DModel": (
        _HEADS
        | {"in_channels": 16, "out_channels": 4}
        | {"joint_attention_dim": 16, "axes_dims_rope": (4, 4, 8)},
        _PROMPT
        | {"hidden_states": (16, 16), "encoder_hidden_states_mask": _all_words}
        | {"img_shapes": lambda samples: [(1, 4, 4)] * samples},
    ),
    "SanaTransformer2DModel": (
        _HEADS
        | _CHANNELS
        | _CAPTIONS
        | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16, "sample_size": 4},
        _PROMPT | {"hidden_states": (4, 4, 4)},
    ),
    "SD3Transformer2DModel": (
        _HEADS
        | _CHANNELS
        | _JOINT
        | {"num_layers": 2, "sample_size": 8, "pos_embed_max_size": 8}
        | {"caption_projection_dim": 32, "qk_norm": "rms_norm"},
        _IMAGE | _POOLED,
    ),
    "UNet1DModel": (
        _CHANNELS
        | {"block_out_channels": (16, 32), "act_fn": "mish"}
        | {"down_block_types": ("DownResnetBlock1D",) * 2, "up_block_types": ("UpResnetBlock1D",)}
        | {"mid_block_type": "MidResTemporalBlock1D", "out_block_type": "OutConv1DBlock"}
        | {"time_embedding_type": "positional", "use_timestep_embedding": True},
        _TIME | {"sample": (4, 16)},
    ),
    "UNet2DConditionModel": (
        _CONDITIONED | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")},
        _PROMPT | {"sample": (4, 8, 8)},
    ),
    "UNet2DModel": (
        _STAGES
        | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
        | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        _TIME | {"sample": (3, 8, 8)},
    ),
    "UNet3DConditionModel": (
        {"block_out_channels": (32, 32), "layers_per_block": 1}
        | {"down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D")}
        | {"up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D")}
        | {"cross_attention_dim": 16, "attention_head_dim": 8},
        _PROMPT | {"sample": (4, 2, 4, 4)},
    ),
    "VQModel": (_AUTOENCODER | {"num_vq_embeddings": 32}, {"sample": (3, 8, 8)}),
    "WanTransformer3DModel": (
        _HEADS
        | _CHANNELS
        | {"text_dim": 16, "freq_dim": 16, "ffn_dim": 32, "rope_max_seq_len": 32},
        _VIDEO,
    ),
}


def model(name):
    import diffusers

    return getattr(diffusers, name)(**MODELS[name][0])


def batch(name, samples=SAMPLES):
    def make(described):
        if isinstance(described, tuple):
            return randn(samples, *described)
        return described(samples) if callable(described) else described

    return {key: make(described) for key, described in MODELS[name][1].items()}
