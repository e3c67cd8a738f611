// The two ways to carry out a batch.
#pragma once

#include <vector>

#include "cann/table.h"
#include "core/comm/batch.h"

namespace npu::core::comm {

void run_on_hccl(const Batch& batch, const std::vector<Stream>& streams);
void run_as_copies(const Batch& batch, const std::vector<Stream>& streams);

// The thread must be on the stream's device.
inline void enqueue(const LocalCopy& step, cann::StreamHandle stream) {
  void* to = step.to;
  const void* from = step.from;
  if (from == nullptr) {
    NPU_CALL(aclrtMemsetAsync, to, step.bytes, 0, step.bytes, stream);
  } else {
    NPU_CALL(aclrtMemcpyAsync, to, step.bytes, from, step.bytes, cann::kDeviceToDevice, stream);
  }
}

}  // namespace npu::core::comm
