// Waits for a simulated stream, for the kernels that compute on the calling thread.
#pragma once

#include <Python.h>
#include <c10/util/Exception.h>

#include "sim/cann/control.h"

namespace npu::device {

// Returns once the stream has run all its work, and throws if some of that has failed.
inline void drain_stream(void* stream) {
  if (npusimStreamReady(stream)) {
    return;
  }
  // The stream may be waiting for something that another Python thread has yet to launch.
  const bool holds_gil = Py_IsInitialized() != 0 && PyGILState_Check() != 0;
  PyThreadState* thread = holds_gil ? PyEval_SaveThread() : nullptr;
  const int status = npusimDrainStream(stream);
  if (holds_gil) {
    PyEval_RestoreThread(thread);
  }
  TORCH_CHECK(status == 0, npusimLastError(), " (code ", status, ")");
}

}  // namespace npu::device
