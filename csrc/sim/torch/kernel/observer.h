// What the CPU kernel tells a checker. The simulator cannot, since it never sees an operator.
#pragma once

#include <ATen/core/TensorBase.h>

#include <atomic>

namespace npu::device {

struct Use {
  at::TensorBase tensor;
  bool written;
  // It says which elements of another tensor the kernel touches, and is itself read whole.
  bool is_index = false;
};

class KernelObserver {
 public:
  virtual ~KernelObserver() = default;

  // `host_waits` says what an NPU would do. The simulator itself waits for every kernel.
  virtual void ran(void* stream, c10::ArrayRef<Use> uses, bool host_waits) = 0;
  virtual void copied_between_devices(size_t bytes) = 0;
};

// Null, unless the job runs under a checker.
inline std::atomic<KernelObserver*> kernel_observer = nullptr;

}  // namespace npu::device
