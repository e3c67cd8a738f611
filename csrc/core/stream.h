#pragma once

#include <cstddef>

#include "cann/acl.h"
#include "cann/error.h"

namespace npu::core {

// A stream that somebody else owns.
struct NPU_API Stream {
  int device;
  cann::StreamHandle handle;

  // It lasts as long as the process, and stops its device when a task fails, as torch_npu's do.
  static Stream create(int device);

  bool idle() const;
  void synchronize() const;
  // Asynchronous unless one side is pageable memory.
  void copy(void* to, const void* from, size_t bytes, cann::CopyKind kind) const;
  // Waits for the stream, then copies on the calling thread.
  void copy_blocking(void* to, const void* from, size_t bytes, cann::CopyKind kind) const;

  bool operator==(const Stream&) const = default;
};

}  // namespace npu::core
