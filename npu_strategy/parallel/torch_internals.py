"""Every private name of torch's that `npu_dp` relies on. No other file in `parallel/` has one.

torch may rename or remove any of these. So each is looked up in a way that notes a missing one, and
`check`, which runs before the first step, then refuses that release of torch by name. The tests
have to notice a name whose meaning has changed. A name can leave once torch has a public one.

Each heading gives the file that defines the names below it, under
https://github.com/pytorch/pytorch/tree/v2.13.0.
"""

import inspect
import operator
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from npu_strategy import _triggers
from npu_strategy._applier import incompatible

_missing: list[str] = []


def check() -> None:
    """Raise `NPUUnavailableError` if this release of torch lacks any name in this file."""
    if _missing:
        raise incompatible("torch", f"npu_dp needs {', '.join(_missing)}, which it lacks")


def _find(path: str) -> Any:
    """Return what `module:attribute` names, or note that it is missing and return None."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        _missing.append(path.replace(":", "."))
        return None


def _reader(example: object, name: str) -> Callable[[Any], Any]:
    """Return a function that reads an attribute, which `example` is checked to have."""
    if not hasattr(example, name):
        _missing.append(f"{getattr(example, '__name__', type(example).__name__)}.{name}")
    return operator.attrgetter(name)


def _method(example: object, name: str) -> Callable[..., Any]:
    """Return a function that calls a method of its first argument. `example` must have it."""
    read = _reader(example, name)
    return lambda own, *arguments: read(own)(*arguments)


# torch/overrides.py and torch/csrc/utils/disable_torch_function.cpp: this thread's function modes.
DisableTorchFunction = _find("torch:_C.DisableTorchFunction")
mode_stack = _find("torch.overrides:_get_current_function_mode_stack")
pop_mode = _find("torch.overrides:_pop_mode")
push_mode = _find("torch.overrides:_push_mode")

# torch/csrc/autograd/init.cpp. Ctrl-C cannot interrupt these C++ guards half way.
mode_count = _find("torch:_C._len_torch_function_stack")
DisableTorchDispatch = _find("torch:_C._DisableTorchDispatch")
InferenceMode = _find("torch:_C._InferenceMode")
#: Returns the number that this thread's next autograd node will get.
next_sequence_number = _find("torch:_C._autograd._get_sequence_nr")
may_hook_saved_tensors = _find("torch:_C._autograd._saved_tensors_hooks_is_enabled")
forbid_hooks_on_saved_tensors = _find("torch:_C._autograd._saved_tensors_hooks_disable")
allow_hooks_on_saved_tensors = _find("torch:_C._autograd._saved_tensors_hooks_enable")
_set_creation_meta = _find("torch:_C._autograd._set_creation_meta")
_IN_CUSTOM_FUNCTION = _find("torch:_C._autograd.CreationMeta.IN_CUSTOM_FUNCTION")


def as_custom_functions_view(tensor: Tensor) -> Tensor:
    """Return a view that autograd guards against writes, as it does one from a custom function."""
    view = tensor.view_as(tensor)
    _set_creation_meta(view, _IN_CUSTOM_FUNCTION)
    return view


# torch/csrc/autograd/python_variable.cpp: tensors.
TensorBase = _find("torch:_C.TensorBase")
stock_data = _find("torch:_C.TensorBase.data")
stock_grad = _find("torch:_C.TensorBase.grad")
OTHER_NAME_OF_GRAD = "_grad"
make_wrapper = _find("torch:Tensor._make_wrapper_subclass")
version_of = _reader(Tensor, "_version")
get_version = _find("torch:Tensor._version.__get__")
base_of = _reader(Tensor, "_base")
tensor_hooks = _reader(Tensor, "_backward_hooks")
set_tensor_hooks = _find("torch:Tensor._backward_hooks.__set__")
hooks_after_accumulation = _reader(Tensor, "_post_accumulate_grad_hooks")
#: Tells torch that Python holds a tensor again.
fix_weakref = _method(Tensor, "_fix_weakref")

# torch/csrc/autograd/python_torch_functions_manual.cpp: the namespace that `torch._VF` reads.
VariableFunctions = _find("torch:_C._VariableFunctions")

# torch/csrc/Module.cpp and torch/csrc/utils/python_dispatch.cpp: memory.
has_storage = _find("torch:_C._has_storage")
is_alias = _find("torch:_C._is_alias_of")
forbid_data_ptr = _find("torch:_C._set_throw_on_mutable_data_ptr")
#: Exchanges what two tensor objects stand for. `torch.utils.swap_tensors` would refuse a weight to
#: which there is a weak reference, as there is to each of a recurrent layer's.
swap_contents = _find("torch:_C._swap_tensor_impl")
#: `Module.to` asks this before it assigns to a parameter's `data`.
may_assign_data = _find("torch:_has_compatible_shallow_copy_type")

# torch/nn/parameter.py: a tensor of any class that has this attribute is an `nn.Parameter`.
PARAMETER_MARK = "_is_param"

# torch/optim/optimizer.py and torch/utils/_foreach_utils.py: the classes for which optimizers and
# clipping call the functions of lists by default. DTensor adds itself to both.
FOREACH_CLASSES = (
    _find("torch.optim.optimizer:_foreach_supported_types"),
    _find("torch.utils._foreach_utils:_foreach_supported_types"),
)

# torch/csrc/DeviceAccelerator.cpp. The public function parses its argument in Python first.
set_device = _find("torch:_C._accelerator_setDeviceIndex")

# torch/csrc/Module.cpp and torch/csrc/autograd/python_engine.cpp: the running backward pass.
#: Returns a number that no other pass has, or -1 outside a pass.
current_pass = _find("torch:_C._current_graph_task_id")
#: Takes a function, which is called when the running pass ends without an error.
after_this_pass = _find("torch.autograd:Variable._execution_engine.queue_callback")

# torch/csrc/autograd/python_function.cpp and torch/autograd/function.py: nodes, custom functions.
FunctionBase = _find("torch:_C._FunctionBase")
#: Takes the class first. This C++ entry point lies below our patch of `Function.apply`.
unpatched_apply: Any = inspect.getattr_static(FunctionBase, "apply", None)
sequence_number = _method(FunctionBase, "_sequence_nr")
set_sequence_number = _method(FunctionBase, "_set_sequence_nr")
node_class_of = _reader(torch.autograd.Function, "_backward_cls")
function_class_of = _reader(_find("torch.autograd:Function._backward_cls"), "_forward_cls")

# torch/_functorch/pyfunctorch.py, torch/csrc/functorch/init.cpp and torch/autograd/forward_ad.py.
outside_transforms = _find("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
_is_batched = _find("torch:_C._functorch.is_batchedtensor")
_is_legacy_batched = _find("torch:_C._functorch.is_legacy_batchedtensor")
_are_transforms_active = _find("torch:_C._are_functorch_transforms_active")
_forward_ad_level = _reader(forward_ad, "_current_level")
_is_tracing = _find("torch:_C._is_tracing")

# torch/nn/modules/module.py. The public iterators over these dicts take five times as long.
children_of = _reader(nn.Module(), "_modules")
parameters_of = _reader(nn.Module(), "_parameters")
buffers_of = _reader(nn.Module(), "_buffers")
_compiled_call = _reader(nn.Module(), "_compiled_call_impl")
_backward_hooks = _reader(nn.Module(), "_backward_hooks")
_other_hooks = [
    _reader(nn.Module(), f"_{kind}_hooks") for kind in ("forward", "forward_pre", "backward_pre")
]
_global_hooks = [
    _find(f"torch.nn.modules.module:_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
_are_backward_hooks_full = _reader(nn.Module(), "_is_full_backward_hook")

# torch/_ops.py and torch/csrc/utils/python_dispatch.cpp: operators.
schema_of = _reader(torch.ops.aten.add.Tensor, "_schema")
operator_names = _find("torch:_C._dispatch_get_all_op_names")
#: Takes an operator's full name and a dispatch key's.
has_kernel = _find("torch:_C._dispatch_has_kernel_for_dispatch_key")
#: Returns the set of the dispatch keys that come after one.
keys_after = _find("torch:_C._dispatch_keyset_full_after")
#: The operator that `tensor.data = other` asks before it takes the memory of `other`.
can_take_data = _find("torch:ops.aten._has_compatible_shallow_copy_type")
#: A view that autograd does not know of, so that a later write to its base is no error.
unwatched_view = _find("torch:ops.aten._unsafe_view.default")

# torch_npu/csrc/distributed/Init.cpp. It is loaded with torch_npu, or not at all.
HCCL_GROUPS_MODULE = "torch_npu._C._distributed_c10d"

# torch/csrc/dynamo/init.cpp and torch/_dynamo/eval_frame.py: `torch.compile`.
_set_frame_strategy = _find("torch:_C._dynamo.eval_frame.set_code_exec_strategy")
_FrameStrategy = _find("torch:_C._dynamo.eval_frame._FrameExecStrategy")
_SKIP_FRAME = _find("torch:_C._dynamo.eval_frame._FrameAction.SKIP")

# The functions that `entry_points.py` wraps, as a module and a path. Its `Table` checks them.
#: Up to torch 2.13, `Function.apply` goes on to this class, even through a name bound earlier.
APPLY_FUNCTION = "torch.autograd.function", "_SingleLevelFunction.apply"
PUSH_SAVED_TENSOR_HOOKS = "torch._C._autograd", "_push_saved_tensors_default_hooks"
RUN_BACKWARD = "torch.autograd", "_engine_run_backward"
WILL_EXECUTE_NODE = "torch._C", "_will_engine_execute_node"
ENTER_VMAP = "torch._functorch.vmap", "_add_batch_dim"
ENTER_GRAD = "torch._functorch.eager_transforms", "_wrap_for_grad"
#: `sharding.py` wraps this one, which moves a loaded state's tensors to their weights' device.
PLACE_OPTIMIZER_STATE = "torch.optim", "Optimizer._process_value_according_to_param_policy"
#: It also wraps this one, which both `torch.jit.script` and `torch.jit.trace` call for a module.
CREATE_SCRIPT_MODULE = "torch.jit._recursive", "create_script_module"


def is_transformed() -> bool:
    """Say whether `torch.func`, forward-mode autograd or `torch.jit.trace` sees this thread."""
    return bool(_forward_ad_level(forward_ad) >= 0 or _are_transforms_active() or _is_tracing())


def is_batched(tensor: Tensor) -> bool:
    """Say whether a tensor has a hidden axis from `vmap`, which a transfer would drop."""
    return bool(_is_batched(tensor) or _is_legacy_batched(tensor))


def has_hooks(tensor: Tensor) -> bool:
    """Say whether a tensor has a hook that runs before or after its gradient is accumulated."""
    return bool(tensor_hooks(tensor) or hooks_after_accumulation(tensor))


def is_compiled(module: nn.Module) -> bool:
    """Say whether a module came from `torch.compile`, or has had its `compile` method called."""
    return "_orig_mod" in children_of(module) or _compiled_call(module) is not None


def is_hooked(module: nn.Module) -> bool:
    """Say whether a call of a module runs any hook, its own or one for all modules."""
    return any(hooks(module) for hooks in (_backward_hooks, *_other_hooks)) or any(_global_hooks)


def has_old_backward_hook(module: nn.Module) -> bool:
    """Say whether a module has a hook from the deprecated `register_backward_hook`."""
    return _are_backward_hooks_full(module) is False and bool(_backward_hooks(module))


def gradient_dtype(leaf: Tensor) -> torch.dtype | None:
    """Return the dtype of a leaf's gradient, or None for any. Torch 2.10 made it a choice."""
    return getattr(leaf, "grad_dtype", leaf.dtype)


def never_compile(function: Callable[..., Any]) -> None:
    """Keep `torch.compile` out of a function. `torch.compiler.disable` would import Dynamo."""
    _set_frame_strategy(function.__code__, _FrameStrategy(_SKIP_FRAME, _SKIP_FRAME))


def run_uncompiled_when(condition: Callable[[], object]) -> None:
    """Make compiled functions run as plain Python on any thread for which `condition()` is true.

    `torch.compiler.set_stance` would do that for every thread, and steps may overlap.
    """

    def replace_stance() -> None:
        sys.modules["torch._dynamo.eval_frame"].DynamoStance.stance = property(
            lambda own: "force_eager" if condition() else vars(own)["stance"],
            lambda own, new: vars(own).update(stance=new),
        )

    _triggers.after_import("torch._dynamo.eval_frame", replace_stance)
