"""Findings about calls that csrc/sim/torch/preflight/calls.cpp picks out as they are made."""

import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType

import torch
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from npu_strategy import _triggers
from npu_strategy._applier import Patch, Stock, Table
from npu_strategy._sim.preflight import findings, native, stacks
from npu_strategy._sim.preflight.findings import Finding
from npu_strategy._sim.preflight.records import Summary

# With fewer queries or keys than this, the scores are no larger than a layer's other activations.
_LONG_SEQUENCE = 128
_LARGEST_HEAD = 512
# A model may run on the CPU once before training and once after, as for an export.
_STEPS_ON_THE_CPU = 3

_QUADRATIC = "It makes the whole matrix of scores, so memory grows with the square of the length."
_DOUBLE = Finding(
    "cuda",
    "warning",
    "aten::to",
    "A cast to float64 gives float32 on an NPU.",
    "torch_npu changes the dtype, and warns only once in a process.",
    "Write .float() if that is precise enough. Otherwise compute this part on .cpu().double().",
)


def start(summary: Callable[[], Summary]) -> None:
    listener = Listener(summary)
    register_optimizer_step_post_hook(lambda *_: listener.count_step())
    _triggers.after_import("torch._dynamo", listener.hide_from_dynamo)
    native.watch_calls(listener)
    # `flex_attention` calls this helper first, also if the job has imported the function by name.
    flex = Patch("torch.nn.attention.flex_attention", "_validate_embed_dim", _call_flex_attention)
    Table("torch", [flex], when=lambda: not torch.compiler.is_compiling()).apply()


class Listener:
    """Native code calls these methods on the job's thread, just before the operator runs."""

    def __init__(self, summary: Callable[[], Summary]) -> None:
        self._summary = summary
        self._step = 0
        # For each model that has run on the CPU: in how many steps it has, and the latest of them.
        self._on_cpu = WeakIdKeyDictionary()

    def count_step(self) -> None:
        self._step += 1

    def hide_from_dynamo(self) -> None:
        """Keeps `torch.compile` from tracing these methods, as it would after a graph break."""
        for name in ("reached_new_line", "cast_to_double", "multiplied_on_cpu"):
            setattr(self, name, torch.compiler.disable(getattr(self, name)))

    def reached_new_line(self) -> None:
        """Writes the user's line into the summary, where it outlasts a kill."""
        file, line = stacks.users_line(traceback.walk_stack(sys._getframe()))
        text = os.fsencode(f"{file}:{line}")
        if file and len(text) < Summary.last_line.size:
            self._summary().last_line = text

    def cast_to_double(self) -> None:
        """Reports a cast, unless it is the training loop's own, which the user cannot change.

        torch casts in its gradient scaler, and DeepSpeed for the gradients' norm.
        """
        frame = stacks.caller()
        if frame and not (stacks.is_frameworks(frame) or stacks.is_in(frame, "deepspeed")):
            findings.record(_DOUBLE)

    def multiplied_on_cpu(self) -> None:
        """Reports a model whose weights are on the CPU, once it has run in several steps."""
        if (model := _model_on_cpu()) is None:
            return
        steps, latest = self._on_cpu.get(model, (0, -1))
        if latest == self._step:
            return
        self._on_cpu[model] = steps + 1, self._step
        if steps + 1 >= _STEPS_ON_THE_CPU:
            message = "This model computes on the CPU in step after step, while the NPU waits."
            evidence = "Its weights are on the CPU, and it is not part of a DataLoader's work."
            remedy = (
                'Move it to the NPU. If `"cuda" if torch.cuda.is_available() else "cpu"` chose its '
                "device, use torch.accelerator.current_accelerator()."
            )
            name = type(model).__name__
            finding = Finding("cpu_fallback", "warning", name, message, evidence, remedy)
            # A cost per step is counted from the second step, so the steps held back are made up.
            for _ in range(_STEPS_ON_THE_CPU - 1 if steps + 1 == _STEPS_ON_THE_CPU else 1):
                findings.record(finding)

    def called_attention(
        self, has_float_mask: int, is_float32: int, rank: int, head: int, length: int, size: int
    ) -> None:
        """Reports a call of stock attention that torch_npu takes apart.

        The conditions are those of op-plugin's ScaledDotProductAttentionKernelNpuOpApi.cpp.
        """
        if has_float_mask:
            cause = "with a float mask"
            remedy = (
                "Pass a bool mask, in which True means visible, or is_causal=True. For a bias that "
                "is no mask, call torch_npu.npu_fusion_attention with `pse`."
            )
        elif rank != 4:
            cause = "unless its tensors have four dimensions"
            remedy = "Reshape query, key and value to [batch, heads, length, size]."
        elif head > _LARGEST_HEAD:
            cause = f"for heads of more than {_LARGEST_HEAD} elements"
            remedy = "Call torch_npu.npu_fusion_attention, which takes up to 768, or smaller heads."
        elif is_float32 and head % 4:
            cause = "in float32 unless a head's size is a multiple of 4"
            remedy = "Use bfloat16 or float16, or pad the heads."
        else:
            return
        operator, message = (
            "aten::scaled_dot_product_attention",
            f"Ascend does not fuse it {cause}.",
        )
        findings.record(_unfused(operator, message, remedy, length), size)

    def wrote_out_attention(self, length: int, size: int) -> None:
        message = "This attention is written as two products and a softmax, and is not fused."
        remedy = (
            "Call F.scaled_dot_product_attention, with a bool mask or none. In transformers, pass "
            'attn_implementation="sdpa", and to nn.MultiheadAttention need_weights=False.'
        )
        findings.record(_unfused("attention", message, remedy, length), size)


def _call_flex_attention(
    stock: Stock, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> None:
    """Reports FlexAttention outside `torch.compile`, where torch writes the attention out."""
    stock(query, key, value)
    if query.device.type == "npu":
        message = "It is not fused outside torch.compile, and older torch-npu refuses it."
        remedy = "Call F.scaled_dot_product_attention, with the block mask as a bool mask."
        length = min(query.size(-2), key.size(-2))
        size = query.shape[:-1].numel() * key.size(-2) * torch.float32.itemsize
        findings.record(_unfused("flex_attention", message, remedy, length), size)


def _unfused(operator: str, message: str, remedy: str, length: int) -> Finding:
    severity: findings.Severity = "warning" if length >= _LONG_SEQUENCE else "note"
    return Finding("unfused", severity, operator, message, _QUADRATIC, remedy)


def _model_on_cpu() -> Module | None:
    """Returns the outermost running module whose weights are on the CPU, outside data loading."""
    frames: list[FrameType] = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    if any(stacks.is_in(frame, "torch.utils.data") for frame in frames):
        return None
    model = None
    for frame in frames:
        if frame.f_code.co_name == "_call_impl" and stacks.is_in(frame, Module.__module__):
            module = frame.f_locals["self"]
            weight = next(module.parameters(), None)
            if weight is None or not weight.is_cpu:
                break
            model = module
    return model
