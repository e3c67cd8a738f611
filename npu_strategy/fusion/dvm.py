"""The `dvm` executor: replays the graph into torch_npu's DVM. It has never run on an NPU."""

import importlib
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_strategy.errors import NPUUnavailableError
from npu_strategy.fusion.call import Call
from npu_strategy.fusion.graph import REDUCTIONS, UNKNOWN, Graph, Number, Scalar, dtype_name
from npu_strategy.fusion.reference import deliver

# DVM keeps a shape in an array of this length, and does not check it.
_MAX_RANK = 8
# Abramowitz and Stegun 7.1.26, whose absolute error is below 1.5e-7.
_ERF_SCALE = 0.3275911
_ERF_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


class DvmExecutor:
    def __init__(self, graph: Graph) -> None:
        for index in graph.live_nodes():
            node, rank = graph.nodes[index], len(graph.shapes[index])
            if rank > _MAX_RANK:
                raise ValueError(
                    f"{graph.name}: DVM takes at most {_MAX_RANK} dimensions, and {node.op} has "
                    f"{rank}. Merge dimensions, or use executor='torch'."
                )
            if node.op == "matmul" and node.dtype is torch.float32:
                raise TypeError(
                    f"{graph.name}: DVM's matmul takes float16 or bfloat16, not float32. "
                    "Cast its operands, or use executor='torch'."
                )
        self._graph = graph
        self._lock = threading.Lock()
        self._translation: Translation | None = None

    def __call__(self, call: Call) -> Sequence[Tensor]:
        with self._lock:  # a static DVM kernel keeps each launch's addresses in itself
            self._translation = self._translation or Translation(self._graph, import_dvm())
            arguments = [fetch(call) for fetch in self._translation.arguments]
            with torch.get_device_module(call.device).device(call.device):
                results = self._translation.kernel(*arguments)
        return deliver(results if isinstance(results, tuple) else [results], call)


def import_dvm() -> Any:
    """Importing it patches Inductor, so nothing does until a `dvm` kernel is called."""
    try:
        return importlib.import_module("torch_npu._inductor.dvm")
    except ImportError as error:
        raise NPUUnavailableError(
            f"executor='dvm' needs a torch-npu that has DVM, such as 2.13.0 ({error}). "
            "Install one, or use executor='torch'."
        ) from error


