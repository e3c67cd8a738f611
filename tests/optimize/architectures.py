"""Tiny random models of the architectures that transformers and diffusers have."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.optimize.support import VOCABULARY, disturb
from tests.support.architectures import diffusion as tiny_diffusers

CAUSAL = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_MOST_WEIGHTS = 3_000_000

# For each small value, the fields of configs that get it.
_SMALL = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    128: "mamba_d_ssm",
    96: """intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size n_inner decoder_ffn_dim
        encoder_ffn_dim dense_intermediate_size""",
    64: "hidden_size emb_dim n_embd d_model word_embed_proj_dim lru_width max_position_embeddings",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size""",
    16: """head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank mamba_d_head mamba_head_dim
        hidden_size_per_layer_input""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim linear_key_head_dim linear_value_head_dim
        mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size mamba_chunk_size chunk_size""",
    4: """num_attention_heads n_head decoder_attention_heads encoder_attention_heads num_experts
        num_local_experts n_routed_experts moe_num_experts linear_num_value_heads""",
    2: """num_hidden_layers n_layer num_layers decoder_layers encoder_layers num_key_value_heads
        num_experts_per_tok num_experts_per_token moe_k moe_topk
        linear_num_key_heads eos_token_id""",
    1: "n_shared_experts n_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}


def causal(name):
    """Raises if the architecture cannot be made small by `_SMALL`."""
    default = transformers.CONFIG_MAPPING[name]()
    default = getattr(default, "text_config", None) or default
    fields = default.to_dict()
    changes = {
        field: value
        for value, names in _SMALL.items()
        for field in names.split()
        if field in fields and not isinstance(fields[field], list | dict)
    }
    if "kv_lora_rank" in fields:  # Latent attention has a key for each head, and derives its width.
        changes.pop("head_dim", None)
        changes["num_key_value_heads"] = 4
    if len(kinds := sorted(set(fields.get("layer_types") or ()), reverse=True)) > 1:
        changes |= {"layer_types": kinds, "num_hidden_layers": len(kinds)}
    if "expand" in fields and "num_heads" in fields:  # Mamba's heads fill twice the width.
        changes |= {"num_heads": 8, "n_groups": 2, "state_size": 8}
    if "is_decoder" in fields:
        changes["is_decoder"] = True
    config = type(default)(**changes)
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > _MOST_WEIGHTS:
            raise ValueError("it is still large")
    torch.manual_seed(0)
    return disturb(transformers.AutoModelForCausalLM.from_config(config).float().train())


def diffusion(name):
    """The model, and the arguments of its call on the device."""
    torch.manual_seed(0)
    model, inputs = disturb(tiny_diffusers.model(name)), tiny_diffusers.batch(name, samples=2)
    return model, {k: v.to("npu") if torch.is_tensor(v) else v for k, v in inputs.items()}
