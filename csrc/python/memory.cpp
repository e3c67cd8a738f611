#include "core/memory/memory.h"

#include "python/bindings.h"

namespace npu::python {

void bind_memory(py::module_& module) {
  module.def("set_memory_limit", &core::memory::set_limit, py::arg("device"), py::arg("bytes"),
             WithoutGil());
}

}  // namespace npu::python
