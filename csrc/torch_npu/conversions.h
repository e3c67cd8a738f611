// The core's statistics and snapshots, in torch_npu's types.
#pragma once

#include <torch_npu/csrc/core/npu/NPUCachingAllocator.h>

#include "core/context.h"
#include "core/memory/control.h"

namespace npu::device {

namespace vendor = c10_npu::NPUCachingAllocator;

inline vendor::DeviceStats device_stats(int device) {
  const auto convert = [](const core::Stat& stat) {
    vendor::Stat result;
    result.current = stat.current;
    result.peak = stat.peak;
    result.allocated = stat.allocated;
    result.freed = stat.freed;
    return result;
  };
  const core::MemoryStats ours = core::memory::stats(device);
  vendor::DeviceStats stats;
#define NPU_CONVERT(name)                                              \
  stats.name = {convert(ours.name.all), convert(ours.name.small_pool), \
                convert(ours.name.large_pool)};
  NPU_POOLED_STATS(NPU_CONVERT)
#undef NPU_CONVERT
  stats.num_alloc_retries = ours.num_alloc_retries;
  stats.num_ooms = ours.num_ooms;
  stats.max_split_size = -1;
  [&](auto& newer) {
    if constexpr (requires { newer.num_device_alloc; }) {
      newer.num_device_alloc = ours.segment.all.allocated;
      newer.num_device_free = ours.segment.all.freed;
    }
  }(stats);
  return stats;
}

inline std::shared_ptr<c10::GatheredContext> context_of(const core::memory::Origin& origin) {
  return std::static_pointer_cast<c10::GatheredContext>(origin);
}

inline vendor::SegmentInfo segment_info(int device, const core::memory::SegmentState& segment) {
  using Use = core::memory::BlockState::Use;
  vendor::SegmentInfo info;
  info.device = device;
  info.address = static_cast<int64_t>(segment.address);
  info.stream = segment.stream;
  info.total_size = static_cast<int64_t>(segment.size);
  info.is_large = !segment.small;
  info.owner_private_pool_id = segment.pool;
  for (const core::memory::BlockState& state : segment.blocks) {
    vendor::BlockInfo& block = info.blocks.emplace_back();
    block.size = static_cast<int64_t>(state.size);
    block.requested_size = static_cast<int64_t>(state.requested);
    block.allocated = state.use == Use::kAllocated;
    block.active = state.use != Use::kInactive;
    block.context_when_allocated = context_of(state.origin);
    info.allocated_size += block.allocated ? block.size : 0;
    info.active_size += block.active ? block.size : 0;
    info.requested_size += block.requested_size;
  }
  return info;
}

// Of one pool, unless that is {0, 0}.
inline vendor::SnapshotInfo snapshot_info(core::memory::PoolId pool) {
  using Entry = vendor::TraceEntry;
  static_assert(static_cast<int>(core::memory::Action::kSegmentFree) == Entry::SEGMENT_FREE);
  static_assert(static_cast<int>(core::memory::Action::kOutOfMemory) == Entry::OOM);
  vendor::SnapshotInfo info;
  for (int device = 0; device < core::device_count(); ++device) {
    const core::memory::Snapshot snapshot = core::memory::snapshot(device);
    for (const core::memory::SegmentState& segment : snapshot.segments) {
      if (pool == core::memory::PoolId{} || pool == segment.pool) {
        info.segments.push_back(segment_info(device, segment));
      }
    }
    std::vector<Entry>& trace = info.device_traces.emplace_back();
    for (const core::memory::TraceEntry& entry : snapshot.trace) {
      trace.emplace_back(static_cast<Entry::Action>(entry.action), device,
                         static_cast<int64_t>(entry.address), entry.size, entry.stream);
      trace.back().context_ = context_of(entry.origin);
    }
  }
  return info;
}

}  // namespace npu::device
