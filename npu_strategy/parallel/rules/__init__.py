"""The table that says what each torch function does with split tensors.

A function that is not here is still right: it runs on the first device. To give it a rule, add its
name to a line of the table, or add a line. docs/data-parallel.md has a worked example.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from npu_strategy import _triggers
from npu_strategy.fusion import Kernel
from npu_strategy.parallel.rules import (
    ascend,
    elementwise,
    experts,
    gradients,
    layers,
    packed,
    random,
    reductions,
    views,
    windows,
)
from npu_strategy.parallel.rules.autocast import casting_once
from npu_strategy.parallel.rules.batch_norm import batch_norm
from npu_strategy.parallel.rules.call import Kind, Rule, opened
from npu_strategy.parallel.rules.elementwise import along, pointwise, rows, samples
from npu_strategy.parallel.torch_internals import TensorBase, VariableFunctions
from npu_strategy.parallel.writes import is_in_place

# Where a line's names are looked up. The first argument must mean the same in all of them.
_TENSOR = (torch.Tensor, TensorBase)
_TORCH = (*_TENSOR, torch, VariableFunctions)
_F = (functional,)
_ANY = (*_TORCH, functional, torch.special)

PLAIN, LIGHT, HEAVY, WRAPPER = Kind.PLAIN, Kind.LIGHT, Kind.HEAVY, Kind.WRAPPER
_BINARY = "add sub mul truediv div floordiv mod pow and or xor lshift rshift"
_OPERATORS = " ".join(f"__{side}{name}__" for name in _BINARY.split() for side in ("", "r", "i"))


# torch tags these as pointwise, but they give a Python value, two results, float64, a view, or
# random numbers. `max`, `min` and `where` are pointwise in one form only, and have lines below.
_NOT_POINTWISE = "conj_physical equal float_power frexp max min positive rrelu where"


def _tagged_pointwise(namespace: Any, prefix: str = "") -> str:
    """List a namespace's functions whose ATen operator, `prefix + name`, has the tag pointwise."""
    names = []
    for name in dir(namespace):
        is_candidate = "_" not in (name[0], name[-1]) and name not in _NOT_POINTWISE.split()
        if is_candidate and (operator := getattr(torch.ops.aten, prefix + name, None)):
            forms = (getattr(operator, overload) for overload in operator.overloads())
            if any(torch.Tag.pointwise in form.tags for form in forms):
                names.append(name)
    return " ".join(names)


_OPEN = Rule(opened, Kind.OPEN)

