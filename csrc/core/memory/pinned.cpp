#include "core/memory/pinned.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <map>
#include <mutex>
#include <new>

#include "cann/table.h"
#include "core/context.h"
#include "core/memory/pending_uses.h"

namespace npu::core::pinned {
namespace {

constexpr size_t kSmallestBlock = 512;

struct Block {
  size_t size;
  PendingUses uses{};
};

struct Pool {
  std::mutex mutex;
  std::map<std::byte*, Block, std::greater<>> blocks;
  // By size, oldest first: the oldest is the likeliest to have finished its copies.
  std::multimap<size_t, std::byte*> cached;
  int device = 0;
  Stats stats;

  Block* find(const void* address) {
    const auto* inside = static_cast<const std::byte*>(address);
    const auto found = blocks.lower_bound(inside);
    const bool within = found != blocks.end() && inside < found->first + found->second.size;
    return within ? &found->second : nullptr;
  }

  std::byte* take_cached(size_t size) {
    for (auto [entry, end] = cached.equal_range(size); entry != end; ++entry) {
      if (std::byte* address = entry->second; blocks.at(address).uses.finished()) {
        cached.erase(entry);
        return address;
      }
    }
    return nullptr;
  }

  template <typename Visit>
  void for_each_stat(const Visit& visit) {
    const std::scoped_lock lock(mutex);
    for (Stat* stat : {&stats.allocations, &stats.allocated_bytes, &stats.active_requests,
                       &stats.active_bytes}) {
      visit(*stat);
    }
  }
};

Pool& pool() {
  static auto* instance = new Pool;
  return *instance;
}

void count(Stat& blocks, Stat& bytes, size_t size, int sign) {
  blocks.add(sign);
  bytes.add(sign * static_cast<int64_t>(size));
}

}  // namespace

void* allocate(size_t bytes, int device) {
  if (bytes == 0) {
    return nullptr;
  }
  if (bytes > std::numeric_limits<size_t>::max() / 4) {
    throw std::bad_alloc();
  }
  start();
  const size_t size = std::bit_ceil(std::max(bytes, kSmallestBlock));
  Pool& state = pool();
  const std::scoped_lock lock(state.mutex);
  void* address = state.take_cached(size);
  if (address == nullptr) {
    const DeviceGuard guard(device);
    NPU_CALL(aclrtMallocHost, &address, size);
    state.device = device;
    state.blocks.emplace(static_cast<std::byte*>(address), Block{size});
    count(state.stats.allocations, state.stats.allocated_bytes, size, 1);
  }
  count(state.stats.active_requests, state.stats.active_bytes, size, 1);
  return address;
}

void free(void* address) noexcept {
  if (address == nullptr || in_bad_fork()) {
    return;
  }
  try {
    Pool& state = pool();
    const std::scoped_lock lock(state.mutex);
    Block& block = state.blocks.at(static_cast<std::byte*>(address));
    state.cached.emplace(block.size, static_cast<std::byte*>(address));
    count(state.stats.active_requests, state.stats.active_bytes, block.size, -1);
    block.uses.finished();
  } catch (const std::exception& error) {
    log_ignored("freeing pinned memory", error);
  }
}

bool contains(const void* address) {
  if (!started()) {
    return false;
  }
  const std::scoped_lock lock(pool().mutex);
  return pool().find(address) != nullptr;
}

bool record_stream(const void* address, const Stream& stream) {
  const std::scoped_lock lock(pool().mutex);
  Block* block = pool().find(address);
  if (block != nullptr) {
    block->uses.add(stream);
  }
  return block != nullptr;
}

void empty_cache() {
  if (!started()) {
    return;
  }
  Pool& state = pool();
  const std::scoped_lock lock(state.mutex);
  while (!state.cached.empty()) {
    const auto [size, address] = *state.cached.begin();
    state.blocks.at(address).uses.wait();
    const DeviceGuard guard(state.device);
    NPU_CALL(aclrtFreeHost, static_cast<void*>(address));
    state.blocks.erase(address);
    state.cached.erase(state.cached.begin());
    count(state.stats.allocations, state.stats.allocated_bytes, size, -1);
  }
}

Stats stats() {
  const std::scoped_lock lock(pool().mutex);
  return pool().stats;
}

void reset_peak_stats() {
  pool().for_each_stat([](Stat& stat) { stat.peak = stat.current; });
}

void reset_accumulated_stats() {
  pool().for_each_stat([](Stat& stat) { stat.allocated = stat.freed = 0; });
}

}  // namespace npu::core::pinned
