// Device memory, as the rest of the process sees it. All of it is thread-safe.
#pragma once

#include <cstddef>
#include <stdexcept>

#include "core/memory/stats.h"
#include "core/stream.h"

namespace npu::core::memory {

class NPU_API OutOfMemory : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The block may be used on `stream` at once. It is 64-byte aligned, with CANN's 32-byte tail.
NPU_API void* allocate(size_t bytes, const Stream& stream);
// Work already queued on the block's streams may still use it.
NPU_API void free(int device, void* address) noexcept;
// Declares that another stream uses the block, which then outlives that stream's queued work.
NPU_API void record_stream(int device, void* address, const Stream& stream);
NPU_API void empty_cache();

// Caps what the allocator reserves on the device.
NPU_API void set_limit(int device, size_t bytes);
NPU_API MemoryStats stats(int device);
NPU_API void reset_peak_stats(int device);
NPU_API void reset_accumulated_stats(int device);

struct Capacity {
  size_t free;
  size_t total;
};

NPU_API Capacity capacity(int device);

}  // namespace npu::core::memory
