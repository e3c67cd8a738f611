// A cache of pinned host memory, the only kind that streams copy asynchronously. Thread-safe.
#pragma once

#include <cstddef>

#include "core/memory/stats.h"
#include "core/stream.h"

namespace npu::core::pinned {

// ACL wants a device even for host memory. The block can be used with any.
NPU_API void* allocate(size_t bytes, int device);
NPU_API void free(void* address) noexcept;
// These two take any address within a block, and return false for other memory.
NPU_API bool contains(const void* address);
NPU_API bool record_stream(const void* address, const Stream& stream);
NPU_API void empty_cache();

struct Stats {
  Stat allocations;
  Stat allocated_bytes;
  Stat active_requests;
  Stat active_bytes;
};

NPU_API Stats stats();
NPU_API void reset_peak_stats();
NPU_API void reset_accumulated_stats();

}  // namespace npu::core::pinned
