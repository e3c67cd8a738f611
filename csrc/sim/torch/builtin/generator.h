#pragma once

#include <ATen/core/Generator.h>

namespace npu::device {

at::Generator new_generator(c10::DeviceIndex device);
const at::Generator& default_generator(c10::DeviceIndex device);

}  // namespace npu::device
