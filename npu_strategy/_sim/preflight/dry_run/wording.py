"""The words of every finding of the dry run."""

import re
from dataclasses import replace

from npu_strategy._backend import Installation
from npu_strategy._sim.preflight.findings import Finding, Severity

_SOURCE = "CANN's source, August 2026"
_NARROWER = {"float64": "float32", "complex128": "complex64"}
_ELSEWHERE = (
    "Each call waits for the device and copies both ways. Write it with other operators, or make "
    "one call on all the data. If its tensors are small, the cost may not matter."
)
_OPTIMIZE = "Call npu_strategy.optimize(model), or set `optimize: true`, which keeps it on the NPU."
_NO_FAST_PATH = "Call torch.backends.mha.set_fastpath_enabled(False)."
_WITH_EMBEDDING = "Use nn.Embedding, and then sum or average over each bag."
# What to do instead of an operator that runs on the CPU, by its name without the overload.
_INSTEAD = {
    "aten::_embedding_bag_backward": _WITH_EMBEDDING,
    "aten::_embedding_bag_dense_backward": _WITH_EMBEDDING,
    "aten::_fused_adagrad_": "Leave out fused=True.",
    "aten::_fused_adam_": f"Leave out fused=True, or use AdamW. Or: {_OPTIMIZE}",
    "aten::_fused_adamw_": f"Give the learning rate as a number. Or: {_OPTIMIZE}",
    "aten::_fused_sgd_": "Leave out fused=True.",
    "aten::_native_multi_head_attention": _NO_FAST_PATH,
    "aten::_transformer_encoder_layer_fwd": _NO_FAST_PATH,
    "aten::_weight_norm_interface": _OPTIMIZE,
    "aten::_weight_norm_interface_backward": _OPTIMIZE,
    "aten::fmax": "Use torch.maximum, if there is no NaN to pass over.",
    "aten::fmin": "Use torch.minimum, if there is no NaN to pass over.",
    "aten::huber_loss": _OPTIMIZE,
    "aten::huber_loss_backward": _OPTIMIZE,
    "aten::scatter_reduce": _OPTIMIZE,
    "aten::scatter_reduce_": _OPTIMIZE,
}
# torch_npu starts these from an `arange`, which is of integers unless a dtype is given.
_WINDOWS = {f"aten::{name}_window" for name in ("bartlett", "blackman", "hamming", "hann")}
# The first of torch_npu's messages that had each form, once its numbers are left out.
_first_said: dict[str, str] = {}


def refused_dtype(operator: str, function: str, dtype: str, accepted: list[str]) -> Finding:
    evidence = f"{_SOURCE}: {function} takes {', '.join(accepted)} there."
    message = f"{function} refuses {dtype}."
    is_window = operator.partition(".")[0] in _WINDOWS and dtype == "int64"
    remedy = "Pass dtype=torch.float32." if is_window else _cast(dtype, accepted)
    return Finding("refused", "error", operator, message, evidence, remedy)


def undocumented_dtype(operator: str, function: str, dtype: str, accepted: list[str]) -> Finding:
    evidence = f"CANN's document of {function}, August 2026, lists {', '.join(accepted)} there."
    message = f"{function} is not documented to take {dtype}."
    return Finding("refused", "warning", operator, message, evidence, _cast(dtype, accepted))


def _cast(dtype: str, accepted: list[str]) -> str:
    if _NARROWER.get(dtype) in accepted:
        return f"Cast to {_NARROWER[dtype]} first, or do this step on the CPU."
    if dtype.startswith("complex"):
        return "Work on torch.view_as_real of the tensor, or do this step on the CPU."
    return "Cast to a dtype that it takes, or do this step on the CPU."


def refused_rank(operator: str, function: str, largest: int) -> Finding:
    message = f"{function} refuses a tensor of more than {largest} dimensions."
    evidence = f"{_SOURCE}: {function} checks the rank."
    remedy = "Merge dimensions that stay together, or do it in two steps."
    return Finding("refused", "error", operator, message, evidence, remedy)


def refused_bfloat16(operator: str, chip: str) -> Finding:
    evidence = "Reported from hardware: https://github.com/hiyouga/LlamaFactory/issues/4165"
    remedy = "Use float16, or a chip of the 910B family such as Ascend910B2."
    return Finding("refused", "error", operator, f"{chip} has no bfloat16.", evidence, remedy)


def float8_cast(operator: str) -> Finding:
    message = "The 910B family does not seem to convert to or from float8."
    evidence = (
        "aclnnCast refuses float8, and a copy of a float8 model failed on a chip not named: "
        "https://github.com/Ascend/pytorch/issues/100"
    )
    return Finding("refused", "warning", operator, message, evidence, "Convert it on the CPU.")


