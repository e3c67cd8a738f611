// The core's device and pinned memory, as torch's allocators.
#pragma once

#include <c10/core/Allocator.h>

namespace npu::device {

void register_allocators();

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();

}  // namespace npu::device
