// The figures behind torch.npu.memory_stats.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace npu::core {

struct Stat {
  int64_t current = 0;
  int64_t peak = 0;
  int64_t allocated = 0;
  int64_t freed = 0;

  void add(int64_t change) {
    current += change;
    peak = std::max(peak, current);
    (change > 0 ? allocated : freed) += change > 0 ? change : -change;
  }
};

struct PooledStat {
  Stat all;
  Stat small_pool;
  Stat large_pool;

  void add(int64_t change, bool small) {
    all.add(change);
    (small ? small_pool : large_pool).add(change);
  }
};

// X(name)
#define NPU_POOLED_STATS(X) \
  X(allocation)             \
  X(segment)                \
  X(active)                 \
  X(inactive_split)         \
  X(allocated_bytes)        \
  X(reserved_bytes)         \
  X(active_bytes)           \
  X(inactive_split_bytes)   \
  X(requested_bytes)

struct MemoryStats {
#define NPU_STAT_MEMBER(name) PooledStat name;
  NPU_POOLED_STATS(NPU_STAT_MEMBER)
#undef NPU_STAT_MEMBER
  int64_t num_alloc_retries = 0;
  int64_t num_ooms = 0;

  void reset_peaks() {
    for_each([](Stat& stat) { stat.peak = stat.current; });
  }

  void reset_accumulated() {
    for_each([](Stat& stat) { stat.allocated = stat.freed = 0; });
    num_alloc_retries = num_ooms = 0;
  }

 private:
  template <typename Visit>
  void for_each(const Visit& visit) {
#define NPU_STAT_ADDRESS(name) &name,  // NOLINT(bugprone-macro-parentheses)
    for (PooledStat* pooled : std::array{NPU_POOLED_STATS(NPU_STAT_ADDRESS)}) {
      visit(pooled->all);
      visit(pooled->small_pool);
      visit(pooled->large_pool);
    }
#undef NPU_STAT_ADDRESS
  }
};

}  // namespace npu::core
