#include "sim/torch/builtin/allocators.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <array>
#include <utility>

#include "cann/visible_devices.h"
#include "core/context.h"
#include "core/memory/memory.h"
#include "core/memory/pinned.h"
#include "sim/torch/builtin/guard.h"
#include "sim/torch/kernel/lane.h"

namespace npu::device {
namespace {

using TorchStat = c10::CachingAllocator::Stat;

TorchStat to_torch(const core::Stat& stat) {
  return {
      .current = stat.current, .peak = stat.peak, .allocated = stat.allocated, .freed = stat.freed};
}

// A deleter gets nothing but the address, so each device has its own.
template <int... Device>
constexpr auto make_deleters(std::integer_sequence<int, Device...> /*devices*/) {
  return std::array<c10::DeleterFnPtr, sizeof...(Device)>{
      [](void* address) { core::memory::free(Device, address); }...};
}

constexpr auto kDeleters = make_deleters(std::make_integer_sequence<int, cann::kMaxDevices>());

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const c10::DeviceIndex device = current_device();
    try {
      void* address = core::memory::allocate(bytes, current_stream(device));
      return {address, address, kDeleters.at(device), c10::Device(kNpu, device)};
    } catch (const core::memory::OutOfMemory& error) {
      C10_THROW_ERROR(OutOfMemoryError, error.what());
    }
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    current_stream(current_device()).copy_blocking(to, from, bytes, cann::kDeviceToDevice);
  }

  void recordStream(const c10::DataPtr& block, c10::Stream stream) override {
    core::memory::record_stream(block.device().index(), block.get(), core_stream(stream));
  }

  bool initialized() override { return core::started(); }
  void emptyCache(c10::MempoolId_t /*pool*/) override { core::memory::empty_cache(); }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const core::MemoryStats ours = core::memory::stats(device);
    c10::CachingDeviceAllocator::DeviceStats stats;
#define NPU_CONVERT(name)                                                \
  stats.name = {to_torch(ours.name.all), to_torch(ours.name.small_pool), \
                to_torch(ours.name.large_pool)};
    NPU_POOLED_STATS(NPU_CONVERT)
#undef NPU_CONVERT
    stats.num_alloc_retries = ours.num_alloc_retries;
    stats.num_ooms = ours.num_ooms;
    stats.num_device_alloc = ours.segment.all.allocated;
    stats.num_device_free = ours.segment.all.freed;
    stats.max_split_size = -1;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    core::memory::reset_accumulated_stats(device);
  }
  void resetPeakStats(c10::DeviceIndex device) override { core::memory::reset_peak_stats(device); }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const auto [free, total] = core::memory::capacity(device);
    return {free, total};
  }
};

class PinnedAllocator final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* address = core::pinned::allocate(bytes, current_device());
    return {address, address, raw_deleter(), c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &core::pinned::free; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool record_event(void* address, void* /*context*/, c10::Stream stream) override {
    return core::pinned::record_stream(address, core_stream(stream));
  }

  void empty_cache() override { core::pinned::empty_cache(); }

  at::HostStats get_stats() override {
    const core::pinned::Stats ours = core::pinned::stats();
    at::HostStats stats;
    stats.allocations = to_torch(ours.allocations);
    stats.allocated_bytes = to_torch(ours.allocated_bytes);
    stats.active_requests = to_torch(ours.active_requests);
    stats.active_bytes = to_torch(ours.active_bytes);
    return stats;
  }

  void reset_accumulated_stats() override { core::pinned::reset_accumulated_stats(); }
  void reset_peak_stats() override { core::pinned::reset_peak_stats(); }
};

PinnedAllocator* host_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

}  // namespace

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() { return host_allocator(); }

void register_allocators() {
  c10::SetAllocator(kNpu, device_allocator());
  at::setHostAllocator(kNpu, host_allocator());
}

}  // namespace npu::device
