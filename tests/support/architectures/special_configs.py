"""What a config needs beyond the cutting down of each size by itself, by its model type."""

from string import ascii_uppercase

ROTARY_SECTIONS = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "mrope_section": [2, 1, 1],
    "partial_rotary_factor": 1.0,
}
_HYBRID = {"attn_layer_indices": [1]}
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
_GEMMA4 = {"global_head_dim": 16}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_DOTS3 = {
    "per_layer_config": {},
    "head_dim": 16,
    "sliding_window": 8,
    "shared_experts_intermediate_size": 16,
}
_ROTARY_BY_LAYER = {
    "rope_parameters": {
        kind: ROTARY_SECTIONS | {"mrope_section": [1, 1, 2]}
        for kind in ("full_attention", "sliding_attention")
    }
}
_SAM = {"output_channels": 8, "downsample_channels": [16, 32], "window_size": 2}
_TILES = {"image_grid_pinpoints": [[56, 56]]}
_THINKER = {"vision_start_token_id": 79}
_MINICPM = {"image_token_id": 95, "insert_layer_id": 0}
_MOLMO = {
    "image_patch_id": 95,
    "vision_config": {"image_size": [56, 56], "num_position_embeddings": 16},
    "adapter_config": {"vision_feature_layer": [-1, -2]},
}
_MUSE = {"out_hidden_size": 128}
# These two models turn an image into 16 words of their own, which are known by their spelling.
_CODES = {"<image>": 95, "<|extra_200|>": 94}
_CHAMELEON_CODES = {f"IMGIMG{ascii_uppercase[n]}Z": 80 + n for n in range(8)}
_EMU_CODES = {f"<|visual token {n:06}|>": 80 + n for n in range(8)}

_VISION_LANGUAGE = {
    "apertus1p5": {
        "vision_config": {"codebook_size": 8},
        "audio_config": {"codebook_size": 8, "codebook_dim": 32, "num_filters": 2},
        "image_token_offset": 72,
        "audio_token_offset": 80,
    },
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "aya_vision": {"vision_config": {"patch_size": 14}},
    "chameleon": {
        "vocabulary_map": _CODES | _CHAMELEON_CODES,
        "vq_config": {"num_embeddings": 8, "resolution": 8},
    },
    "cohere_compass": {"text_config": _ROTARY_BY_LAYER},
    "deepseek_ocr2": {
        "vision_config": {"sam_config": _SAM, "encoder_config": {"num_key_value_heads": 2}},
        "text_config": {"mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 2},
    },
    "deepseek_vl_hybrid": {
        "high_res_vision_config": {"output_channels": 8, "global_attn_indexes": [0]},
    },
    "diffusion_gemma": {"text_config": _GEMMA4 | _EXPERTS, "canvas_length": 8},
    "dots3_note": {
        "vision_config": {"adapter_in_dim": 32, "adapter_out_dim": 32},
        "audio_config": {"adapter_input_size": 32, "adapter_out_dim": 32},
    },
    "emu3": {"vocabulary_map": _CODES | _EMU_CODES, "vq_config": {"codebook_size": 8}},
    "ernie4_5_vl_moe": {
        "text_config": {"rope_parameters": ROTARY_SECTIONS | {"mrope_section": [1, 1, 2]}}
        | {"moe_intermediate_size": [16, 16]},
    },
    "fuyu": {"patch_size": 4},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma4": {"vision_config": {"pooling_kernel_size": 2, "position_embedding_size": 16}},
    "gemma4_unified": {
        "vision_config": {"mm_embed_dim": 32, "output_proj_dims": 32, "pooling_kernel_size": 1},
    },
    "glm5_next_text": {"index_kpool": 2},
    "granite4_vision": _TILES
    | {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1] * 4}
    | {"vision_config": {"hidden_size": 64, "patch_size": 14, "image_size": 56}},
    "instructblip": {"image_token_index": 95},
    "instructblipvideo": {"video_token_index": 95},
    "janus": {"vq_config": {"num_embeddings": 8, "image_token_embed_dim": 32}},
    "kosmos-2.5": {"latent_query_num": 4},
    "llama4": {
        "vision_config": {"intermediate_size": 128}
        | dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32),
    },
    "llava_next": _TILES,
    "llava_next_video": _TILES,
    "llava_onevision": _TILES,
    "minicpm_ocr": _MINICPM,
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": _MINICPM,
    "mllama": {
        "vision_config": {"num_global_layers": 1, "intermediate_layers_indices": [0]}
        | {"vision_output_dim": 64, "max_num_tiles": 1, "supported_aspect_ratios": [[1, 1]]},
        "text_config": {"cross_attention_layers": [1]},
    },
    "molmo2": _MOLMO,
    "molmo3": _MOLMO | {"point_query_dims": [32, 32, 8]},
    "muse_glimmer": _MUSE,
    "muse_spark": _MUSE | {"audio_config": {"num_hidden_layers": 4}},
    "nemotron_h_omni": {"vision_config": {"video_temporal_patch_size": 2}, "image_token_id": 95},
    "paddleocr_vl": {"text_config": {"rope_parameters": ROTARY_SECTIONS}},
    "pix2struct": {"vision_config": {"seq_len": 16}},
    "pp_formulanet": {
        "vision_config": {"output_channels": 8, "post_conv_in_channels": 8}
        | {"post_conv_mid_channels": 16, "post_conv_out_channels": 32, "window_size": 2},
    },
    "qwen2_5_omni_thinker": _THINKER,
    "qwen3_omni_moe_thinker": _THINKER,
    "shieldgemma2": {"mm_tokens_per_image": 4},
    "step3p7": {"text_config": {"sliding_window": 8, "share_expert_dim": 16}},
    "udop": {"decoder_start_token_id": 0},
    "unlimited_ocr": {"vision_config": {"sam_config": _SAM}},
    "vipllava": {"vision_feature_layer": [-1, -2]},
    "vision-encoder-decoder": {"decoder_start_token_id": 1, "pad_token_id": 0},
}

SPECIAL = _VISION_LANGUAGE | {
    "audio-spectrogram-transformer": {"max_length": 64},
    "bamba": _HYBRID,
    "cohere_compass_text": _ROTARY_BY_LAYER,
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": _DOTS3,
    "esm": {"vocab_size": 96},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "wav2vec2-bert": {"vocab_size": 96},
    "wav2vec2-conformer": {"vocab_size": 96},
    "whisper": {"max_source_positions": 32},
    "xmod": {"default_language": "en_XX"},
}
