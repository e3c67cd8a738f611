#include "cann/error.h"
#include "python/bindings.h"

PYBIND11_MODULE(_C, module) {
  module.doc() = "The native backend. Private: use it through npu_strategy's Python modules.";
  pybind11::register_exception<npu::cann::Error>(module, "CannError", PyExc_RuntimeError);
  npu::python::bind_runtime(module);
  npu::python::bind_ipc(module);
  npu::python::bind_memory(module);
  npu::python::bind_comm(module);
  npu::python::bind_events(module);
  npu::python::bind_snapshots(module);
}
