"""Lets each device run a transformers layer of experts on its own tokens.

transformers computes every such layer in one of a few functions, which it looks up at each call:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/integrations/moe.py
In a step, we hand it one that goes through `for_each_token`. That is right only if the layer treats
each token alone, so any layer with code that we do not know takes the ordinary rules.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from npu_strategy._applier import Patch, Stock, Table
from npu_strategy.parallel import torch_internals
from npu_strategy.parallel.rules.experts import for_each_token
from npu_strategy.parallel.step import active

_MODULE = "transformers.integrations.moe"
_IMPLEMENTATIONS = [f"{name}_experts_forward" for name in ("auto", "batched_mm", "grouped_mm")]
# The layer's methods that those functions call between their products.
_STEPS = ("_apply_gate", "_apply_post_expert_norm")
# The activations that transformers takes from torch. It defines the others itself.
_ACTIVATIONS = (nn.GELU, nn.LeakyReLU, nn.PReLU, nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.SiLU, nn.Tanh)
_FUNCTIONS = (functional.gelu, functional.relu, functional.silu)


def _choose(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Look up an implementation, and wrap it if it is one of those that transformers ships."""
    function, module = stock(*args, **kwargs), sys.modules[_MODULE]
    is_known = any(function is getattr(module, name, None) for name in _IMPLEMENTATIONS)
    return partial(_run, function) if is_known else function


def _run(function: Callable[..., Tensor], experts: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call one of transformers' implementations, on each device's own tokens if that is right."""
    parts = {name: part for name, part in experts.named_children() if name != "parametrizations"}
    # The arguments that we know are the tokens, their chosen experts and those experts' shares.
    is_known = len(args) == 3 and not kwargs and _has_known_steps(experts)
    if not (is_known and all(map(_is_known_part, parts.values()))):
        return function(experts, *args, **kwargs)
    parts[""] = experts
    tensors = {(key, name): t for key, part in parts.items() for name, t in _tensors_of(part)}

    def layer(tokens: Tensor, routing: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        twins = {key: _twin_of(part) for key, part in parts.items()}
        for (key, name), weight in zip(tensors, weights, strict=True):
            vars(twins[key])[name] = weight
        twin = twins.pop("")
        vars(twin).update(twins)
        return function(twin, tokens, *routing)

    return for_each_token(args[0], args[1:], [*tensors.values()], layer)


def _is_from_transformers(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("transformers.")


def _has_known_steps(experts: nn.Module) -> bool:
    """Say whether all the code that runs between the layer's products is transformers' own."""
    steps = [getattr(experts, name) for name in _STEPS if hasattr(experts, name)]
    # An activation that is no module would be in `vars`, and so would a replaced method.
    is_replaced = any(name in vars(experts) for name in _STEPS)
    is_replaced |= vars(experts).get("act_fn", functional.silu) not in _FUNCTIONS
    return not is_replaced and all(map(_is_from_transformers, steps))


def _is_known_part(part: nn.Module) -> bool:
    """Say whether a submodule is a stock activation or norm. A hook would see only a piece."""
    is_stock = type(part) in _ACTIVATIONS or _is_from_transformers(part.forward)
    is_changed = "forward" in vars(part) or torch_internals.is_hooked(part)
    return is_stock and not is_changed and not any(True for _ in part.children())


def _tensors_of(module: nn.Module) -> list[tuple[str, Tensor]]:
    """List a module's own tensors. One that is parametrized, as by PEFT's LoRA, is computed now."""
    parameters, buffers = torch_internals.parameters_of(module), torch_internals.buffers_of(module)
    names = [*parameters, *buffers, *vars(module), *getattr(module, "parametrizations", ())]
    return [(name, value) for name in names if isinstance(value := getattr(module, name), Tensor)]


def _twin_of(module: nn.Module) -> Any:
    """Make a shallow copy of a module, in whose `vars` a tensor hides the parameter of its name.

    The module itself is never changed, so Ctrl-C cannot leave it with another device's weights.
    """
    twin: Any = object.__new__(parametrize.type_before_parametrizations(module))
    vars(twin).update(vars(module))
    return twin


# If another release of transformers does not fit, the patch is left out, which costs only time.
TABLE = Table(
    "transformers",
    [Patch(_MODULE, "ExpertsInterface.get_interface", _choose)],
    when=lambda: not torch.compiler.is_compiling() and active() is not None,
)
