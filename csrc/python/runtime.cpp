#include <string>

#include "cann/table.h"
#include "core/context.h"
#include "core/properties.h"
#include "python/bindings.h"

namespace npu::python {

void bind_runtime(py::module_& module) {
  module.def(
      "load",
      [](const std::string& acl, const std::string& hccl, const std::string& driver) {
        cann::load({acl, hccl, driver});
      },
      py::arg("acl"), py::arg("hccl"), py::arg("driver"), "Fill the table. Starts nothing.");
  module.def("has_function", &cann::has, py::arg("name"));
  module.def("hide_function", &cann::set_hidden, py::arg("name"), py::arg("hidden"));

  module.def("start", &core::start, WithoutGil());
  module.def("started", &core::started);
  module.def("in_bad_fork", &core::in_bad_fork);
  module.def("device_count", &core::device_count);
  module.def("follows_mask", &core::follows_mask);
  module.def("check_device", &core::check_device, py::arg("device"));
  module.def("can_access_peer", &core::can_access_peer, py::arg("device"), py::arg("peer"));

  py::class_<core::Properties>(module, "Properties")
      .def_readonly("name", &core::Properties::name)
      .def_readonly("cube_cores", &core::Properties::cube_cores)
      .def_readonly("vector_cores", &core::Properties::vector_cores)
      .def_readonly("l2_size", &core::Properties::l2_size);
  module.def("properties", &core::properties, py::arg("device"));
}

}  // namespace npu::python
