#pragma once

#include <cstddef>
#include <limits>
#include <mutex>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/memory/pending_uses.h"
#include "core/memory/stats.h"

namespace npu::core {

// Splits large segments into blocks, and keeps freed ones for the stream that they came from, whose
// order makes reuse safe without waiting. The sizes are those of torch_npu's allocator.
class CachingAllocator {
 public:
  explicit CachingAllocator(int device) : device_(device) {}

  void* allocate(size_t bytes, cann::StreamHandle stream);
  void free(void* address);
  void record_stream(void* address, const Stream& stream);
  void empty_cache();

  void set_limit(size_t bytes);
  MemoryStats stats();
  void reset_peak_stats();
  void reset_accumulated_stats();

 private:
  // Owned by its segment's list, from `add_segment` until it is merged away or released.
  struct Block {
    cann::StreamHandle stream = nullptr;
    bool small = false;
    size_t size = 0;
    std::byte* address = nullptr;
    size_t requested = 0;
    bool cached = false;
    Block* before = nullptr;
    Block* after = nullptr;
    PendingUses other_streams{};

    bool whole_segment() const { return before == nullptr && after == nullptr; }
  };

  struct BestFit {
    bool operator()(const Block* left, const Block* right) const;
  };

  Block* take_cached(const Block& wanted);
  Block* add_segment(const Block& wanted);
  void trim(Block* block, size_t size);
  void cache(Block* block);
  void uncache(Block* block);
  void recycle(Block* block);
  void recycle_finished();
  void release_cached_segments();
  [[noreturn]] void throw_out_of_memory(size_t bytes);

  const int device_;
  std::mutex mutex_;
  std::set<Block*, BestFit> cached_;
  std::unordered_map<void*, Block*> in_use_;
  // Freed, but other streams may not be done with them.
  std::vector<Block*> draining_;
  size_t limit_ = std::numeric_limits<size_t>::max();
  MemoryStats stats_;
};

}  // namespace npu::core