class Translation:
    """A DVM kernel, and how to get each of its arguments from a call."""

    def __init__(self, graph: Graph, dvm: Any) -> None:
        self._graph, self._dvm = graph, dvm
        self._values: dict[int, Any] = {}
        self.arguments: list[Callable[[Call], Tensor | Number]] = []
        # Only DVM's dynamic kernels take scalars.
        dynamic = graph.dynamic or any(isinstance(p, Scalar) for p in graph.parameters)

        def builder(k: Any) -> None:
            self._k = k
            self._replay()

        builder.__name__ = graph.name
        self.kernel = dvm.kernel(ktype=graph.ktype, dyn_shape=dynamic)(builder)

    def _replay(self) -> None:
        graph = self._graph
        for index in graph.live_nodes():
            if graph.nodes[index].op != "full":
                self._values[index] = self._translate(index)
            if index in graph.speculated and graph.ktype == "spec":
                self._k.spec_next()
        for index in graph.outputs:
            self._k.store(self._tensor(index), self._dtype(graph.nodes[index].dtype))
        if graph.profiler_names:
            self._k.set_kernel_info(*graph.profiler_names)

    def _translate(self, index: int) -> Any:
        # No keywords: DVM's bfloat16 wrappers reject them.
        k, node = self._k, self._graph.nodes[index]
        if node.op == "load":
            self.arguments.append(lambda call: call.arguments[node.position].contiguous())
            return k.load(list(self._graph.shapes[index]), self._dtype(node.dtype))
        if len(node.inputs) == 2 and node.op not in ("matmul", "concat"):
            return getattr(k, node.op)(*self._binary_operands(*node.inputs))
        inputs = [self._tensor(source) for source in node.inputs]
        match node.op:
            case "cast":
                return k.cast(*inputs, self._dtype(node.dtype))
            case "broadcast" | "reshape":
                return getattr(k, node.op)(*inputs, self._sizes(index))
            case "permute":
                return k.permute(*inputs, list(node.dims))
            case "narrow" | "slice_dim":
                return k.slice_dim(*inputs, node.dims[0], *self._bounds(index))
            case "concat":
                return k.concat(inputs, node.dims[0])
            case "matmul":
                return k.matmul(*inputs, *node.transposed)
            case "neg":
                return k.mul(*inputs, -1)
            case "rsqrt" | "sigmoid" | "tanh" | "erf" | "mean":
                if node.dtype is torch.float32:
                    return self._compose(index, *inputs)
                wide = self._compose(index, k.cast(*inputs, self._dvm.float32))
                return k.cast(wide, self._dtype(node.dtype))
            case op if op in REDUCTIONS:
                return getattr(k, op)(*inputs, list(node.dims), node.keepdims)
            case op:
                return getattr(k, op)(*inputs)

    def _compose(self, index: int, x: Any) -> Any:
        """The operators that DVM lacks, on float32."""
        k, node = self._k, self._graph.nodes[index]
        if node.op == "rsqrt":
            return k.reciprocal(k.sqrt(x))
        if node.op == "sigmoid":
            return k.reciprocal(k.add(k.exp(k.mul(x, -1.0)), 1.0))
        if node.op == "tanh":
            return k.sub(1.0, k.div(2.0, k.add(k.exp(k.mul(x, 2.0)), 1.0)))
        if node.op == "mean":
            return k.div(k.sum(x, list(node.dims), node.keepdims), self._count(index))
        t = k.reciprocal(k.add(k.mul(k.abs(x), _ERF_SCALE), 1.0))
        series = k.mul(t, _ERF_SERIES[0])
        for coefficient in _ERF_SERIES[1:]:
            series = k.mul(k.add(series, coefficient), t)
        tail = k.mul(series, k.exp(k.mul(k.mul(x, x), -1.0)))
        return k.select(k.less(x, 0.0), k.sub(tail, 1.0), k.sub(1.0, tail))

    def _binary_operands(self, a: int, b: int) -> tuple[Any, Any]:
        """One side may be a plain number."""
        is_number = [
            self._graph.nodes[i].op == "full" and not self._graph.shapes[i] for i in (a, b)
        ]
        if is_number[1]:
            return self._tensor(a), self._number(b)
        return self._number(a) if is_number[0] else self._tensor(a), self._tensor(b)

    def _tensor(self, index: int) -> Any:
        if index not in self._values:
            dtype = self._dtype(self._graph.nodes[index].dtype)
            self._values[index] = self._k.full(self._number(index), self._sizes(index), dtype)
        return self._values[index]

    def _number(self, index: int) -> Any:
        node = self._graph.nodes[index]
        if not isinstance(node.number, Scalar):
            return node.number
        dtype = torch.float32 if node.dtype.is_floating_point else torch.int64
        return self._scalar(dtype, lambda call: call.number(node))

    def _sizes(self, index: int) -> list[Any]:
        def size(axis: int, known: int) -> Any:
            if known != UNKNOWN:
                return known
            return self._scalar(torch.int64, lambda call: call.shapes[index][axis])

        return [size(axis, known) for axis, known in enumerate(self._graph.shapes[index])]

    def _count(self, index: int) -> Any:
        node = self._graph.nodes[index]
        (source,) = node.inputs
        sizes = [self._graph.shapes[source][axis] for axis in node.dims]
        if UNKNOWN not in sizes:
            return float(math.prod(sizes))
        return self._scalar(
            torch.float32, lambda call: float(math.prod(call.shapes[source][d] for d in node.dims))
        )

    def _bounds(self, index: int) -> tuple[Any, Any]:
        node, shapes = self._graph.nodes[index], self._graph.shapes
        (source,), (axis,), (start, _) = node.inputs, node.dims, node.sizes
        if isinstance(start, int) and shapes[index][axis] != UNKNOWN:
            first = start + shapes[source][axis] if start < 0 else start
            return first, first + shapes[index][axis]

        def begin(call: Call) -> int:
            return call.size(start) + (call.shapes[source][axis] if call.size(start) < 0 else 0)

        return (
            self._scalar(torch.int64, begin),
            self._scalar(torch.int64, lambda call: begin(call) + call.shapes[index][axis]),
        )

    def _scalar(self, dtype: torch.dtype, fetch: Callable[[Call], Number]) -> Any:
        self.arguments.append(fetch)
        return self._k.scalar(self._dtype(dtype))

    def _dtype(self, dtype: torch.dtype) -> Any:
        return getattr(self._dvm, "bool_" if dtype is torch.bool else dtype_name(dtype))
