#pragma once

#include <cstdint>
#include <string>

#include "cann/error.h"

namespace npu::core {

struct Properties {
  std::string name;
  int64_t cube_cores = 0;
  int64_t vector_cores = 0;
  int64_t l2_size = 0;
};

NPU_API Properties properties(int device);
NPU_API bool can_access_peer(int device, int peer);

}  // namespace npu::core
