#include "core/memory/memory.h"

#include <memory>
#include <vector>

#include "cann/table.h"
#include "core/context.h"
#include "core/memory/caching_allocator.h"

namespace npu::core::memory {
namespace {

CachingAllocator& allocator_of(int device) {
  start();
  check_device(device);
  // Never destroyed: tensors are still being freed while the process exits.
  static const auto* allocators = [] {
    auto* all = new std::vector<std::unique_ptr<CachingAllocator>>;
    for (int index = 0; index < device_count(); ++index) {
      all->push_back(std::make_unique<CachingAllocator>(index));
    }
    return all;
  }();
  return *(*allocators)[device];
}

}  // namespace

void* allocate(size_t bytes, const Stream& stream) {
  return bytes == 0 ? nullptr : allocator_of(stream.device).allocate(bytes, stream.handle);
}

void free(int device, void* address) noexcept {
  // A forked child drops its copies of the parent's tensors; the memory is not its to free.
  if (address == nullptr || in_bad_fork()) {
    return;
  }
  try {
    allocator_of(device).free(address);
  } catch (const std::exception& error) {
    log_ignored("freeing device memory", error);
  }
}

void record_stream(int device, void* address, const Stream& stream) {
  if (address != nullptr) {
    allocator_of(device).record_stream(address, stream);
  }
}

void empty_cache() {
  for (int device = 0; started() && device < device_count(); ++device) {
    allocator_of(device).empty_cache();
  }
}

void set_limit(int device, size_t bytes) { allocator_of(device).set_limit(bytes); }

MemoryStats stats(int device) { return allocator_of(device).stats(); }

void reset_peak_stats(int device) { allocator_of(device).reset_peak_stats(); }

void reset_accumulated_stats(int device) { allocator_of(device).reset_accumulated_stats(); }

Capacity capacity(int device) {
  const DeviceGuard guard(device);
  Capacity result{};
  NPU_CALL(aclrtGetMemInfo, cann::kHbmMemory, &result.free, &result.total);
  return result;
}

}  // namespace npu::core::memory
