#pragma once

#include <cstddef>
#include <span>

#include "sim/cann/failure.h"

namespace npu::sim::hccl {

// Combines `count` elements of the sources, in their order, so that every rank that does so gets
// the same bits. `out` may be one of them.
void reduce(std::span<const std::byte* const> sources, std::byte* out, size_t count, DataType type,
            ReduceOp op);

}  // namespace npu::sim::hccl
