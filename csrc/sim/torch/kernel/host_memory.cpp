#include "sim/torch/kernel/host_memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/flat_hash_map.h>

#include <cstring>
#include <mutex>
#include <utility>

#include "sim/cann/control.h"
#include "sim/torch/kernel/drain.h"
#include "sim/torch/kernel/lane.h"

namespace npu::device {
namespace {

// Most allocations below this are scalars that never leave the kernel, and the rest copy quickly.
constexpr size_t kSmallestRedirected = 1024;

thread_local bool redirecting = false;

// The device blocks behind redirected allocations, by host address. raw_allocate hands out the bare
// address and a header in front of the bytes would overlap a neighbour, so it has to be a table.
class LentBlocks {
 public:
  void add(void* host, c10::DataPtr block) {
    const std::scoped_lock lock(mutex_);
    blocks_.emplace(host, std::move(block));
  }

  c10::DataPtr take(void* host) {
    c10::DataPtr block;
    const std::scoped_lock lock(mutex_);
    if (const auto found = blocks_.find(host); found != blocks_.end()) {
      block = std::move(found->second);
      blocks_.erase(found);
    }
    return block;
  }

  static LentBlocks& instance() {
    static auto* blocks = new LentBlocks;
    return *blocks;
  }

 private:
  std::mutex mutex_;
  ska::flat_hash_map<void*, c10::DataPtr> blocks_;
};

c10::DataPtr allocate_writable(size_t bytes) {
  const Redirect suspended(false);
  c10::DataPtr block = lane().allocator()->allocate(bytes);
  // Another thread may have queued a copy from this block, and freed it, since the kernel began.
  drain_current_stream();
  return block;
}

class RedirectingAllocator final : public c10::Allocator {
 public:
  static inline c10::Allocator* original = nullptr;

  c10::DataPtr allocate(size_t bytes) override {
    if (!redirecting || bytes < kSmallestRedirected) {
      return original->allocate(bytes);
    }
    c10::DataPtr block = allocate_writable(bytes);
    void* host = host_address(block.get(), bytes);
    LentBlocks::instance().add(host, std::move(block));
    return {host, host, &release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  static void release(void* host) {
    if (!LentBlocks::instance().take(host)) {
      original->raw_deleter()(host);
    }
  }
};

}  // namespace

void drain_current_stream() { drain_stream(lane().submitted_stream()); }

void* host_address(const void* device_address, size_t bytes) {
  if (device_address == nullptr) {
    return nullptr;
  }
  void* host = npusimHostAddress(device_address, bytes);
  TORCH_CHECK(host != nullptr, npusimLastError());
  return host;
}

c10::Allocator* redirecting_allocator() {
  static auto* allocator = new RedirectingAllocator;
  return allocator;
}

void install_redirecting_allocator() {
  RedirectingAllocator::original = c10::GetCPUAllocator();
  c10::SetCPUAllocator(redirecting_allocator(), /*priority=*/1);
}

Redirect::Redirect(bool enabled) : previous_(std::exchange(redirecting, enabled)) {}

Redirect::~Redirect() { redirecting = previous_; }

c10::DataPtr move_to_device(c10::DataPtr& host, size_t bytes) {
  if (host.get_deleter() == &RedirectingAllocator::release) {
    return LentBlocks::instance().take(host.release_context());
  }
  if (host.get() == nullptr || bytes == 0) {
    return lane().allocator()->allocate(0);
  }
  c10::DataPtr block = allocate_writable(bytes);
  std::memcpy(host_address(block.get(), bytes), host.get(), bytes);
  return block;
}

}  // namespace npu::device
