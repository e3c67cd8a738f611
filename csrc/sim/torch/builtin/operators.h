#pragma once

#include <c10/core/Storage.h>

namespace npu::device {

void register_operators();
void register_autocast();

// Keeps the contents that still fit.
void resize_storage(const c10::Storage& storage, size_t bytes);

}  // namespace npu::device
