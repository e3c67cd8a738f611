// The part of HCCL's C ABI that we call or simulate. The conventions are those of acl.h.
#pragma once

#include "cann/acl.h"

namespace npu::cann {

using CommHandle = void*;  // HcclComm

enum HcclStatus : int {
  kHcclSuccess = 0,        // HCCL_SUCCESS
  kHcclBadParameter = 1,   // HCCL_E_PARA
  kHcclNullPointer = 2,    // HCCL_E_PTR
  kHcclMemoryError = 3,    // HCCL_E_MEMORY
  kHcclInternal = 4,       // HCCL_E_INTERNAL
  kHcclNotSupported = 5,   // HCCL_E_NOT_SUPPORT
  kHcclUnavailable = 7,    // HCCL_E_UNAVAIL
  kHcclTimeout = 9,        // HCCL_E_TIMEOUT
  kHcclRuntimeError = 15,  // HCCL_E_RUNTIME
  kHcclAgain = 20,         // HCCL_E_AGAIN
  kHcclRemoteError = 21,   // HCCL_E_REMOTE
  kHcclOutOfMemory = 24,   // HCCL_E_OOM
};

enum ReduceOp : int {
  kSum = 0,      // HCCL_REDUCE_SUM
  kProduct = 1,  // HCCL_REDUCE_PROD
  kMax = 2,      // HCCL_REDUCE_MAX
  kMin = 3,      // HCCL_REDUCE_MIN
};

enum DataType : int {
  kInt8 = 0,       // HCCL_DATA_TYPE_INT8
  kInt16 = 1,      // HCCL_DATA_TYPE_INT16
  kInt32 = 2,      // HCCL_DATA_TYPE_INT32
  kFloat16 = 3,    // HCCL_DATA_TYPE_FP16
  kFloat32 = 4,    // HCCL_DATA_TYPE_FP32
  kInt64 = 5,      // HCCL_DATA_TYPE_INT64
  kUInt64 = 6,     // HCCL_DATA_TYPE_UINT64
  kUInt8 = 7,      // HCCL_DATA_TYPE_UINT8
  kUInt16 = 8,     // HCCL_DATA_TYPE_UINT16
  kUInt32 = 9,     // HCCL_DATA_TYPE_UINT32
  kFloat64 = 10,   // HCCL_DATA_TYPE_FP64
  kBFloat16 = 11,  // HCCL_DATA_TYPE_BFP16
};

inline constexpr uint64_t kHcclMaxCount = (uint64_t{1} << 35) - 1;

struct RootInfo {  // HcclRootInfo
  char bytes[4108];
};

// HcclCommConfig, up to the last field that we use. The header tells the library how long it is.
struct CommConfig {
  static constexpr uint32_t kNotSet = 0xFFFFFFFF;

  size_t size = sizeof(CommConfig);
  uint32_t magic = 0xF0F0F0F0;  // HCCL_COMM_CONFIG_MAGIC_WORD
  uint32_t version = 8;
  uint64_t reserved = 0;
  uint32_t buffer_mib = kNotSet;      // hcclBufferSize
  uint32_t deterministic = kNotSet;   // hcclDeterministic
  char name[128] = {};                // hcclCommName
  char user_information[128] = {};    // hcclUdi
  uint32_t expansion_mode = 0;        // hcclOpExpansionMode
  uint32_t traffic_class = kNotSet;   // hcclRdmaTrafficClass
  uint32_t service_level = kNotSet;   // hcclRdmaServiceLevel
  uint32_t world_rank = 0;            // hcclWorldRankID
  uint64_t job = 0;                   // hcclJobID
  uint8_t graph_zero_copy = 0;        // aclGraphZeroCopyEnable
  uint32_t exec_timeout_s = kNotSet;  // hcclExecTimeOut
};

enum Direction : int {
  kSend = 0,     // HCCL_SEND
  kReceive = 1,  // HCCL_RECV
};

struct SendRecvItem {  // HcclSendRecvItem
  Direction direction;
  void* buffer;
  uint64_t count;
  DataType type;
  uint32_t peer;
};

}  // namespace npu::cann

// HCCL as a whole is optional: inference-only installations have none.
#define NPU_HCCL_FUNCTIONS(X)                                                                     \
  X(HcclStatus, HcclCommInitAll, (uint32_t, int32_t*, CommHandle*))                               \
  X(HcclStatus, HcclGetRootInfo, (RootInfo*))                                                     \
  X(HcclStatus, HcclCommInitRootInfo, (uint32_t, const RootInfo*, uint32_t, CommHandle*))         \
  X(HcclStatus, HcclCommInitRootInfoConfig,                                                       \
    (uint32_t, const RootInfo*, uint32_t, const CommConfig*, CommHandle*))                        \
  X(HcclStatus, HcclCommDestroy, (CommHandle))                                                    \
  X(HcclStatus, HcclGetCommAsyncError, (CommHandle, HcclStatus*))                                 \
  X(HcclStatus, HcclBroadcast, (void*, uint64_t, DataType, uint32_t, CommHandle, StreamHandle))   \
  X(HcclStatus, HcclReduce,                                                                       \
    (void*, void*, uint64_t, DataType, ReduceOp, uint32_t, CommHandle, StreamHandle))             \
  X(HcclStatus, HcclAllReduce,                                                                    \
    (void*, void*, uint64_t, DataType, ReduceOp, CommHandle, StreamHandle))                       \
  X(HcclStatus, HcclScatter,                                                                      \
    (void*, void*, uint64_t, DataType, uint32_t, CommHandle, StreamHandle))                       \
  X(HcclStatus, HcclAllGather, (void*, void*, uint64_t, DataType, CommHandle, StreamHandle))      \
  X(HcclStatus, HcclReduceScatter,                                                                \
    (void*, void*, uint64_t, DataType, ReduceOp, CommHandle, StreamHandle))                       \
  X(HcclStatus, HcclAlltoAll,                                                                     \
    (const void*, uint64_t, DataType, const void*, uint64_t, DataType, CommHandle, StreamHandle)) \
  X(HcclStatus, HcclAlltoAllV,                                                                    \
    (const void*, const void*, const void*, DataType, const void*, const void*, const void*,      \
     DataType, CommHandle, StreamHandle))                                                         \
  X(HcclStatus, HcclBarrier, (CommHandle, StreamHandle))                                          \
  X(HcclStatus, HcclBatchSendRecv, (SendRecvItem*, uint32_t, CommHandle, StreamHandle))           \
  X(HcclStatus, HcclSend, (void*, uint64_t, DataType, uint32_t, CommHandle, StreamHandle))        \
  X(HcclStatus, HcclRecv, (void*, uint64_t, DataType, uint32_t, CommHandle, StreamHandle))
