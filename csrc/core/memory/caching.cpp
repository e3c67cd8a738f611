#include "core/memory/caching.h"

#include <tuple>

#include "core/memory/progress.h"

namespace npu::core::memory {
namespace {

constexpr size_t kLargestSharingBlock = 10 * kMiB;
constexpr size_t kSmallSegment = 2 * kMiB;
constexpr size_t kSharedSegment = 20 * kMiB;

size_t segment_size(size_t block_size) {
  if (block_size <= kLargestSmallBlock) {
    return kSmallSegment;
  }
  return block_size < kLargestSharingBlock ? kSharedSegment : round_up(block_size, kSmallSegment);
}

}  // namespace

bool Caching::BestFit::operator()(const Extent& left, const Extent& right) const {
  return std::tie(left.stream, left.small, left.size, left.address) <
         std::tie(right.stream, right.small, right.size, right.address);
}

Extent Caching::allocate(const Extent& request) {
  Block* block = take_cached(request);
  if (block == nullptr) {
    block = add_segment(request);
  }
  if (block == nullptr) {
    return {};
  }
  trim(*block, request.size);
  return block->extent;
}

void Caching::free(const Extent& extent) {
  auto entry = blocks_.find(extent.address);
  if (const auto next = std::next(entry);
      extent.end() != entry->second.segment.end() && next->second.cached) {
    set_cached(next->second, false);
    entry->second.extent.size += next->second.extent.size;
    blocks_.erase(next);
  }
  if (extent.address != entry->second.segment.address && std::prev(entry)->second.cached) {
    const auto previous = std::prev(entry);
    set_cached(previous->second, false);
    previous->second.extent.size += entry->second.extent.size;
    blocks_.erase(entry);
    entry = previous;
  }
  set_cached(entry->second, true);
}

void Caching::release_cached() {
  std::set<cann::StreamHandle> drained;
  for (const Extent& extent : std::vector(cached_.begin(), cached_.end())) {
    if (Block& block = blocks_.at(extent.address); block.whole_segment()) {
      if (!upstream_.stream_ordered() && drained.insert(extent.stream).second) {
        wait_for_all_work({device_, extent.stream});
      }
      upstream_.free(block.segment);
      set_cached(block, false);
      blocks_.erase(extent.address);
    }
  }
  upstream_.release_cached();
}

std::vector<Extent> Caching::segments() const {
  std::vector<Extent> result;
  for (const auto& [address, block] : blocks_) {
    if (address == block.segment.address) {
      result.push_back(block.segment);
    }
  }
  return result;
}

Caching::Block* Caching::take_cached(const Extent& request) {
  const auto found = cached_.lower_bound(request);
  if (found == cached_.end() || found->stream != request.stream || found->small != request.small) {
    return nullptr;
  }
  Block& block = blocks_.at(found->address);
  set_cached(block, false);
  return &block;
}

Caching::Block* Caching::add_segment(const Extent& request) {
  Extent wanted = request;
  wanted.size = segment_size(request.size);
  const Extent segment = upstream_.allocate(wanted);
  if (segment.address == nullptr) {
    return nullptr;
  }
  return &blocks_.emplace(segment.address, Block{segment, segment}).first->second;
}

void Caching::trim(Block& block, size_t size) {
  Extent rest = block.extent;
  rest.address += size;
  rest.size -= size;
  if (rest.small ? rest.size >= kGranule : rest.size > kLargestSmallBlock) {
    block.extent.size = size;
    set_cached(blocks_.emplace(rest.address, Block{rest, block.segment}).first->second, true);
  }
}

void Caching::set_cached(Block& block, bool cached) {
  block.cached = cached;
  if (cached) {
    cached_.insert(block.extent);
  } else {
    cached_.erase(block.extent);
  }
  if (!block.whole_segment()) {
    const int sign = cached ? 1 : -1;
    statistics_.update([&](MemoryStats& stats) {
      stats.inactive_split.add(sign, block.extent.small);
      stats.inactive_split_bytes.add(sign * signed_size(block.extent.size), block.extent.small);
    });
  }
}

}  // namespace npu::core::memory
