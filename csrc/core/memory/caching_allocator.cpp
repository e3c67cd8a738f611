#include "core/memory/caching_allocator.h"

#include <iomanip>
#include <sstream>
#include <tuple>

#include "cann/table.h"
#include "core/context.h"
#include "core/memory/memory.h"

namespace npu::core {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kTail = 32;
constexpr size_t kGranule = 512;
constexpr size_t kLargestSmallBlock = kMiB;
constexpr size_t kLargestSharingBlock = 10 * kMiB;
constexpr size_t kSmallSegment = 2 * kMiB;
constexpr size_t kSharedSegment = 20 * kMiB;

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

size_t segment_size(size_t block_size) {
  if (block_size <= kLargestSmallBlock) {
    return kSmallSegment;
  }
  return block_size < kLargestSharingBlock ? kSharedSegment : round_up(block_size, kSmallSegment);
}

int64_t signed_size(size_t size) { return static_cast<int64_t>(size); }

std::string readable(size_t bytes) {
  const bool large = bytes >= 1024 * kMiB;
  std::ostringstream text;
  text << std::fixed << std::setprecision(2)
       << static_cast<double>(bytes) / static_cast<double>(large ? 1024 * kMiB : kMiB)
       << (large ? " GiB" : " MiB");
  return text.str();
}

}  // namespace

bool CachingAllocator::BestFit::operator()(const Block* left, const Block* right) const {
  return std::tie(left->stream, left->small, left->size, left->address) <
         std::tie(right->stream, right->small, right->size, right->address);
}

void* CachingAllocator::allocate(size_t bytes, cann::StreamHandle stream) {
  const std::scoped_lock lock(mutex_);
  if (bytes > std::numeric_limits<size_t>::max() / 4) {
    throw_out_of_memory(bytes);
  }
  recycle_finished();
  const size_t size = round_up(bytes + kTail, kGranule);
  const Block wanted{.stream = stream, .small = size <= kLargestSmallBlock, .size = size};
  Block* block = take_cached(wanted);
  if (block == nullptr) {
    block = add_segment(wanted);
  }
  if (block == nullptr) {
    ++stats_.num_alloc_retries;
    release_cached_segments();
    block = take_cached(wanted);
  }
  if (block == nullptr) {
    block = add_segment(wanted);
  }
  if (block == nullptr) {
    throw_out_of_memory(bytes);
  }
  trim(block, size);
  block->requested = bytes;
  in_use_.emplace(block->address, block);
  stats_.allocation.add(1, block->small);
  stats_.active.add(1, block->small);
  stats_.allocated_bytes.add(signed_size(block->size), block->small);
  stats_.active_bytes.add(signed_size(block->size), block->small);
  stats_.requested_bytes.add(signed_size(bytes), block->small);
  return block->address;
}

void CachingAllocator::free(void* address) {
  const std::scoped_lock lock(mutex_);
  const auto node = in_use_.extract(address);
  if (node.empty()) {
    throw std::invalid_argument("the address did not come from this device's allocator");
  }
  Block* block = node.mapped();
  stats_.allocation.add(-1, block->small);
  stats_.allocated_bytes.add(-signed_size(block->size), block->small);
  if (block->other_streams.empty()) {
    recycle(block);
  } else {
    draining_.push_back(block);
    block->other_streams.finished();
  }
}

void CachingAllocator::record_stream(void* address, const Stream& stream) {
  const std::scoped_lock lock(mutex_);
  const auto found = in_use_.find(address);
  if (found != in_use_.end() && found->second->stream != stream.handle) {
    found->second->other_streams.add(stream);
  }
}

void CachingAllocator::empty_cache() {
  const std::scoped_lock lock(mutex_);
  release_cached_segments();
}

CachingAllocator::Block* CachingAllocator::take_cached(const Block& wanted) {
  const auto found = cached_.lower_bound(const_cast<Block*>(&wanted));
  if (found == cached_.end() || (*found)->stream != wanted.stream ||
      (*found)->small != wanted.small) {
    return nullptr;
  }
  Block* block = *found;
  uncache(block);
  return block;
}

