// The C boundary: what every exported function does before and after its own work.
#pragma once

#include <new>
#include <type_traits>

#include "cann/ipc.h"
#include "sim/cann/failure.h"
#include "sim/cann/faults.h"
#include "sim/cann/observer.h"
#include "sim/cann/runtime.h"

#define NPU_SIM_EXPORT extern "C" __attribute__((visibility("default")))

namespace npu::sim {

// Declared from the table's own lists, so that a definition that disagrees does not compile.
#define NPU_SIM_DECLARE(result, name, parameters) NPU_SIM_EXPORT result name parameters;
NPU_ACL_REQUIRED_FUNCTIONS(NPU_SIM_DECLARE)
NPU_ACL_OPTIONAL_FUNCTIONS(NPU_SIM_DECLARE)
NPU_ACL_IPC_FUNCTIONS(NPU_SIM_DECLARE)
NPU_HCCL_FUNCTIONS(NPU_SIM_DECLARE)
#undef NPU_SIM_DECLARE

// Keeps the text for this thread's next aclGetRecentErrMsg.
void remember_error(const char* function, const char* message) noexcept;

// Runs `body`, and turns what it throws into a status.
template <typename Body>
int status_of(const char* function, int internal_error, const Body& body) noexcept {
  try {
    body();
    return 0;
  } catch (const Failure& failure) {
    remember_error(function, failure.what());
    return failure.code();
  } catch (const std::exception& error) {
    remember_error(function, error.what());
    return internal_error;
  }
}

// The whole of an ACL function: `body` gets the started runtime, and is subject to injected faults.
template <typename Body>
AclStatus acl_entry(const char* function, const Body& body) noexcept {
  return status_of(function, kRtInternalError, [&] {
    Runtime& runtime = Runtime::get();
    const faults::CallScope scope(function);
    body(runtime);
  });
}

}  // namespace npu::sim
