// Bindings convert and document. They hold no logic.
#pragma once

#include <pybind11/pybind11.h>

namespace npu::python {

namespace py = pybind11;

// For every call that may wait, or take a lock that a waiting thread holds.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_runtime(py::module_& module);
void bind_memory(py::module_& module);

}  // namespace npu::python
