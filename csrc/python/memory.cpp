#include <thread>

#include "core/memory/control.h"
#include "python/bindings.h"

namespace npu::python {
namespace {

namespace memory = core::memory;

template <typename Function>
Function* function_at(const py::object& plugin, const char* name) {
  return reinterpret_cast<Function*>(pointer(plugin.attr(name).cast<uintptr_t>()));
}

// From an object whose attributes are the addresses of the functions.
std::optional<memory::Plugin> to_plugin(const py::object& plugin) {
  if (plugin.is_none()) {
    return std::nullopt;
  }
  return memory::Plugin{
      .alloc = function_at<void*(size_t, int, cann::StreamHandle)>(plugin, "alloc"),
      .free = function_at<void(void*, size_t, int, cann::StreamHandle)>(plugin, "free"),
      .init = function_at<void(int)>(plugin, "init"),
      .reset = function_at<void(bool)>(plugin, "reset"),
      .memory_fraction = function_at<void(double, int)>(plugin, "memory_fraction"),
      .base_alloc = function_at<void*(void*, size_t*)>(plugin, "base_alloc"),
      .reset_peak = function_at<void(int8_t)>(plugin, "reset_peak")};
}

void bind_pools(py::module_& module) {
  module.def("hold_pool", [](int device, memory::PoolId pool, const py::object& plugin) {
    auto converted = to_plugin(plugin);
    const py::gil_scoped_release without_gil;
    memory::hold_pool(device, pool, std::move(converted));
  });
  module.def(
      "begin_pool_for_thread",
      [](int device, memory::PoolId pool) {
        memory::begin_pool(device, pool, [owner = std::this_thread::get_id()](cann::StreamHandle) {
          return std::this_thread::get_id() == owner;
        });
      },
      WithoutGil());
  module.def("end_pool", &memory::end_pool, WithoutGil());
  module.def("release_pool", &memory::release_pool, WithoutGil());
  module.def("pool_holders", &memory::pool_holders, WithoutGil());
}

}  // namespace

void bind_memory(py::module_& module) {
  py::register_exception<memory::OutOfMemory>(module, "OutOfMemory", PyExc_RuntimeError);
  py::enum_<memory::Kind>(module, "AllocatorKind")
      .value("caching", memory::Kind::kCaching)
      .value("direct", memory::Kind::kDirect)
      .value("arena", memory::Kind::kArena)
      .value("plugin", memory::Kind::kPlugin);
  module.def(
      "configure_allocator",
      [](memory::Kind kind, size_t limit_bytes, double limit_fraction, size_t headroom,
         const py::object& plugin) {
        memory::configure({kind, limit_bytes, limit_fraction, headroom,
                           to_plugin(plugin).value_or(memory::Plugin{})});
      },
      py::arg("kind"), py::arg("limit_bytes"), py::arg("limit_fraction"), py::arg("headroom"),
      py::arg("plugin"));
  module.def("allocator_backend", &memory::backend_name);
  module.def("set_memory_limit", &memory::set_limit, py::arg("device"), py::arg("bytes"),
             WithoutGil());
  module.def("memory_limit", &memory::limit, WithoutGil());

  module.def(
      "allocate",
      [](size_t bytes, int device, uintptr_t stream) {
        return number(memory::allocate(bytes, {device, pointer(stream)}));
      },
      WithoutGil());
  module.def(
      "free", [](uintptr_t address) { memory::checked_free(pointer(address)); }, WithoutGil());
  module.def("erase_stream",
             [](int device, uintptr_t address, int streams_device, uintptr_t stream) {
               memory::erase_stream(device, pointer(address), {streams_device, pointer(stream)});
             });
  module.def(
      "segment_of",
      [](int device, uintptr_t address) -> std::optional<std::pair<uintptr_t, size_t>> {
        if (const auto segment = memory::segment_of(device, pointer(address))) {
          return std::pair(number(segment->first), segment->second);
        }
        return std::nullopt;
      },
      WithoutGil());
  bind_pools(module);
}

}  // namespace npu::python
