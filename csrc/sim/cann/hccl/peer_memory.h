#pragma once

#include <list>
#include <memory>

#include "sim/cann/hccl/group.h"

namespace npu::sim::hccl {

// Bytes of a peer, mapped for as long as this lasts.
struct View {
  std::shared_ptr<const void> owner;
  const std::byte* data = nullptr;
};

Location location_of(const Span& span, size_t size);

// Reads the device memory of one rank, which may be in this process or another.
class PeerMemory {
 public:
  PeerMemory(const AddressSpace& local, const Seat& seat, uint32_t rank);

  View view(const Location& location);

 private:
  const AddressSpace& local_;
  std::optional<File> file_;
  // By allocation, latest first. A file offset is never used twice, so none goes stale.
  std::list<std::pair<uint64_t, std::shared_ptr<Mapping>>> recent_;
};

}  // namespace npu::sim::hccl