# A line has a rule, the namespaces to look in, and names. A pointwise name also stands for its
# in-place form. `.name` reads an attribute, and `.name=` sets it.
_TABLE: list[tuple[Rule, tuple[Any, ...], str]] = [
    (Rule(pointwise, LIGHT), _ANY, _tagged_pointwise(VariableFunctions)),
    (Rule(pointwise, LIGHT), (torch.special,), _tagged_pointwise(torch.special, "special_")),
    # These lack the tag: operators, aliases, and activations, of which older releases tag few.
    (
        Rule(pointwise, LIGHT),
        _ANY,
        f"""{_OPERATORS} __invert__ __neg__ __abs__ absolute celu complex copy divide elu expit fill
        floor_divide gelu greater hardshrink hardsigmoid hardswish hardtanh isclose isfinite
        leaky_relu less logsigmoid mish multiply negative polar relu6 selu silu softplus softshrink
        softsign subtract tanhshrink threshold zero full_like ones_like zeros_like""",
    ),
    (Rule(pointwise, LIGHT, is_verified=False), _TORCH, "empty_like"),
    (Rule(pointwise, LIGHT), _TENSOR, "__eq__ __ne__"),
    (Rule(random.dropout), _ANY, "dropout dropout_ dropout1d dropout2d dropout3d"),
    (
        Rule(random.noise),
        _TORCH,
        "bernoulli_ exponential_ normal_ uniform_ rand_like randn_like randint_like",
    ),
    (Rule(elementwise.where, LIGHT), _TORCH, "where"),
    (
        Rule(elementwise.cast),
        _TENSOR,
        "to type type_as cpu npu bfloat16 bool byte char double float half int long short",
    ),
    (Rule(elementwise.new_tensor), _TENSOR, "new_full new_tensor"),
    (Rule(elementwise.new_tensor, is_verified=False), _TENSOR, "new"),
    (Rule(elementwise.new_filled), _TENSOR, "new_ones new_zeros"),
    (Rule(elementwise.new_filled, is_verified=False), _TENSOR, "new_empty"),
    (Rule(elementwise.concatenate), _TORCH, "cat concat concatenate"),
    (Rule(partial(elementwise.concatenate, stacks=True)), _TORCH, "stack"),
    (Rule(elementwise.repeat), _TORCH, "repeat tile"),
    (Rule(elementwise.repeat_interleave), _TORCH, "repeat_interleave"),
    # Along an axis
    (
        Rule(along()),
        _ANY,
        """softmax log_softmax softmin cumsum cumprod logcumsumexp logsumexp prod argmax argmin
        count_nonzero gather scatter scatter_ scatter_add scatter_add_ var_mean std_mean""",
    ),
    (Rule(along(default=-1)), _ANY, "sort argsort glu"),
    (Rule(along("input k dim", -1)), _TORCH, "topk"),
    # The transforms have no rule, because torch_npu gives every device the first one's tables:
    # https://github.com/Ascend/op-plugin/tree/517f2e7d, in FFTCommonOpApi.cpp. They can have one
    # once the key of that cache has the device.
    (Rule(along()), (torch.fft,), "fftshift ifftshift"),
    (Rule(along(others="copied")), _TORCH, "index_select"),
    (Rule(along("x1 x2 dim", 1, others="broadcast")), _F, "cosine_similarity"),
    (Rule(along("input shifts dims")), _TORCH, "roll"),
    (Rule(packed.masked_scatter), _TORCH, "masked_scatter masked_scatter_"),
    (Rule(elementwise.flip), _TORCH, "flip"),
    (Rule(elementwise.searchsorted), (torch,), "searchsorted"),
    (Rule(elementwise.matrices), (torch.linalg,), "solve_triangular"),
    # Reductions and losses
    (Rule(reductions.total), _TORCH, "sum"),
    (Rule(reductions.mean), _TORCH, "mean"),
    (Rule(reductions.any_), _TORCH, "any"),
    (Rule(reductions.all_), _TORCH, "all"),
    (Rule(reductions.amax), _TORCH, "amax"),
    (Rule(reductions.amin), _TORCH, "amin"),
    (Rule(reductions.extreme(reductions.amax)), _TORCH, "max"),
    (Rule(reductions.extreme(reductions.amin)), _TORCH, "min"),
    (Rule(reductions.var), _TORCH, "var"),
    (Rule(reductions.std), _TORCH, "std"),
    (Rule(reductions.vector_norm), (torch.linalg,), "vector_norm"),
    (
        Rule(reductions.pointwise_loss),
        _F,
        "huber_loss l1_loss mse_loss poisson_nll_loss smooth_l1_loss soft_margin_loss",
    ),
    (Rule(partial(reductions.pointwise_loss, mean="batchmean")), _F, "kl_div"),
    (
        Rule(partial(reductions.pointwise_loss, takes_weight=True)),
        _F,
        "binary_cross_entropy binary_cross_entropy_with_logits",
    ),
    (Rule(reductions.class_loss), _F, "cross_entropy nll_loss"),
    (Rule(reductions.ctc_loss), _F, "ctc_loss"),
    # Layers
    (Rule(casting_once(layers.linear), HEAVY), _F, "linear"),
    (Rule(casting_once(rows(2)), HEAVY), _F, "conv1d conv_transpose1d"),
    (Rule(casting_once(rows(3)), HEAVY), _F, "conv2d conv_transpose2d"),
    (Rule(casting_once(rows(4)), HEAVY), _F, "conv3d conv_transpose3d"),
    (Rule(casting_once(layers.matmul), HEAVY), _TORCH, "mm bmm"),
    (
        Rule(casting_once(partial(layers.matmul, broadcasts=True)), HEAVY),
        _TORCH,
        "matmul __matmul__",
    ),
    (Rule(casting_once(partial(layers.matmul, has_bias=True)), HEAVY), _TORCH, "addmm baddbmm"),
    (Rule(layers.einsum, HEAVY), (torch,), "einsum"),
    (Rule(random.attention, HEAVY), _F, "scaled_dot_product_attention"),
    (Rule(random.multi_head_attention, HEAVY), _F, "multi_head_attention_forward"),
    (Rule(layers.embedding, HEAVY), _F, "embedding"),
    (Rule(random.recurrent, HEAVY), _TORCH, "lstm gru rnn_tanh rnn_relu"),
    (Rule(layers.recurrent_cell, HEAVY), _TORCH, "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"),
    (Rule(experts.own_tokens, HEAVY), (experts,), "for_each_token"),
    (Rule(experts.grouped_mm, HEAVY), (torch,), "_grouped_mm"),
    (Rule(layers.fused_kernel), (Kernel,), "__call__"),
    (Rule(batch_norm), _F, "batch_norm"),
    (Rule(layers.instance_norm), _F, "instance_norm"),
    (Rule(layers.grid_sample), _F, "grid_sample"),
    (Rule(layers.one_hot), _F, "one_hot"),
    (Rule(rows(layers.normalised_axes), LIGHT), _F, "layer_norm rms_norm"),
    (Rule(rows(layers.padded_axes), LIGHT), _F, "pad"),
    (Rule(samples, LIGHT), (torch,), "group_norm prelu"),
    (Rule(samples, LIGHT), _F, "interpolate local_response_norm"),
    (Rule(rows(2)), _ANY, "tril tril_ triu triu_ fold"),
    (Rule(rows(3)), _F, "unfold pixel_shuffle pixel_unshuffle"),
    *(
        (
            Rule(rows(n)),
            _F,
            f"""avg_pool{n}d max_pool{n}d max_pool{n}d_with_indices adaptive_avg_pool{n}d
            adaptive_max_pool{n}d adaptive_max_pool{n}d_with_indices""",
        )
        for n in (1, 2, 3)
    ),
    (_OPEN, _F, "group_norm normalize gumbel_softmax"),
    (_OPEN, (torch, torch.Tensor), "norm"),
    # Views
    (
        Rule(views.reshape),
        _TORCH,
        "view reshape flatten unflatten squeeze unsqueeze ravel contiguous",
    ),
    (Rule(partial(views.shaped_like, method="view")), _TENSOR, "view_as"),
    (Rule(partial(views.shaped_like, method="reshape")), _TENSOR, "reshape_as"),
    (Rule(partial(views.shaped_like, method="expand")), _TENSOR, "expand_as"),
    (Rule(views.permute), _TORCH, "transpose permute t movedim moveaxis swapaxes swapdims .T .mT"),
    (Rule(views.adjoint), _TORCH, ".H .mH"),
    (Rule(views.expand), _TORCH, "expand broadcast_to"),
    (Rule(views.broadcast_tensors), (torch,), "broadcast_tensors"),
    (Rule(views.reinterpret), _TORCH, "view_as_complex view_as_real"),
    (Rule(views.select), _TORCH, "select unbind"),
    (Rule(views.narrow), _TORCH, "narrow"),
    (Rule(views.split), _TORCH, "split split_with_sizes chunk tensor_split"),
    (Rule(windows.unfold), _TENSOR, "unfold"),
    (Rule(windows.as_strided), _TORCH, "as_strided"),
    (Rule(views.getitem), _TENSOR, "__getitem__"),
    (Rule(views.setitem), _TENSOR, "__setitem__"),
    (Rule(views.detach), _TORCH, "detach"),
    (Rule(views.data), _TENSOR, ".data"),
    # The wrapper itself
    (
        Rule(gradients.metadata, is_verified=False),
        _TORCH,
        """size dim numel stride storage_offset is_contiguous __len__ element_size get_device
        is_floating_point is_complex is_signed is_conj is_neg is_inference result_type
        _is_zerotensor .shape .ndim .dtype .device .layout .itemsize .nbytes .is_cpu .is_cuda
        .is_xpu .is_mps .is_xla .is_meta .is_sparse .is_sparse_csr .is_nested .is_quantized
        .is_mkldnn""",
    ),
    (Rule(gradients.ask_source, WRAPPER), _TENSOR, ".requires_grad .is_leaf .retains_grad"),
    (Rule(gradients.requires_grad_, WRAPPER), _TENSOR, "requires_grad_"),
    (Rule(partial(gradients.requires_grad_, is_setter=True), WRAPPER), _TENSOR, ".requires_grad="),
    (Rule(gradients.get_grad, WRAPPER), _TENSOR, ".grad"),
    (Rule(gradients.set_grad, WRAPPER), _TENSOR, ".grad="),
    (Rule(gradients.grad_fn, WRAPPER), _TENSOR, ".grad_fn"),
    (Rule(gradients.retain_grad, WRAPPER), _TENSOR, "retain_grad"),
    (Rule(gradients.register_hook, WRAPPER), _TENSOR, "register_hook"),
    (_OPEN, (torch.Tensor, torch.autograd), "backward grad"),
]


def _entries() -> Iterator[tuple[Any, Rule]]:
    """Yield each function that the table names, in each namespace that has it, with its rule."""
    for rule, namespaces, names in _TABLE:
        for name in names.split():
            if name.startswith("."):
                attribute = getattr(torch.Tensor, name.strip(".="))
                yield attribute.__set__ if name.endswith("=") else attribute.__get__, rule
                continue
            for spelling in (name, f"{name}_")[: 1 + (rule.apply is pointwise)]:
                own = replace(rule, is_in_place=is_in_place(spelling))
                for namespace in namespaces:
                    if callable(func := getattr(namespace, spelling, None)):
                        yield func, own


RULES: dict[Any, Rule] = dict(_entries()) | ascend.rules()
# Ascend's operators exist only once there is a device.
_triggers.on_attach.append(lambda: RULES.update(ascend.rules()))
