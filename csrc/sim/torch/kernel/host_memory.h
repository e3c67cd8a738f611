// The host's view of simulated device memory.
#pragma once

#include <c10/core/Allocator.h>

namespace npu::device {

// Waits until the current device's current stream is empty, so that the host may touch its memory.
void drain_current_stream();

void* host_address(const void* device_address, size_t bytes);

// Wraps torch's CPU allocator for the whole process. Outside a Redirect it only passes calls on.
void install_redirecting_allocator();
c10::Allocator* redirecting_allocator();

// While one exists, what this thread allocates for CPU tensors is memory of the current device.
// Outputs then need no copy, and statistics and limits cover a kernel's temporaries too.
class Redirect {
 public:
  explicit Redirect(bool enabled = true);
  ~Redirect();
  Redirect(const Redirect&) = delete;
  Redirect& operator=(const Redirect&) = delete;

 private:
  bool previous_;
};

// The device block with a CPU storage's bytes: taken from it if it was redirected, else a copy.
c10::DataPtr move_to_device(c10::DataPtr& host, size_t bytes);

}  // namespace npu::device
