#pragma once

#include <map>
#include <set>
#include <tuple>

#include "core/memory/resource.h"

namespace npu::core::memory {

// Serves every block from one reservation, which it makes at the first request and never returns.
// A freed block is at once free for its own stream, and for the others after `release_cached`.
class Arena final : public Resource {
 public:
  // It refuses to reserve unless `headroom` bytes of the device stay free.
  Arena(int device, Resource& upstream, size_t size, size_t headroom)
      : device_(device), upstream_(upstream), size_(size), headroom_(headroom) {}

  Extent allocate(const Extent& request) override;
  void free(const Extent& extent) override;
  bool stream_ordered() const override { return true; }
  void release_cached() override;

 private:
  // A gap's stream is the one that may still be using it, or null.
  using Gaps = std::map<std::byte*, Extent>;

  void reserve(cann::StreamHandle stream);
  Gaps::iterator best_fit(cann::StreamHandle stream, size_t size);
  void add_gap(Extent gap);
  Extent take_gap(Gaps::iterator gap);

  const int device_;
  Resource& upstream_;
  const size_t size_;
  const size_t headroom_;
  bool reserved_ = false;
  Gaps gaps_;
  std::set<std::tuple<cann::StreamHandle, size_t, std::byte*>> by_size_;
};

}  // namespace npu::core::memory
