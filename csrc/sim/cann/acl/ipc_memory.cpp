// Sharing device memory between processes.
#include "sim/cann/ipc_memory.h"

#include <cstring>

#include "sim/cann/entry.h"

namespace npu::sim {
namespace {

constexpr size_t kMostListedAtOnce = 31;

std::string key_from(const char* key) {
  require_pointer(key, "key");
  return {key, strnlen(key, kIpcKeyBytes)};
}

// Each of the two calls has one flag.
bool flag_from(uint64_t flags) {
  static_assert(kToAnyone == 1 && kWithPeerAccess == 1);
  if (flags > 1) {
    fail(kRtParamInvalid, "unknown flags ", flags);
  }
  return flags == 1;
}

}  // namespace

AclStatus aclrtIpcMemGetExportKey(void* address, size_t size, char* key, size_t room,
                                  uint64_t flags) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    require_pointer(address, "devPtr");
    require_pointer(key, "key");
    if (size == 0 || room != kIpcKeyBytes) {
      fail(kRtParamInvalid, "size must be positive and len must be ", kIpcKeyBytes);
    }
    runtime.current_device();
    const std::string made = IpcMemory::of(runtime).export_range(address, size, flag_from(flags));
    std::strncpy(key, made.c_str(), room);
  });
}

AclStatus aclrtIpcMemSetImportPid(const char* key, int32_t* processes, size_t count) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    require_pointer(processes, "pid");
    if (count == 0 || count > kMostListedAtOnce) {
      fail(kRtParamInvalid, "num is ", count, ", and the driver takes 1 to ", kMostListedAtOnce);
    }
    runtime.current_device();
    IpcMemory::of(runtime).allow(key_from(key), {processes, count});
  });
}

AclStatus aclrtIpcMemImportByKey(void** address, const char* key, uint64_t flags) {
  return acl_entry(__func__, [&](Runtime& runtime) {
    require_pointer(static_cast<void*>(address), "devPtr");
    *address = IpcMemory::of(runtime).import(key_from(key), flag_from(flags));
  });
}

AclStatus aclrtIpcMemClose(const char* key) {
  return acl_entry(__func__,
                   [&](Runtime& runtime) { IpcMemory::of(runtime).close(key_from(key)); });
}

}  // namespace npu::sim