CachingAllocator::Block* CachingAllocator::add_segment(const Block& wanted) {
  const size_t size = segment_size(wanted.size);
  if (static_cast<size_t>(stats_.reserved_bytes.all.current) + size > limit_) {
    return nullptr;
  }
  const DeviceGuard guard(device_);
  void* address = nullptr;
  try {
    // Every block has its own tail, so the segment needs none.
    if (cann::table().aclrtMallocAlign32 != nullptr) {
      NPU_CALL(aclrtMallocAlign32, &address, size, cann::kHugeFirst);
    } else {
      NPU_CALL(aclrtMalloc, &address, size, cann::kHugeFirst);
    }
  } catch (const cann::Error& error) {
    if (error.code() == cann::kRtOutOfMemory) {
      return nullptr;
    }
    throw;
  }
  stats_.segment.add(1, wanted.small);
  stats_.reserved_bytes.add(signed_size(size), wanted.small);
  return new Block{.stream = wanted.stream,
                   .small = wanted.small,
                   .size = size,
                   .address = static_cast<std::byte*>(address)};
}

void CachingAllocator::trim(Block* block, size_t size) {
  const size_t spare = block->size - size;
  if (block->small ? spare < kGranule : spare <= kLargestSmallBlock) {
    return;
  }
  auto* rest = new Block{.stream = block->stream,
                         .small = block->small,
                         .size = spare,
                         .address = block->address + size,
                         .before = block,
                         .after = block->after};
  if (rest->after != nullptr) {
    rest->after->before = rest;
  }
  block->after = rest;
  block->size = size;
  cache(rest);
}

void CachingAllocator::cache(Block* block) {
  block->cached = true;
  cached_.insert(block);
  if (!block->whole_segment()) {
    stats_.inactive_split.add(1, block->small);
    stats_.inactive_split_bytes.add(signed_size(block->size), block->small);
  }
}

void CachingAllocator::uncache(Block* block) {
  block->cached = false;
  cached_.erase(block);
  if (!block->whole_segment()) {
    stats_.inactive_split.add(-1, block->small);
    stats_.inactive_split_bytes.add(-signed_size(block->size), block->small);
  }
}

void CachingAllocator::recycle(Block* block) {
  stats_.active.add(-1, block->small);
  stats_.active_bytes.add(-signed_size(block->size), block->small);
  stats_.requested_bytes.add(-signed_size(block->requested), block->small);

  const auto absorb_next = [](Block* first) {
    const Block* second = first->after;
    first->size += second->size;
    first->after = second->after;
    if (first->after != nullptr) {
      first->after->before = first;
    }
    delete second;
  };
  if (block->after != nullptr && block->after->cached) {
    uncache(block->after);
    absorb_next(block);
  }
  if (block->before != nullptr && block->before->cached) {
    block = block->before;
    uncache(block);
    absorb_next(block);
  }
  cache(block);
}

void CachingAllocator::recycle_finished() {
  for (size_t index = draining_.size(); index-- > 0;) {
    if (Block* block = draining_[index]; block->other_streams.finished()) {
      draining_[index] = draining_.back();
      draining_.pop_back();
      recycle(block);
    }
  }
}

void CachingAllocator::release_cached_segments() {
  for (Block* block : draining_) {
    block->other_streams.wait();
  }
  recycle_finished();
  for (Block* block : std::vector(cached_.begin(), cached_.end())) {
    if (block->whole_segment()) {
      // aclrtFree does not wait for the work that is still queued on the segment.
      const DeviceGuard guard(device_);
      Stream{device_, block->stream}.synchronize();
      NPU_CALL(aclrtFree, static_cast<void*>(block->address));
      uncache(block);
      stats_.segment.add(-1, block->small);
      stats_.reserved_bytes.add(-signed_size(block->size), block->small);
      delete block;
    }
  }
}

void CachingAllocator::throw_out_of_memory(size_t bytes) {
  ++stats_.num_ooms;
  const memory::Capacity capacity = memory::capacity(device_);
  // Accelerate and torch_npu's users recognise the first sentence.
  std::ostringstream message;
  message << "NPU out of memory. Tried to allocate " << readable(bytes) << " (NPU " << device_
          << "; " << readable(capacity.total) << " total capacity; "
          << readable(stats_.allocated_bytes.all.current) << " already allocated; "
          << readable(capacity.free) << " free; ";
  if (limit_ < capacity.total) {
    message << readable(limit_) << " allowed; ";
  }
  message << readable(stats_.reserved_bytes.all.current)
          << " reserved). Free tensors, or use a smaller batch.";
  throw memory::OutOfMemory(message.str());
}

void CachingAllocator::set_limit(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  limit_ = bytes;
}

MemoryStats CachingAllocator::stats() {
  const std::scoped_lock lock(mutex_);
  return stats_;
}

void CachingAllocator::reset_peak_stats() {
  const std::scoped_lock lock(mutex_);
  stats_.reset_peaks();
}

void CachingAllocator::reset_accumulated_stats() {
  const std::scoped_lock lock(mutex_);
  stats_.reset_accumulated();
}

}  // namespace npu::core
