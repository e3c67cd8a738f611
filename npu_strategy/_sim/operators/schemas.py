"""The operators' signatures, for the built-in lane. A test compares them with torch_npu's."""

_WINDOWS = "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647"
_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_SEQUENCES = (
    "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None,"
    ' int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, str softmax_layout="",'
    " Tensor? sink=None"
)
_LOSS = (
    'str reduction="mean", int ignore_index=-100, float label_smoothing=0.,'
    " float lse_square_scale_for_zloss=0."
)
_GEGLU = "int dim=-1, int approximate=1, bool activate_left=False"
_RESTORE = "Tensor? probs=None, bool padded_mode=False, int[]? restore_shape=None"


def _lists(names: str) -> str:
    return ", ".join(f"Tensor[]? {name}=None" for name in names.split())


def _grouped(overload: str, groups: str, rest: str) -> str:
    return (
        f"npu_grouped_matmul{overload}(Tensor[] x, Tensor[] weight, *,"
        f" {_lists('bias scale offset antiquant_scale antiquant_offset per_token_scale')},"
        f" {groups} group_list=None,"
        f" {_lists('activation_input activation_quant_scale activation_quant_offset')},"
        " int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0,"
        f" {rest}) -> Tensor[]"
    )


SCHEMAS = [
    "npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    "npu_rms_norm_backward(Tensor dy, Tensor input, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
    'npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode="half",'
    " Tensor? rotate=None) -> Tensor",
    "npu_rotary_mul_backward(Tensor grad, Tensor input, Tensor r1, Tensor r2,"
    ' str rotary_mode="half") -> (Tensor, Tensor, Tensor)',
    "npu_swiglu(Tensor input, int dim=-1) -> Tensor",
    "npu_swiglu_backward(Tensor grad_output, Tensor input, int dim=-1) -> Tensor",
    'npu_gelu(Tensor input, *, str approximate="none") -> Tensor',
    'npu_gelu_backward(Tensor grad_output, Tensor input, *, str approximate="none") -> Tensor',
    f"npu_geglu(Tensor input, {_GEGLU}) -> (Tensor, Tensor)",
    f"npu_geglu_grad(Tensor grad_output, Tensor input, Tensor gelu, {_GEGLU}) -> Tensor",
    f"npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, {_LOSS},"
    " bool return_zloss=False) -> (Tensor, Tensor, Tensor, Tensor)",
    "npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target,"
    f" Tensor? weight=None, Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, {_LOSS})"
    " -> Tensor",
    "npu_apply_adam_w.out(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar weight_decay,"
    " Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad, Tensor? max_grad_norm,"
    " bool? amsgrad, bool? maximize, *, Tensor[] out) -> (Tensor, Tensor, Tensor)",
    "npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None,"
    " bool padded_mode=False) -> (Tensor, Tensor)",
    "npu_moe_token_permute_grad(Tensor tokens, Tensor grad_permuted_tokens, Tensor indices,"
    " Tensor sorted_indices, bool padded_mode=False) -> Tensor",
    f"npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, {_RESTORE}) -> Tensor",
    "npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens,"
    f" Tensor sorted_indices, {_RESTORE}) -> (Tensor, Tensor)",
    _grouped(
        "",
        "Tensor?",
        "int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None,"
        " int? weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None",
    ),
    _grouped(".List", "int[]?", "ScalarType? output_dtype=None"),
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout,"
    f" {_MASKS}, float scale=1., {_WINDOWS}, int inner_precise=0, {_SEQUENCES},"
    " Tensor? dropout_mask=None, int seed=0, int offset=0)"
    " -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    "npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num,"
    f" str input_layout, *, {_MASKS}, Tensor? softmax_max=None, Tensor? softmax_sum=None,"
    f" Tensor? softmax_in=None, Tensor? attention_in=None, float scale_value=1., {_WINDOWS},"
    f" int inner_precise=0, int seed=0, int offset=0, int numels=0, {_SEQUENCES})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "npu_dtype_cast(Tensor input, int dtype, int? input_dtype=None) -> Tensor",
    "npu_format_cast(Tensor input, int acl_format, *, int? customize_dtype=None,"
    " int? input_dtype=None) -> Tensor",
]
