// Tells whether the block that some work has touched was freed afterwards.
//
// A weak reference to the tensor's storage would tell that too. But on torch 2.7 it keeps the
// storage's Python object alive, and with it any memory that is shared between processes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

namespace npu::checks {

// It expires when its block is freed.
using Lifetime = std::weak_ptr<const size_t>;

// The blocks that the allocators have handed out. Its lock is never held while another is taken.
class LiveBlocks {
 public:
  void add(uintptr_t address, size_t size) {
    const std::scoped_lock lock(mutex_);
    sizes_[address] = std::make_shared<const size_t>(size);
  }

  void remove(uintptr_t address) {
    const std::scoped_lock lock(mutex_);
    sizes_.erase(address);
  }

  // Returns nothing for memory of which no allocator has told, such as another process's.
  std::optional<Lifetime> lifetime_at(uintptr_t address) {
    const std::scoped_lock lock(mutex_);
    const auto after = sizes_.upper_bound(address);
    if (after == sizes_.begin()) {
      return std::nullopt;
    }
    const auto& [begin, size] = *std::prev(after);
    if (address - begin >= *size) {
      return std::nullopt;
    }
    return Lifetime(size);
  }

 private:
  std::mutex mutex_;
  std::map<uintptr_t, std::shared_ptr<const size_t>> sizes_;
};

// The blocks of this process. blocks.cpp keeps them up to date.
LiveBlocks& live_blocks();

}  // namespace npu::checks
