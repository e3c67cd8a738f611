#include "core/stream.h"

#include "cann/table.h"
#include "core/context.h"

namespace npu::core {

Stream Stream::create(int device) {
  const DeviceGuard guard(device);
  cann::StreamHandle handle = nullptr;
  NPU_CALL(aclrtCreateStreamWithConfig, &handle, 0U,
           cann::kStreamFastLaunch | cann::kStreamFastSync);
  try {
    NPU_CALL(aclrtSetStreamFailureMode, handle, cann::kStopOnFailure);
  } catch (const cann::Error&) {
    cann::table().aclrtDestroyStream(handle);
    throw;
  }
  return {device, handle};
}

bool Stream::idle() const {
  const DeviceGuard guard(device);
  cann::StreamStatus status = cann::kStreamNotReady;
  NPU_CALL(aclrtStreamQuery, handle, &status);
  return status == cann::kStreamComplete;
}

void Stream::synchronize() const {
  const DeviceGuard guard(device);
  NPU_CALL(aclrtSynchronizeStream, handle);
}

void Stream::copy(void* to, const void* from, size_t bytes, cann::CopyKind kind) const {
  const DeviceGuard guard(device);
  NPU_CALL(aclrtMemcpyAsync, to, bytes, from, bytes, kind, handle);
}

void Stream::copy_blocking(void* to, const void* from, size_t bytes, cann::CopyKind kind) const {
  const DeviceGuard guard(device);
  NPU_CALL(aclrtSynchronizeStream, handle);
  NPU_CALL(aclrtMemcpy, to, bytes, from, bytes, kind);
}

}  // namespace npu::core
