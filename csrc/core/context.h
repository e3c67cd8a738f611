// Starting the runtime, and putting a thread on a device. In a process shared with torch_npu we
// finalise and reset nothing, and leave each of its threads on the device where we found it.
#pragma once

#include <exception>

#include "cann/acl.h"
#include "cann/error.h"

namespace npu::core {

// Calls aclInit unless that has been done. Throws in a child forked after the start.
NPU_API void start();
NPU_API bool started();
NPU_API bool in_bad_fork();

// The visible devices. Before the start it asks the driver, and so starts nothing.
NPU_API int device_count();
// Whether the runtime, which reads the device mask once, has the devices that it names now.
NPU_API bool follows_mask();
// Throws unless the index names a visible device.
NPU_API void check_device(int device);

// Puts this thread on the device for good. For threads that we own.
NPU_API void bind_thread(int device);

// Puts this thread on the device for a scope.
class NPU_API DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  cann::ContextHandle previous_ = nullptr;
};

NPU_API void synchronize_device(int device);

// For a failure that loses no work, where nobody can catch it: in a destructor or a deleter.
NPU_API void log_ignored(const char* activity, const std::exception& error) noexcept;

}  // namespace npu::core
