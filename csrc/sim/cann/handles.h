#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>
#include <vector>

#include "sim/cann/failure.h"

namespace npu::sim {

// Handles are serial numbers across all kinds, so that a stale one, or one of another kind, is
// refused instead of reaching whatever took its place.
inline void* new_handle() {
  static std::atomic<uintptr_t> next{0x51'0000'0000};
  return reinterpret_cast<void*>(next.fetch_add(16));  // NOLINT(performance-no-int-to-ptr)
}

// The live objects of one kind.
template <typename T>
class Handles {
 public:
  explicit Handles(const char* kind, int unknown_code = kRtInvalidHandle)
      : kind_(kind), unknown_code_(unknown_code) {}

  void* add(std::shared_ptr<T> object) {
    void* handle = new_handle();
    const std::unique_lock lock(mutex_);
    objects_.emplace(handle, std::move(object));
    return handle;
  }

  std::shared_ptr<T> get(void* handle) const {
    const std::shared_lock lock(mutex_);
    const auto found = objects_.find(handle);
    if (found == objects_.end()) {
      fail(unknown_code_, handle, " is not a live ", kind_);
    }
    return found->second;
  }

  void remove(void* handle) {
    std::unique_lock lock(mutex_);
    const auto destroyed_outside_the_lock = objects_.extract(handle);
    lock.unlock();
  }

  template <typename Predicate>
  std::vector<std::pair<void*, std::shared_ptr<T>>> where(const Predicate& matches) const {
    std::vector<std::pair<void*, std::shared_ptr<T>>> found;
    const std::shared_lock lock(mutex_);
    for (const auto& entry : objects_) {
      if (matches(*entry.second)) {
        found.emplace_back(entry);
      }
    }
    return found;
  }

  size_t size() const {
    const std::shared_lock lock(mutex_);
    return objects_.size();
  }

 private:
  const char* kind_;
  int unknown_code_;
  mutable std::shared_mutex mutex_;
  std::unordered_map<void*, std::shared_ptr<T>> objects_;
};

}  // namespace npu::sim
