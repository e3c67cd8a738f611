"""Cuts any of transformers' configs down to a tiny one, by the names of its fields."""

import copy
import dataclasses
import re

import transformers

from tests.support.architectures.special_configs import ROTARY_SECTIONS, SPECIAL

WORDS, WIDTH, CLASSES = 96, 32, 3
FIRST_SPECIAL_WORD = WORDS - 16
"""Tokens with a meaning, such as an image's placeholder, get the ids from here up."""

# A field that holds an int is cut down to the limit of the first pattern that matches all its name.
_LIMITS = {
    "num_kv_shared_layers": 0,
    "(mamba_)?n_groups?|topk_group|first_k_dense_replace": 1,
    r"(\w+_)?num_hidden_layers|n_layers?|num_((en|de)coder_)?layers|(en|de)coder_layers|depth": 2,
    "num_experts_per_tok(en)?|moe_(top)?k|top_k_experts|num_(conv_pos_embedding_)?groups": 2,
    r"(\w+_)?(attention|key_value|key|value)_heads|(index_|linear_)?(n|num)_heads|n_head": 4,
    "(moe_)?num_(local_)?experts|n_routed_experts|rotary_dim|num_query_tokens|num_frames": 4,
    r"(?!mamba)(\w+_)?head_dim|d_kv|d_head|dim_head|kv_channels|attention_head_size": 8,
    "(ssm_)?state_size|mamba_d_state|(mamba_)?chunk_size|sliding_window|attention_window": 8,
    "index_topk|num_queries|query_pre_attn_scalar|hidden_size_per_layer_input|groups_width": 8,
    r"(moe|shared|\w*expert)_intermediate_size|expert_ffn_hidden_size|(q|kv)_lora_rank": 16,
    "num_conv_pos_embeddings|entity_(vocab|emb)_size": 16,
    r"(\w+_)?intermediate_size(_mlp)?|d_?ff|(\w+coder_)?ffn_dim|[nd]_inner|mlp_dim": 2 * WIDTH,
    "ffn_hidden_size|dim_feedforward|encoder_feedforward_dim|feed_forward_size": 2 * WIDTH,
    "mamba_d_ssm": 2 * WIDTH,
    r"(\w+_)?hidden_size|d_model|n_embd|dim|emb(ed|edding)?_dim|(encoder_)?hidden_dim": WIDTH,
    "(input_|output_)?embedding_size|projection_(dim|size)|word_embed_proj_dim|lru_width": WIDTH,
    "(classifier_proj|mask_feature|intra_bottleneck|pooler_output)_size": WIDTH,
    "(auxiliary|subsampling_conv)_channels": WIDTH,
    "((src|tgt|encoder|decoder|unpadded)_)?vocab_size(_per_layer_input)?": WORDS,
    "max_position_embeddings|n_positions": 128,
}
_IS_RANDOM = re.compile(r"(?!.*size).*(drop|jitter|noise|mask_(time|feature)_prob|num_denoising)")
_IS_TOKEN = re.compile(r".*(token_id|_index)$")
_ONE_FOR_EACH_LAYER = """layer_types mlp_layer_types layers_block_type block_types no_rope_layers
    layer_rope_theta attention_window"""

# Fields that must agree with one another. A config that has a group's first field gets them all.
_GROUPS = [
    {"attn_layer_period": 2, "attn_layer_offset": 1},
    {"mamba_n_heads": 4, "mamba_d_head": 16},
    {"mamba_num_heads": 4, "mamba_head_dim": 16},
    {"deepstack_visual_indexes": [0]},
    {"train_num_points": 64},
    {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1, "latent_channels": 4},
    {
        "stage_out_channels": [16, 16, 32, 32],
        "stage_in_channels": [8, 16, 16, 32],
        "stage_mid_channels": [8] * 4,
        "stage_num_blocks": [1] * 4,
        "stage_numb_of_layers": [1] * 4,
        "stem_channels": [3, 8, 8],
    },
]
_FORECAST = {
    "prediction_length": 4,
    "context_length": 32,
    "patch_length": 4,
    "patch_stride": 4,
    "num_input_channels": 3,
    "num_time_features": 2,
    "lags_sequence": [1, 2, 3],
    "label_length": 4,
    "moving_average": 3,
}


def tiny_config(model_type, task, has_dropout=False, **own):
    """Return a model type's default config with small sizes, and one layer of each kind."""
    if task == "series":
        default = transformers.AutoConfig.for_model(model_type, prediction_length=4)
        return shrunk(default, task, has_dropout, **_FORECAST | own)
    default = transformers.AutoConfig.for_model(model_type)
    return shrunk(default, task, has_dropout, **{"num_labels": CLASSES} | own)


