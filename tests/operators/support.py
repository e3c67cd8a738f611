import torch
from torch.utils._pytree import tree_leaves, tree_map_only

NPU = torch.device("npu:1")
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def r(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).requires_grad_()


def ints(*shape, high):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(high))


def on_npu(value):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(NPU), value)


def run(function, arguments, device, dtype, rounded_to):
    """The results, and the gradients that the first gives the arguments that require one."""

    def place(tensor):
        if not tensor.is_floating_point():
            return tensor.to(device)
        placed = tensor.detach().to(rounded_to).to(dtype).to(device)
        return placed.requires_grad_(tensor.requires_grad)

    arguments = tree_map_only(torch.Tensor, place, arguments)
    results = tree_leaves(function(*arguments))
    leaves = [t for t in tree_leaves(arguments) if isinstance(t, torch.Tensor) and t.requires_grad]
    weights = r(*results[0].shape).detach().to(rounded_to).to(results[0])
    return results + list(torch.autograd.grad(results[0], leaves, weights) if leaves else ())


def assert_matches(function, formula, *arguments, dtype=torch.float32):
    """`function` on the device against `formula` on the CPU in float64, with their gradients."""
    found = run(function, arguments, NPU, dtype, dtype)
    expected = run(formula, arguments, "cpu", torch.float64, dtype)
    assert {tensor.device for tensor in found} == {NPU}
    assert found[0].dtype == dtype
    tolerance = TOLERANCES[dtype]
    found = [tensor.cpu() for tensor in found]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, check_dtype=False)
