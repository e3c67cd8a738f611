// Calls Python, which turns traces into findings.
#pragma once

#include <Python.h>

#include <string>

namespace npu::dry_run {

// Names a set of findings.
using Verdict = int64_t;
inline constexpr Verdict kClean = 0;

class Judge {
 public:
  // It needs the GIL.
  void appoint(PyObject* judge) { judge_ = Py_NewRef(judge); }

  Verdict judge(const std::string& trace) const { return call("judge", "y", trace.c_str()); }

  void report(Verdict verdict) const {
    if (verdict != kClean) {
      call("report", "L", static_cast<long long>(verdict));
    }
  }

  static constexpr Verdict kFailed = -1;

 private:
  struct Raised {
    PyObject* type = nullptr;
    PyObject* value = nullptr;
    PyObject* traceback = nullptr;
  };

  // A signal's handler can raise in any Python code, such as Ctrl-C's. The error belongs to the
  // main thread's own code, and must not be lost here.
  static void raise_later() {
    auto* raised = new Raised;
    PyErr_Fetch(&raised->type, &raised->value, &raised->traceback);
    const auto raise = [](void* pending) {
      const auto* error = static_cast<Raised*>(pending);
      PyErr_Restore(error->type, error->value, error->traceback);
      delete error;
      return -1;
    };
    if (Py_AddPendingCall(raise, raised) != 0) {
      raise(raised);
      PyErr_WriteUnraisable(nullptr);
    }
  }

  template <typename Argument>
  Verdict call(const char* method, const char* format, Argument argument) const {
    if (Py_IsInitialized() == 0) {
      return kFailed;
    }
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject* result = PyObject_CallMethod(judge_, method, format, argument);
    Verdict verdict = kFailed;
    if (result == nullptr) {
      raise_later();
    } else if (result != Py_None) {
      verdict = PyLong_AsLongLong(result);
    }
    Py_XDECREF(result);
    PyGILState_Release(state);
    return verdict;
  }

  PyObject* judge_ = nullptr;
};

}  // namespace npu::dry_run
