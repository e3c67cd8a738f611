#include "core/memory/heap.h"

#include <algorithm>
#include <limits>

#include "core/memory/readable.h"

namespace npu::core::memory {
namespace {

// Kernels may read this far past the end of a tensor.
constexpr size_t kTail = 32;

}  // namespace

Heap::Heap(int device, const Settings& settings, size_t limit)
    : from_plugin_(settings.kind == Kind::kPlugin),
      accounts_{.device = device, .budget = {.limit = limit}},
      pools_(accounts_, settings) {}

void* Heap::allocate(size_t bytes, cann::StreamHandle stream, const Origin& origin) {
  const std::scoped_lock work(work_mutex_);
  if (bytes > std::numeric_limits<size_t>::max() / 4) {
    throw_out_of_memory(bytes, stream, origin);
  }
  collect();
  const size_t size = round_up(bytes + kTail, kGranule);
  const Extent request{.size = size, .stream = stream, .small = size <= kLargestSmallBlock};
  Resource& owner = pools_.resource_for(stream);
  Extent extent = owner.allocate(request);
  if (extent.address == nullptr) {
    statistics().update([](MemoryStats& stats) { ++stats.num_alloc_retries; });
    reclaim(&owner);
    extent = owner.allocate(request);
  }
  if (extent.address == nullptr) {
    throw_out_of_memory(bytes, stream, origin);
  }

  Block block{extent, bytes, &owner, origin};
  count_allocated(block, 1);
  count_active(block, 1);
  trace().add(Action::kAlloc, {extent.address, bytes, stream}, origin);
  const std::scoped_lock table(table_mutex_);
  live_.emplace(extent.address, std::move(block));
  return extent.address;
}

bool Heap::free(void* address) {
  {
    const std::scoped_lock table(table_mutex_);
    auto node = live_.extract(address);
    if (node.empty()) {
      return false;
    }
    Block& block = freed_.emplace_back(std::move(node.mapped()));
    if (!block.owner->stream_ordered()) {
      block.streams.push_back({accounts_.device, block.extent.stream});
    }
    count_allocated(block, -1);
    trace().add(Action::kFreeRequested,
                {block.extent.address, block.requested, block.extent.stream}, block.origin);
  }
  // This may be the task queue's own thread, which cannot flush it, so a later call collects.
  if (!has_host_queue()) {
    if (const std::unique_lock work(work_mutex_, std::try_to_lock); work) {
      collect();
    }
  }
  return true;
}

bool Heap::record_stream(void* address, const Stream& stream) {
  const std::scoped_lock table(table_mutex_);
  const auto found = live_.find(address);
  if (found == live_.end()) {
    return false;
  }
  Block& block = found->second;
  if (stream.handle != block.extent.stream && std::ranges::count(block.streams, stream) == 0) {
    block.streams.push_back(stream);
  }
  return true;
}

bool Heap::erase_stream(void* address, const Stream& stream) {
  const std::scoped_lock table(table_mutex_);
  const auto found = live_.find(address);
  if (found != live_.end()) {
    std::erase(found->second.streams, stream);
  }
  return found != live_.end();
}

void Heap::empty_cache() {
  const std::scoped_lock work(work_mutex_);
  reclaim(nullptr);
}

void Heap::collect() {
  {
    const std::scoped_lock table(table_mutex_);
    std::ranges::move(freed_, std::back_inserter(waiting_));
    freed_.clear();
  }
  if (waiting_.empty()) {
    return;
  }
  for (auto& [handle, progress] : progress_) {
    progress.update();
  }
  mark_freed_blocks();
  return_finished_blocks();
}

void Heap::mark_freed_blocks() {
  std::map<Progress*, uint64_t> made;
  for (Block& block : waiting_) {
    for (; !block.streams.empty(); block.streams.pop_back()) {
      const Stream& stream = block.streams.back();
      Progress* progress = &progress_.try_emplace(stream.handle, stream).first->second;
      if (!made.contains(progress)) {
        made.emplace(progress, progress->mark());
      }
      block.marks.emplace_back(progress, made.at(progress));
    }
  }
}

void Heap::return_finished_blocks() {
  const auto passed = [](const auto& mark) { return mark.first->passed(mark.second); };
  for (size_t index = waiting_.size(); index-- > 0;) {
    if (Block& block = waiting_[index]; std::ranges::all_of(block.marks, passed)) {
      // Off the list first: a free that fails must not be tried again by every later call.
      std::swap(block, waiting_.back());
      const Block finished = std::move(waiting_.back());
      waiting_.pop_back();
      count_active(finished, -1);
      trace().add(Action::kFreeCompleted,
                  {finished.extent.address, finished.requested, finished.extent.stream},
                  finished.origin);
      finished.owner->free(finished.extent);
    }
  }
}

void Heap::reclaim(Resource* also) {
  collect();
  for (auto& [handle, progress] : progress_) {
    progress.wait();
  }
  return_finished_blocks();
  pools_.release_cached(also);
}

void Heap::count_allocated(const Block& block, int sign) {
  statistics().update([&](MemoryStats& stats) {
    stats.allocation.add(sign, block.extent.small);
    stats.allocated_bytes.add(sign * signed_size(block.extent.size), block.extent.small);
  });
}

void Heap::count_active(const Block& block, int sign) {
  statistics().update([&](MemoryStats& stats) {
    stats.active.add(sign, block.extent.small);
    stats.active_bytes.add(sign * signed_size(block.extent.size), block.extent.small);
    stats.requested_bytes.add(sign * signed_size(block.requested), block.extent.small);
  });
}

void Heap::throw_out_of_memory(size_t bytes, cann::StreamHandle stream, const Origin& origin) {
  statistics().update([](MemoryStats& stats) { ++stats.num_ooms; });
  const MemoryStats stats = statistics().read();
  const Capacity device = capacity(accounts_.device);
  trace().add(Action::kOutOfMemory, device.free, bytes, stream, origin);
  const Budget& budget = accounts_.budget;
  // Accelerate and torch_npu's users recognise the first sentence.
  std::ostringstream message;
  message << "NPU out of memory. Tried to allocate " << readable(bytes) << " (NPU "
          << accounts_.device << "; " << readable(device.total) << " total capacity; "
          << readable(stats.allocated_bytes.all.current) << " already allocated; "
          << readable(device.free) << " free; ";
  if (budget.limit < device.total) {
    message << readable(budget.limit) << " allowed; ";
  }
  message << readable(stats.reserved_bytes.all.current) << " reserved). ";
  if (from_plugin_ && bytes < device.free && budget.used + bytes < budget.limit) {
    message << "The allocator plug-in returned a null pointer. ";
  }
  message << "Free tensors, or use a smaller batch.";
  throw OutOfMemory(message.str());
}

void Heap::set_limit(size_t bytes) {
  const std::scoped_lock work(work_mutex_);
  accounts_.budget.limit = bytes;
}

size_t Heap::limit() {
  const std::scoped_lock work(work_mutex_);
  return accounts_.budget.limit;
}

std::optional<Extent> Heap::segment_of(void* address) {
  const std::scoped_lock work(work_mutex_);
  auto* inside = static_cast<std::byte*>(address);
  const auto after = accounts_.segments.upper_bound(inside);
  if (after == accounts_.segments.begin() || std::prev(after)->second.end() <= inside) {
    return std::nullopt;
  }
  return std::prev(after)->second;
}

MemoryStats Heap::stats() {
  // A monitor must not wait for an allocation, so it may see frees that are not yet collected.
  if (const std::unique_lock work(work_mutex_, std::try_to_lock); work) {
    collect();
  }
  return statistics().read();
}

Snapshot Heap::snapshot() {
  using Use = BlockState::Use;
  const std::scoped_lock work(work_mutex_);
  collect();
  std::map<uintptr_t, BlockState> blocks;
  const auto add = [&](const Block& block, Use use) {
    const auto address = reinterpret_cast<uintptr_t>(block.extent.address);
    blocks.emplace(address,
                   BlockState{address, block.extent.size, block.requested, use, block.origin});
  };
  const std::scoped_lock table(table_mutex_);
  for (const auto& [address, block] : live_) {
    add(block, Use::kAllocated);
  }
  for (const auto* list : {&freed_, &waiting_}) {
    for (const Block& block : *list) {
      add(block, Use::kAwaitingFree);
    }
  }

  Snapshot result{pools_.segments(), trace().read()};
  for (SegmentState& segment : result.segments) {
    uintptr_t cursor = segment.address;
    const uintptr_t end = cursor + segment.size;
    for (auto next = blocks.lower_bound(cursor); cursor < end;) {
      const uintptr_t gap_end = next == blocks.end() ? end : std::min(next->first, end);
      segment.blocks.push_back(cursor < gap_end
                                   ? BlockState{cursor, gap_end - cursor, 0, Use::kInactive, {}}
                                   : (next++)->second);
      cursor += segment.blocks.back().size;
    }
  }
  return result;
}

}  // namespace npu::core::memory
