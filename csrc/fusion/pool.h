// A bounded pool of executors. An executor is the scratch memory that one call's threads work in.
#pragma once

#include <cstddef>
#include <cstdint>

namespace npu::fusion {

// One for each device of the largest host. Further callers wait their turn.
inline constexpr int kMaxExecutors = 16;

// Holds an executor for as long as it lives.
class Lease {
 public:
  explicit Lease(int64_t bytes);
  ~Lease();
  Lease(const Lease&) = delete;
  Lease(Lease&&) = delete;
  Lease& operator=(const Lease&) = delete;
  Lease& operator=(Lease&&) = delete;

  // Aligned to a cache line.
  [[nodiscard]] std::byte* memory() const { return memory_; }

 private:
  int executor_ = 0;
  std::byte* memory_ = nullptr;
};

// How many executors hold memory.
int executors_made();

}  // namespace npu::fusion
