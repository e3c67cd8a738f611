#include "sim/cann/hccl/peer_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace npu::sim::hccl {
namespace {

constexpr size_t kMappingsKept = 128;

}  // namespace

Location location_of(const Span& span, size_t size) {
  if (size == 0) {
    return {};
  }
  const Region& region = *span.region;
  const auto inside = static_cast<uint64_t>(span.live() - region.host);
  const auto skew = static_cast<uint64_t>(region.host - region.bytes->begin());
  return {.address = region.address + inside,
          .size = size,
          .file_offset = region.file_offset + inside,
          .allocation_offset = region.file_offset - skew,
          .allocation_size = region.imported() ? 0 : region.bytes->size()};
}

PeerMemory::PeerMemory(const AddressSpace& local, const Seat& seat, uint32_t rank) : local_(local) {
  if (seat.process != getpid()) {
    file_.emplace(text("rank ", rank), seat.process, seat.memory_file, "npu-sim-memory", O_RDONLY);
  }
}

View PeerMemory::view(const Location& location) {
  if (location.size == 0) {
    return {};
  }
  if (!file_) {
    const Span span = local_.resolve_device(location.address, location.size, "a rank's buffer");
    return {span.region, span.host};
  }
  if (location.allocation_size == 0) {
    fail(kHcclBadParameter,
         "between processes, the simulator's HCCL cannot read memory that a rank has imported. "
         "Clone the tensor first");
  }
  const auto found = std::ranges::find_if(
      recent_, [&](const auto& entry) { return entry.first == location.allocation_offset; });
  if (found != recent_.end()) {
    recent_.splice(recent_.begin(), recent_, found);
  } else {
    recent_.emplace_front(
        location.allocation_offset,
        std::make_shared<Mapping>(location.allocation_size, PROT_READ, MAP_SHARED,
                                  file_->descriptor(), location.allocation_offset));
    if (recent_.size() > kMappingsKept) {
      recent_.pop_back();
    }
  }
  const auto& mapping = recent_.front().second;
  return {mapping, mapping->begin() + (location.file_offset - location.allocation_offset)};
}

}  // namespace npu::sim::hccl
