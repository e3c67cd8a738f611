// The one seam to CANN. Real and simulated runtimes are loaded by the same code, and nothing above
// this table knows which it has.
#pragma once

#include <string>

#include "cann/acl.h"
#include "cann/error.h"
#include "cann/hccl.h"
#include "cann/ipc.h"

namespace npu::cann {

struct Table {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define NPU_TABLE_ENTRY(result, name, parameters) result(*name) parameters = nullptr;
  NPU_ACL_REQUIRED_FUNCTIONS(NPU_TABLE_ENTRY)
  NPU_ACL_OPTIONAL_FUNCTIONS(NPU_TABLE_ENTRY)
  NPU_ACL_IPC_FUNCTIONS(NPU_TABLE_ENTRY)
  NPU_HCCL_FUNCTIONS(NPU_TABLE_ENTRY)
  // Optional, and not in the lists because older torch-npu wheels have no header to check it by.
  NPU_TABLE_ENTRY(AclStatus, aclrtGetLogicDevIdByUserDevId, (int32_t, int32_t*))
  // From the driver. It counts devices without starting the runtime.
  NPU_TABLE_ENTRY(int, drvGetDevNum, (uint32_t*))
#undef NPU_TABLE_ENTRY
};

// Paths or names for dlopen. Only `acl` must exist.
struct Libraries {
  std::string acl;
  std::string hccl;
  std::string driver;
};

// Fills the table, once per process. Calls nothing in the libraries.
NPU_API void load(const Libraries& libraries);
NPU_API const Table& table();

// Whether the runtime has this function of the table.
NPU_API bool has(const std::string& function);
// Makes an optional function look absent, or brings it back, so that tests reach the fallbacks for
// older releases. Not safe beside running work.
NPU_API void set_hidden(const std::string& function, bool hidden);

[[noreturn]] NPU_API void throw_failed(const char* function, int code);
[[noreturn]] NPU_API void throw_missing(const char* function);

template <typename Function, typename... Arguments>
void checked_call(const char* name, Function* function, Arguments... arguments) {
  if (function == nullptr) {
    throw_missing(name);
  }
  if (const int code = function(arguments...); code != 0) {
    throw_failed(name, code);
  }
}

}  // namespace npu::cann

// Calls a function of the table, and throws cann::Error unless it succeeds.
#define NPU_CALL(name, ...) \
  ::npu::cann::checked_call(#name, ::npu::cann::table().name __VA_OPT__(, ) __VA_ARGS__)
