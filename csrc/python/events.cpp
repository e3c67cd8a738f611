#include <algorithm>
#include <memory>
#include <string>

#include "core/event.h"
#include "python/bindings.h"

namespace npu::python {
namespace {

using core::Event;

template <void (Event::*Method)(const core::Stream&)>
void on_stream(Event& event, int device, uintptr_t stream) {
  (event.*Method)({device, pointer(stream)});
}

std::unique_ptr<Event> open(int device, const std::string& bytes) {
  cann::IpcEventHandle handle{};
  if (bytes.size() != sizeof handle.bytes) {
    throw std::invalid_argument("an event's handle has 64 bytes");
  }
  std::ranges::copy(bytes, handle.bytes);
  return std::make_unique<Event>(device, handle);
}

}  // namespace

void bind_events(py::module_& module) {
  py::enum_<Event::Kind>(module, "EventKind")
      .value("plain", Event::Kind::kPlain)
      .value("timed", Event::Kind::kTimed)
      .value("interprocess", Event::Kind::kInterprocess)
      .value("external", Event::Kind::kExternal);
  py::class_<Event>(module, "Event")
      .def(py::init<int, Event::Kind>())
      .def_static("open", &open, WithoutGil())
      .def_static("interprocess_supported", &Event::interprocess_supported)
      .def_property_readonly("device", &Event::device)
      .def_property_readonly("handle", [](const Event& event) { return number(event.handle()); })
      .def("exported",
           [](const Event& event) {
             const cann::IpcEventHandle handle = event.exported();
             return py::bytes(handle.bytes, sizeof handle.bytes);
           })
      .def("record", &on_stream<&Event::record>, WithoutGil())
      .def("block", &on_stream<&Event::block>, WithoutGil())
      .def("reset", &on_stream<&Event::reset>, WithoutGil())
      .def("done", &Event::done)
      .def("synchronize", &Event::synchronize, WithoutGil())
      .def(
          "synchronize_for",
          [](const Event& event, int32_t milliseconds) {
            return event.synchronize_for(std::chrono::milliseconds(milliseconds));
          },
          WithoutGil())
      .def("milliseconds_until", &Event::milliseconds_until, WithoutGil())
      .def("timestamp_us", &Event::timestamp_us, WithoutGil());
  module.def("event_is_complete",
             [](uintptr_t event) { return core::is_complete(pointer(event)); });
  module.def("driver_shares_events", &core::driver_shares_events);
  module.def("abandon_events", &core::abandon_events);
}

}  // namespace npu::python
