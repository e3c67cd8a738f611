#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>

#include "sim/cann/failure.h"

namespace npu::sim {

// One visible device and its default context, the only kind of context that is simulated.
class Device {
 public:
  Device(int index, int physical_id, uint64_t capacity)
      : index(index), physical_id(physical_id), capacity(capacity) {}

  const int index;
  const int physical_id;
  const uint64_t capacity;
  // aclrtSetDevice adds one and aclrtResetDevice drops one.
  std::atomic<int64_t> references = 0;

  // Takes bytes out of the capacity, or fails as aclrtMalloc does.
  void charge(uint64_t bytes);
  void refund(uint64_t bytes) { used_ -= bytes; }
  uint64_t used() const { return used_; }

  void open_path_to(const Device& peer) { peers_ |= uint64_t{1} << peer.index; }
  bool has_path_to(const Device& peer) const { return ((peers_ >> peer.index) & 1) != 0; }

  // After a task fails on a stop-on-failure stream, the context runs nothing more.
  void stop(const Failure& cause);
  bool stopped() const { return stopped_; }
  void throw_if_stopped() const;
  void reset();

 private:
  std::atomic<uint64_t> used_ = 0;
  std::atomic<uint64_t> peers_ = 0;
  std::atomic<bool> stopped_ = false;
  mutable std::mutex mutex_;
  std::optional<Failure> stop_cause_;
};

}  // namespace npu::sim