def refused_by_torch_npu(operator: str, said: str) -> Finding:
    evidence = "torch_npu's own kernel raised this in a dry run."
    remedy = "Change the call as the message says, or do this step on the CPU."
    return Finding("refused", "error", operator, f"torch_npu: {_merged(said)}", evidence, remedy)


def refused_sparse(operator: str) -> Finding:
    message = "torch_npu does not have it for sparse tensors."
    evidence = "torch_npu registers no sparse kernel for it, and its sparse fallback raises."
    return Finding("refused", "error", operator, message, evidence, "Use dense tensors.")


def fallback(operator: str, missing: str) -> Finding:
    evidence = f"torch_npu has no kernel for {missing}, and falls back."
    return _on_cpu(operator, "It runs on the CPU.", evidence)


def unnamed_fallback() -> Finding:
    operator = "an operator without an Ascend kernel"
    evidence = "torch_npu's fallback ran. Its own warning names the operator."
    return _on_cpu(operator, "It runs on the CPU.", evidence)


def hidden_fallback(operator: str) -> Finding:
    message = "It runs on the CPU, at least in part: torch_npu's kernel copies an operand there."
    evidence = "A dry run of that kernel reached the copy."
    return _on_cpu(operator, message, evidence)


def _on_cpu(operator: str, message: str, evidence: str) -> Finding:
    remedy = _INSTEAD.get(operator.partition(".")[0], _ELSEWHERE)
    return Finding("cpu_fallback", "warning", operator, message, evidence, remedy)


def on_ai_cpu(operator: str, function: str, dtype: str, fast: list[str]) -> Finding:
    """Words a call that runs on the chip's own small CPU, whose cost depends on the call's size.

    That is a note, except for a sort, of which torch_npu warns too, and for double precision that
    single precision would keep on the AI Core.
    """
    is_double = _NARROWER.get(dtype) in fast
    severity: Severity = "warning" if function == "aclnnSort" or is_double else "note"
    cause = f" for {dtype}" if fast else ""
    message = f"{function} runs on the AI CPU{cause}, which is slow for large tensors."
    evidence = f"{_SOURCE}: it uses the AI Core for {', '.join(fast) or 'no dtype'}."
    remedy = "Keep its tensors small, or compute the result once and reuse it."
    if is_double:
        remedy = f"Cast to {_NARROWER[dtype]} first, or do this step once on the CPU."
    elif fast and dtype in ("int32", "int64"):
        exact = "int32" if "int32" in fast else "float32, which holds integers up to 2**24 exactly"
        remedy = f"If its tensors are large, compute it in {exact}."
    elif fast:
        remedy = f"If its tensors are large, compute it in one of {', '.join(fast)}."
    return Finding("ai_cpu", severity, operator, message, evidence, remedy)


def not_checked(operator: str, reason: str) -> Finding:
    return Finding("not_checked", "note", operator, _merged(reason))


def unknown_function(operator: str, function: str) -> Finding:
    return Finding("not_checked", "note", operator, f"The dtypes of {function} are not known.")


def other_chip(operator: str, chip: str) -> Finding:
    message = f"Dtypes and ranks are known for the 910B family, not for {chip}."
    return Finding("not_checked", "note", operator, message)


def no_checks(failure: str) -> Finding:
    message = "No operator was checked: the checks do not work with this torch or torch-npu."
    return Finding("not_checked", "note", "all operators", message, failure)


def without_torch_npu() -> Finding:
    message = (
        "Without torch-npu, operators are only looked up among recorded CPU fallbacks and "
        "refusals. A call that is not listed there is not checked."
    )
    remedy = (
        "Install torch-npu, which needs no hardware. Its own kernels are then dry-run on each "
        "call's real arguments, which adds its own checks and names what stays unchecked. "
        f"Use an environment of its own. {Installation.find().how_to_mend()}"
    )
    return Finding("not_checked", "note", "all operators", message, remedy=remedy)


def in_backward(finding: Finding) -> Finding:
    return replace(finding, operator=f"{finding.operator} (backward)")


def as_recorded(finding: Finding) -> Finding:
    return replace(finding, evidence=f"{finding.evidence} Recorded from torch-npu 2.13.0.")


def _merged(text: str) -> str:
    """Returns the first message that differed from this one only in its numbers.

    One mistake is then one finding, at whatever sizes, and the limit that it names is kept.
    """
    form = re.sub(r"(?<![\w.])-?\d+(\.\d+)?(e[-+]?\d+)?(?![\w-])", "N", text)
    return _first_said.setdefault(re.sub(r"N(, N)+", "N", form), text.strip())
