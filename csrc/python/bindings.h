// Bindings convert and document. They hold no logic.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstddef>
#include <cstdint>

namespace npu::python {

namespace py = pybind11;

// For every call that may wait, or take a lock that a waiting thread holds.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// Addresses and handles cross as integers.
inline std::byte* pointer(uintptr_t number) {
  return reinterpret_cast<std::byte*>(number);  // NOLINT(performance-no-int-to-ptr)
}

inline uintptr_t number(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

void bind_runtime(py::module_& module);
void bind_ipc(py::module_& module);
void bind_memory(py::module_& module);
void bind_comm(py::module_& module);
void bind_events(py::module_& module);
void bind_snapshots(py::module_& module);

}  // namespace npu::python
