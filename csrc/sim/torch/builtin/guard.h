// The built-in device's current device, streams and events.
#pragma once

#include <c10/core/Stream.h>

#include "core/stream.h"

namespace npu::device {

void register_guard();

c10::DeviceIndex current_device();
core::Stream current_stream(c10::DeviceIndex device);
core::Stream core_stream(const c10::Stream& stream);

}  // namespace npu::device
