#include <algorithm>
#include <memory>
#include <string>

#include "core/user_event.h"
#include "python/bindings.h"

namespace npu::python {
namespace {

using core::UserEvent;

template <void (UserEvent::*Method)(const core::Stream&)>
void on_stream(UserEvent& event, int device, uintptr_t stream) {
  (event.*Method)({device, pointer(stream)});
}

std::unique_ptr<UserEvent> open(int device, const std::string& bytes) {
  cann::IpcEventHandle handle{};
  if (bytes.size() != sizeof handle.bytes) {
    throw std::invalid_argument("an event's handle has 64 bytes");
  }
  std::ranges::copy(bytes, handle.bytes);
  return std::make_unique<UserEvent>(device, handle);
}

}  // namespace

void bind_events(py::module_& module) {
  py::enum_<UserEvent::Kind>(module, "EventKind")
      .value("plain", UserEvent::Kind::kPlain)
      .value("timed", UserEvent::Kind::kTimed)
      .value("interprocess", UserEvent::Kind::kInterprocess)
      .value("external", UserEvent::Kind::kExternal);
  py::class_<UserEvent>(module, "Event")
      .def(py::init<int, UserEvent::Kind>())
      .def_static("open", &open, WithoutGil())
      .def_static("interprocess_supported", &UserEvent::interprocess_supported)
      .def_property_readonly("device", &UserEvent::device)
      .def_property_readonly("handle",
                             [](const UserEvent& event) { return number(event.handle()); })
      .def("exported",
           [](const UserEvent& event) {
             const cann::IpcEventHandle handle = event.exported();
             return py::bytes(handle.bytes, sizeof handle.bytes);
           })
      .def("record", &on_stream<&UserEvent::record>, WithoutGil())
      .def("block", &on_stream<&UserEvent::block>, WithoutGil())
      .def("reset", &on_stream<&UserEvent::reset>, WithoutGil())
      .def("done", &UserEvent::done)
      .def("synchronize", &UserEvent::synchronize, WithoutGil())
      .def(
          "synchronize_for",
          [](const UserEvent& event, int32_t milliseconds) {
            return event.synchronize_for(std::chrono::milliseconds(milliseconds));
          },
          WithoutGil())
      .def("milliseconds_until", &UserEvent::milliseconds_until, WithoutGil())
      .def("timestamp_us", &UserEvent::timestamp_us, WithoutGil());
  module.def("abandon_events", &core::abandon_user_events);
}

}  // namespace npu::python
