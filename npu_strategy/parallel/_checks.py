"""Looks for the common ways in which a model that runs without an error in shards is wrong."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from npu_strategy.parallel._notices import Notices
from npu_strategy.parallel._reduction import inputs_of, operation_of
from npu_strategy.parallel._replica import Replica, Survey
from npu_strategy.parallel._tree import leaves, same_values

_PAIRWISE = ("Mm", "Bmm", "Matmul", "Cdist", "EuclideanDist")
_LAYERS = ("Addmm", "Linear", "Convolution", "Embedding", "Relu", "Gelu", "Silu", "Tanh")


def _upstream(nodes: Iterable[Any]) -> Iterator[Any]:
    """The nodes of one replica's graph that lead to `nodes`."""
    waiting, seen = list(nodes), set()
    while waiting:
        node = waiting.pop()
        if node not in seen and operation_of(node) != "_Arrive":
            seen.add(node)
            yield node
            waiting.extend(inputs_of(node))


def check_for_pairs_of_samples(output: Any, samples: int, notices: Notices) -> None:
    """A contrastive loss multiplies two activations into a matrix of samples by samples."""
    squares = [(*lead, side, side) for side in (samples, 2 * samples) for lead in ((), (1,))]
    nodes = [leaf.grad_fn for leaf in leaves(output) if getattr(leaf, "grad_fn", None)]
    for node in _upstream(nodes):
        if operation_of(node) not in _PAIRWISE or len(inputs_of(node)) != 2:
            continue
        shape = tuple(node._input_metadata[0].shape)
        if shape in squares and (len(shape) == 2 or samples > 1):
            sides = (map(operation_of, _upstream([side])) for side in inputs_of(node))
            if all(any(name in _LAYERS for name in side) for side in sides):
                notices.warn(
                    "The model seems to compare samples with each other, as a contrastive loss"
                    " does, and each replica sees only its own. Use `npu_dp_forward`, and compare"
                    " them outside the modules that it splits."
                )
                return


def watch_time_first_layers(replica: Replica, samples: int, notices: Notices) -> None:
    def check(layer: nn.Module, args: Sequence[Any], *, name: str) -> None:
        shape: Sequence[int] = getattr(args[0], "shape", ()) if args else ()
        if len(shape) == 3 and shape[0] == samples != shape[1]:
            notices.warn(
                f"{name} has `batch_first=False`, and its input was split along dimension 0, which"
                " is time. Pass `split_batch=` to split the samples, or use `batch_first=True`."
            )

    for module in replica.modules:
        if isinstance(module, nn.RNNBase | nn.MultiheadAttention) and not module.batch_first:
            module._forward_pre_hooks[-1] = partial(check, name=type(module).__name__)


def stop_watching(replica: Replica) -> None:
    for module in replica.modules:
        module._forward_pre_hooks.pop(-1, None)


def check_weights_agree(
    survey: Survey, replicas: Sequence[Replica], versions: Sequence[int], notices: Notices
) -> None:
    """Only the first replica's changes to buffers and parameters last."""
    changed = {
        id(parameter)
        for parameter, version in zip(survey.parameters, versions, strict=True)
        if version_of(parameter) != version
    }
    for index, module in enumerate(survey.modules):
        if isinstance(module, nn.modules.batchnorm._BatchNorm):  # It has its own notice.
            continue
        names = [*module._buffers, *(n for n, p in module._parameters.items() if id(p) in changed)]
        for name in names:
            first, *others = (getattr(replica.modules[index], name, None) for replica in replicas)
            if isinstance(first, Tensor) and not all(_agree(first, other) for other in others):
                notices.warn(
                    f"The replicas each change `{type(module).__name__}.{name}`, and only the first"
                    " one's change is kept. To update it from the whole batch, do so in a hook, or"
                    " outside the modules that `npu_dp_forward` splits."
                )


def _agree(first: Tensor, other: Any) -> bool:
    if not isinstance(other, Tensor) or first.shape != other.shape:
        return False
    if first.is_floating_point():  # Devices need not round alike.
        return torch.allclose(first.cpu(), other.cpu(), equal_nan=True)
    return same_values(first, other)


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
