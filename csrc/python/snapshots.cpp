// The allocator's state as tuples, and Python stacks for its trace.
#include <memory>
#include <string>
#include <tuple>

#include "core/memory/control.h"
#include "python/bindings.h"

namespace npu::python {
namespace {

namespace memory = core::memory;

// File, line and function, innermost first. It holds no Python object, so any thread may drop it.
using Frames = std::vector<std::tuple<std::string, int, std::string>>;

std::string text_of(PyObject* string) {
  // File names need not be valid Unicode.
  return py::reinterpret_steal<py::bytes>(
      PyUnicode_AsEncodedString(string, "utf-8", "backslashreplace"));
}

memory::Origin python_stack() {
  // Autograd's threads have no Python stack, and must not wait for the GIL to find that out.
  if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) {
    return nullptr;
  }
  const py::gil_scoped_acquire gil;
  auto frames = std::make_shared<Frames>();
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame && !frame.is_none(); frame = frame.attr("f_back")) {
    const py::object code = frame.attr("f_code");
    frames->emplace_back(text_of(code.attr("co_filename").ptr()),
                         PyFrame_GetLineNumber(reinterpret_cast<PyFrameObject*>(frame.ptr())),
                         text_of(code.attr("co_name").ptr()));
  }
  return frames;
}

py::object frames_of(const memory::Origin& origin) {
  return origin ? py::cast(*static_cast<const Frames*>(origin.get())) : py::list();
}

py::tuple snapshot(int device) {
  memory::Snapshot taken;
  {
    const py::gil_scoped_release without_gil;
    taken = memory::snapshot(device);
  }
  py::list segments;
  for (const memory::SegmentState& segment : taken.segments) {
    py::list blocks;
    for (const memory::BlockState& block : segment.blocks) {
      blocks.append(py::make_tuple(block.address, block.size, block.requested,
                                   static_cast<int>(block.use), frames_of(block.origin)));
    }
    segments.append(py::make_tuple(segment.address, segment.size, number(segment.stream),
                                   segment.small, segment.pool, blocks));
  }
  py::list trace;
  for (const memory::TraceEntry& entry : taken.trace) {
    trace.append(py::make_tuple(static_cast<int>(entry.action), entry.address, entry.size,
                                number(entry.stream), entry.time_us, frames_of(entry.origin)));
  }
  return py::make_tuple(segments, trace);
}

}  // namespace

void bind_snapshots(py::module_& module) {
  module.def("set_memory_trace", [](size_t most_entries, bool stacks) {
    memory::set_trace(most_entries, stacks ? &python_stack : nullptr);
  });
  module.def("memory_snapshot", &snapshot, "Only for a trace that set_memory_trace started.");
}

}  // namespace npu::python
