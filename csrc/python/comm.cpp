#include <algorithm>

#include "core/comm/batch.h"
#include "core/comm/communicators.h"
#include "python/bindings.h"

namespace npu::python {
namespace {

using core::comm::Address;
using core::comm::Batch;
using Numbers = std::vector<uintptr_t>;

template <typename Pointer = Address>
std::vector<Pointer> pointers(const Numbers& numbers) {
  std::vector<Pointer> result(numbers.size());
  std::ranges::transform(numbers, result.begin(), pointer);
  return result;
}

void bind_batch(py::module_& module) {
  py::class_<Batch>(module, "Batch", "Transfers that are launched together.")
      .def(py::init<std::vector<int>, size_t>())
      .def("zero",
           [](Batch& batch, size_t place, uintptr_t to, size_t bytes) {
             batch.add(core::comm::LocalCopy{place, pointer(to), nullptr, bytes});
           })
      .def("pack",
           [](Batch& batch, size_t place, uintptr_t base, const std::vector<size_t>& offsets,
              const std::vector<size_t>& sizes,
              const std::vector<std::optional<uintptr_t>>& sources) {
             std::vector<std::optional<Address>> addresses(sources.size());
             std::ranges::transform(sources, addresses.begin(), [](const auto& source) {
               return source ? std::optional(pointer(*source)) : std::nullopt;
             });
             batch.pack(place, pointer(base), offsets, sizes, addresses);
           })
      .def("transfer",
           [](Batch& batch, size_t source, uintptr_t from, size_t target, uintptr_t to,
              size_t bytes) {
             batch.add(core::comm::Transfer{source, pointer(from), target, pointer(to), bytes});
           })
      .def("broadcast",
           [](Batch& batch, size_t root, const Numbers& buffers, size_t bytes) {
             batch.add(core::comm::Broadcast{root, pointers(buffers), bytes});
           })
      .def("scatter",
           [](Batch& batch, size_t root, uintptr_t from, const Numbers& pieces, size_t bytes) {
             batch.add(core::comm::Scatter{root, pointer(from), pointers(pieces), bytes});
           })
      .def("sum",
           [](Batch& batch, size_t root, const Numbers& inputs, const Numbers& outputs,
              size_t bytes, cann::DataType type) {
             batch.add(core::comm::Sum{root, pointers(inputs), pointers(outputs), bytes, type});
           })
      .def("all_gather",
           [](Batch& batch, const Numbers& inputs, const Numbers& outputs, size_t bytes) {
             batch.add(core::comm::AllGather{pointers(inputs), pointers(outputs), bytes});
           })
      .def("reduce_scatter",
           [](Batch& batch, const Numbers& inputs, const Numbers& outputs, size_t bytes,
              cann::DataType type) {
             batch.add(core::comm::ReduceScatter{pointers(inputs), pointers(outputs), bytes, type});
           })
      .def_property_readonly("devices", &Batch::devices)
      .def_property_readonly("crosses_devices", &Batch::crosses_devices)
      .def(
          "launch_on_hccl",
          [](const Batch& batch, const Numbers& streams) {
            batch.launch_on_hccl(pointers<cann::StreamHandle>(streams));
          },
          WithoutGil())
      .def(
          "launch_as_copies",
          [](const Batch& batch, const Numbers& streams) {
            batch.launch_as_copies(pointers<cann::StreamHandle>(streams));
          },
          WithoutGil());
}

}  // namespace

void bind_comm(py::module_& module) {
  py::enum_<cann::DataType>(module, "DataType")
      .value("int8", cann::kInt8)
      .value("int16", cann::kInt16)
      .value("int32", cann::kInt32)
      .value("int64", cann::kInt64)
      .value("uint64", cann::kUInt64)
      .value("float16", cann::kFloat16)
      .value("bfloat16", cann::kBFloat16)
      .value("float32", cann::kFloat32)
      .value("float64", cann::kFloat64);
  bind_batch(module);
  module.attr("HCCL_MAX_COUNT") = cann::kHcclMaxCount;
  module.def("hccl_obstacle", &core::comm::hccl_obstacle);
  module.def("hccl_can_sum", &core::comm::hccl_can_sum);
  module.def("worth_a_communicator", &core::comm::worth_a_communicator);
  module.def("try_to_join", &core::comm::try_to_join, WithoutGil());
  module.def("communicator_devices", &core::comm::communicator_devices);
  module.def("check_healthy", &core::comm::check_healthy);
  module.def("release_communicators", &core::comm::release_communicators, WithoutGil());
}

}  // namespace npu::python