def shrunk(config, task, has_dropout=False, **own):
    """Return a tiny config of the same class as `config`, whose parts are tiny too.

    `own` sets fields. For a field that holds a config, it has a dict of that one's fields.
    """
    own = SPECIAL.get(config.model_type, {}) | own
    config.allow_global_per_layer_attribute_access = True
    fields = {field.name: field for field in dataclasses.fields(config)}
    old = {name: getattr(config, name, None) for name in fields}
    new = {}
    for name, value in old.items():
        if value is None and name in own and name in config.sub_configs:  # It is optional.
            value = config.sub_configs[name]()
        if isinstance(value, transformers.PreTrainedConfig):
            new[name] = _part(value, task, has_dropout, own.pop(name, {}))
        elif _IS_RANDOM.match(name) and type(value) in (int, float):
            new[name] = value if has_dropout else type(value)(0)
        elif fields[name].default is None and not re.fullmatch(r"head_dim|\w*token_id", name):
            continue  # The config derives this field from the others.
        elif (small := _small(name, value)) is not None:
            new[name] = small
    new |= _tokens(old, new, task) | _images(old, new) | _heads(old, new) | _layers(old, new)
    if _has_rotary_sections(config):
        new["rope_parameters"] = dict(ROTARY_SECTIONS)
    for group in _GROUPS:
        new |= group if next(iter(group)) in old else {}
    return type(config)(**new | copy.deepcopy(own))


def _has_rotary_sections(config):
    """Say whether a text model divides its rotary embedding among time, height and width."""
    known = getattr(config, "rope_parameters", None) or {}
    return "mrope_section" in {*known, *(config.ignore_keys_at_rope_validation or ())}


def _part(config, task, has_dropout, own):
    if config.model_type == "timm_backbone":  # timm is not among the tests' requirements.
        config = transformers.ResNetConfig(out_indices=[2, 3, 4])
    has_stages = hasattr(config, "depths") and hasattr(config, "out_indices")
    kept = {"out_indices": config.out_indices} if has_stages else {}
    return shrunk(config, task, has_dropout, **kept | own)


def _small(name, value):
    """Return the small form of one field, or None if it is not a size."""
    if type(value) is int:
        limits = (limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name))
        return next((min(value, limit) for limit in limits), None)
    if not (isinstance(value, list | tuple) and value and all(type(n) is int for n in value)):
        return None
    stages = range(len(value))
    if name == "depths":
        return [min(value[stage], 1 if stage else 2) for stage in stages]
    if re.fullmatch("(neck_)?hidden_sizes|embed_dims?", name):
        return [16 * (1 + stage // 2) for stage in stages]
    each = {"conv_dim": 8, "tdnn_dim": 8, "num_heads": 2, "num_attention_heads": 2}.get(name)
    return each and [each] * len(value)


def _tokens(old, new, task):
    """Move the special tokens into the small vocabulary, and supply those that training needs."""
    large = [
        name
        for name, value in old.items()
        if _IS_TOKEN.match(name) and type(value) is int and value >= FIRST_SPECIAL_WORD
    ]
    found = {name: WORDS - 1 - sorted({old[n] for n in large}).index(old[name]) for name in large}
    if isinstance(old.get("eos_token_id"), list):
        found["eos_token_id"] = 2
    if "pad_token_id" in old and old["pad_token_id"] is None:
        found["pad_token_id"] = 0
    if task in ("seq2seq", "speech") and old.get("decoder_start_token_id") is None:
        found["decoder_start_token_id"] = 1
    return found


def _images(old, new):
    """Make an image four patches wide, and fit what reads a backbone to that backbone."""
    found, patch = {}, old.get("patch_size")
    if type(old.get("image_size")) is int:
        found["image_size"] = 4 * patch if type(patch) is int and patch >= 8 else 64
    if "depths" in old:
        small = {"window_size": 2, "embed_dim": 8}
        found |= {name: size for name, size in small.items() if type(old.get(name)) is int}
    if isinstance(layers := old.get("vision_feature_layer"), list):
        found["vision_feature_layer"] = [-1] * len(layers)
    if old.get("backbone_out_indices"):
        found |= {"backbone_out_indices": [0, 1, 2, 3], "num_hidden_layers": 4}
    if "encoder_in_channels" in old and "backbone_config" in new:
        found["encoder_in_channels"] = new["backbone_config"].hidden_sizes[-3:]
        found["decoder_in_channels"] = [WIDTH] * 3
    return found


def _heads(old, new):
    """Keep grouped queries grouped, and give a head a size if the config leaves that open."""
    found = {"head_dim": 8} if "head_dim" in old and old["head_dim"] is None else {}
    if "num_key_value_heads" in new and "kv_lora_rank" not in old:
        is_grouped = old["num_key_value_heads"] < (old.get("num_attention_heads") or 0)
        found["num_key_value_heads"] = 2 if is_grouped else 4
    return found


def _layers(old, new):
    """Keep the first layer of each kind, and one with experts if there are any."""
    count = next((name for name in ("num_hidden_layers", "num_layers") if name in new), None)
    if count is None:
        return {}
    kinds = list(old.get("layer_types") or old.get("layers_block_type") or ())
    kept = sorted(map(kinds.index, set(kinds)))
    found = {count: len(kept)} if len(kept) > 1 else {}
    kept = kept if found else range(new[count])
    for name in _ONE_FOR_EACH_LAYER.split():
        if isinstance(each := old.get(name), list | tuple) and len(each) == old[count]:
            found[name] = [each[layer] for layer in kept]
    if "mlp_layer_types" in found and "sparse" in old["mlp_layer_types"]:
        found["mlp_layer_types"][-1] = "sparse"
    return found
