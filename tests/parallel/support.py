import copy
from collections import Counter

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from npu_strategy import DataParallel
from npu_strategy.parallel import entry_points
from npu_strategy.parallel.placement import Placement
from npu_strategy.parallel.split import Split, wrap
from npu_strategy.parallel.step import Step
from npu_strategy.parallel.transfers import Cut, scatter

DEVICES = (0, 1, 2, 3)
FIRST = torch.device("npu:0")


class Lambda(nn.Module):
    """Two linear layers, and `function(self, *args)` for a forward."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.head = nn.Linear(4, 3), nn.Linear(3, 3)
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def new_step(batch=None, kind=Step):
    entry_points.install()
    return kind(Placement(DEVICES), batch)


def split(tensor, axis, sizes, blocks=1):
    cut = Cut(DEVICES, axis, tuple(sizes), blocks)
    return wrap([piece.clone() for piece in scatter(tensor.contiguous(), cut)], cut)


def cuts(length):
    """Sizes and blocks: as even as can be, lopsided with the first device idle, and two blocks."""
    yield [length // 4 + (rank < length % 4) for rank in range(4)], 1
    yield [0, length - 1, 0, 1], 1
    if length % 2 == 0 and length >= 4:
        yield [1, 0, length // 2 - 1, 0], 2


def devices_of(tensor):
    """Where the data lie."""
    pieces = tensor.pieces if type(tensor) is Split else [tensor]
    return [piece.device.index for piece in pieces]


def on_cpu(value):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), value)


def results_and_gradients(model, *inputs):
    output = model(*inputs)
    roots = [t for t in tree_leaves(output) if isinstance(t, torch.Tensor) and t.requires_grad]
    if roots:
        sum(
            (t * torch.linspace(1, 2, t.numel()).view(t.shape).to(t)).sum() for t in roots
        ).backward()
    return on_cpu([output, [p.grad for p in model.parameters()], list(model.state_dict().values())])


def assert_matches_cpu(model, *inputs, devices=DEVICES, tolerance=1e-5, **options):
    """Outputs, gradients and final weights. Returns the wrapped model."""
    parallel = DataParallel(copy.deepcopy(model), devices, **options)
    found = results_and_gradients(parallel, *copy.deepcopy(inputs))
    assert {p.device for p in parallel.parameters()} <= {torch.device("npu", devices[0])}
    expected = results_and_gradients(model, *inputs)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=10 * tolerance, equal_nan=True)
    return parallel


def _flops_of(operator, args, kwargs, output):
    name, aten = operator.__name__, torch.ops.aten
    if "grouped_mm" in name:
        return 2 * args[0].numel() * args[1].shape[-1]
    if name == "npu_grouped_matmul":
        return 2 * args[0][0].numel() * args[1][0].shape[-1]
    if "attention" in name and args[0].ndim == 4:
        is_backward = "backward" in name
        query, key = args[1:3] if is_backward else args[:2]
        return (10 if is_backward or "grad" in name else 4) * query.numel() * key.shape[-2]
    if operator in flop_registry:
        return flop_registry[operator](*args, **kwargs, out_val=output)
    # A device's own convolutions have other names, and their backward has no bias among its inputs.
    if name.startswith("convolution_backward"):
        return flop_registry[aten.convolution_backward](*args[:3], None, *args[3:], out_val=output)
    if name.startswith("convolution"):
        return flop_registry[aten.convolution](*args, out_val=output)
    return 0


class Flops(TorchDispatchMode):
    """Counts the operations of products, convolutions and attention on each device."""

    def __init__(self):
        super().__init__()
        self.by_device = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        if flops := _flops_of(func._overloadpacket, args, kwargs or {}, output):
            self.by_device[tree_leaves(args)[0].device.index] += flops
        return output

    def shares(self):
        return [self.by_device[index] / self.by_device.total() for index in DEVICES]


def fused_sgd(weight, gradient, lr):
    """Call a fused optimizer's operator by itself. It changes no version counter."""
    options = {"weight_decay": 0, "momentum": 0, "lr": lr, "dampening": 0}
    flags = {"nesterov": False, "maximize": False, "is_first_step": False}
    with torch.no_grad():
        torch._fused_sgd_([weight], [gradient], [], **options, **flags)
