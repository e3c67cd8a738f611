#pragma once

#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "core/memory/pools.h"
#include "core/memory/progress.h"

namespace npu::core::memory {

// One device's live blocks, and all that is the same under every kind of allocator: padding, frees
// that wait for queued work, the retry, and the error when memory has run out. Thread-safe.
class Heap {
 public:
  Heap(int device, const Settings& settings, size_t limit);

  void* allocate(size_t bytes, cann::StreamHandle stream, const Origin& origin);
  // These three return false if the address is not that of a live block, and never wait.
  bool free(void* address);
  bool record_stream(void* address, const Stream& stream);
  bool erase_stream(void* address, const Stream& stream);
  void empty_cache();

  void set_limit(size_t bytes);
  size_t limit();
  std::optional<Extent> segment_of(void* address);
  MemoryStats stats();
  Snapshot snapshot();
  Statistics& statistics() { return accounts_.statistics; }
  Trace& trace() { return accounts_.trace; }

  template <typename Use>
  auto with_pools(const Use& use) {
    const std::scoped_lock lock(work_mutex_);
    return use(pools_);
  }

 private:
  struct Block {
    Extent extent;
    size_t requested;
    Resource* owner;
    Origin origin;
    // The streams that must finish with it before its owner may have it back...
    std::vector<Stream> streams{};
    // ...each of which becomes a mark once it has been freed.
    std::vector<std::pair<Progress*, uint64_t>> marks{};
  };

  void collect();
  void mark_freed_blocks();
  void return_finished_blocks();
  void reclaim(Resource* also);
  void count_allocated(const Block& block, int sign);
  void count_active(const Block& block, int sign);
  [[noreturn]] void throw_out_of_memory(size_t bytes, cann::StreamHandle stream,
                                        const Origin& origin);

  const bool from_plugin_;
  Accounts accounts_;

  // Held while calling the runtime or waiting for it. It guards the resources, the budget and the
  // segments too.
  std::mutex work_mutex_;
  Pools pools_;
  std::vector<Block> waiting_;
  std::map<cann::StreamHandle, Progress> progress_;

  // Held briefly, so that a free never waits behind an allocation that waits for the freeing
  // thread.
  std::mutex table_mutex_;
  std::unordered_map<void*, Block> live_;
  std::vector<Block> freed_;
};

}  // namespace npu::core::memory
