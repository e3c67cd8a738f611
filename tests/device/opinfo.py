"""Runs PyTorch's own operator samples on the CPU and on an NPU, and compares."""

import itertools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support import overhead
from tests.support.fft import fresh_fft_plans

DEVICE = torch.device("npu:1")
SAMPLES_PER_OPERATOR = 4


def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    overhead.skip_the_search_for_a_test_case()
    return {
        op.full_name: op
        for op in op_db
        # Jiterator operators claim every device, and need CUDA.
        if torch.float32 in op.supported_dtypes("cpu") and not op.name.startswith("jiterator")
    }


def mismatch(op):
    """Why the operator differs from the CPU's, or None."""
    torch.manual_seed(0)
    differentiable = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
    samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=differentiable))
    stride = max(1, len(samples) // SAMPLES_PER_OPERATOR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for sample in itertools.islice(samples[::stride], SAMPLES_PER_OPERATOR):
            try:
                _compare(op, sample)
            except Exception as error:
                return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return None


def _compare(op, sample):
    expected, repeatable = _run_on_cpu(op, sample)
    with torch.npu.device(DEVICE), fresh_fft_plans():
        actual = _run(op, sample, DEVICE)
    if not any(isinstance(value, torch.Tensor) and value.device == DEVICE for value in actual):
        assert not any(isinstance(value, torch.Tensor) for value in actual), "ran on the CPU"
    actual = tree_map_only(torch.Tensor, torch.Tensor.cpu, actual)
    if not repeatable:
        actual, expected = (
            tree_map_only(torch.Tensor, lambda t: torch.zeros(t.shape, dtype=t.dtype), values)
            for values in (actual, expected)
        )
    torch.testing.assert_close(actual, expected, equal_nan=True)


def _run_on_cpu(op, sample):
    """Random and uninitialised results can be compared in shape and dtype only."""
    state = torch.get_rng_state()
    torch.manual_seed(1)
    unused = torch.get_rng_state()
    expected = _run(op, sample, torch.device("cpu"))
    # PyTorch wraps random operators in a function that seeds, and restores the state.
    random = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    random |= not torch.equal(unused, torch.get_rng_state())
    torch.set_rng_state(state)
    return expected, not (random or "empty" in op.name or op.name.startswith("resize"))


def _run(op, sample, device):
    """The outputs, then the gradients of the inputs."""

    def place(tensor):
        if op.name == "tensor_split" and not tensor.is_floating_point():
            return tensor  # Every device wants these indices on the CPU.
        return _same_view_on(device, tensor.detach()).requires_grad_(tensor.requires_grad)

    first, args, kwargs = tree_map_only(
        torch.Tensor, place, (sample.input, sample.args, sample.kwargs)
    )
    if "device" in kwargs or op.is_factory_function:
        kwargs["device"] = device
    result = op(first, *args, **kwargs)
    outputs = tree_leaves(result)
    inputs = _needing_gradients((first, args, kwargs))
    ends = _needing_gradients(sample.output_process_fn_grad(result)) if inputs else []
    if not ends:
        return outputs
    gradients = torch.autograd.grad(ends, inputs, list(map(_weights, ends)), allow_unused=True)
    return outputs + list(gradients)


def _same_view_on(device, tensor):
    """A copy that keeps the strides, the offset and the rest of the storage."""
    if tensor.layout != torch.strided:
        return tensor.to(device, copy=True)
    whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    copy = whole.to(device, copy=True)
    return copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def _needing_gradients(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.requires_grad]


def _weights(output):
    ramp = torch.linspace(0.5, 1.5, output.numel()).reshape(output.shape)
    return ramp.to(output.dtype).to(output.device)
