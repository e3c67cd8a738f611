// ACL's calls for sharing device memory between processes, by the conventions of cann/acl.h.
#pragma once

#include "cann/acl.h"

namespace npu::cann {

// A key is a C string, and its buffer always has this size.
inline constexpr size_t kIpcKeyBytes = 65;

inline constexpr AclStatus kRtUnaligned = 107008;     // ACL_ERROR_RT_ADDR_UNALIGNED
inline constexpr AclStatus kRtNoPermission = 207006;  // ACL_ERROR_RT_NO_PERMISSION
inline constexpr AclStatus kRtIpcError = 507022;      // ACL_ERROR_RT_IPC_ERROR

inline constexpr uint64_t kToListed = 0;        // ACL_RT_IPC_MEM_EXPORT_FLAG_DEFAULT
inline constexpr uint64_t kToAnyone = 1;        // ACL_RT_IPC_MEM_EXPORT_FLAG_DISABLE_PID_VALIDATION
inline constexpr uint64_t kNoPeerAccess = 0;    // ACL_RT_IPC_MEM_IMPORT_FLAG_DEFAULT
inline constexpr uint64_t kWithPeerAccess = 1;  // ACL_RT_IPC_MEM_IMPORT_FLAG_ENABLE_PEER_ACCESS

}  // namespace npu::cann

// X(result, name, parameters). Releases before 8.3 lack them, so their entries may be null.
#define NPU_ACL_IPC_FUNCTIONS(X)                                                  \
  X(AclStatus, aclrtDeviceGetBareTgid, (int32_t*))                                \
  X(AclStatus, aclrtIpcMemGetExportKey, (void*, size_t, char*, size_t, uint64_t)) \
  X(AclStatus, aclrtIpcMemSetImportPid, (const char*, int32_t*, size_t))          \
  X(AclStatus, aclrtIpcMemImportByKey, (void**, const char*, uint64_t))           \
  X(AclStatus, aclrtIpcMemClose, (const char*))
