#include "core/memory/arena.h"

#include <vector>

#include "core/memory/memory.h"
#include "core/memory/progress.h"
#include "core/memory/readable.h"

namespace npu::core::memory {

Extent Arena::allocate(const Extent& request) {
  if (!reserved_) {
    reserve(request.stream);
  }
  auto found = best_fit(request.stream, request.size);
  if (found == gaps_.end()) {
    found = best_fit(nullptr, request.size);
  }
  if (found == gaps_.end()) {
    return {};
  }
  Extent rest = take_gap(found);
  Extent block = request;
  block.address = rest.address;
  rest.address += request.size;
  rest.size -= request.size;
  if (rest.size > 0) {
    add_gap(rest);
  }
  return block;
}

void Arena::free(const Extent& extent) { add_gap(extent); }

void Arena::release_cached() {
  std::set<cann::StreamHandle> drained{nullptr};
  std::vector<std::byte*> held;
  for (const auto& [address, gap] : gaps_) {
    if (drained.insert(gap.stream).second) {
      wait_for_all_work({device_, gap.stream});
    }
    if (gap.stream != nullptr) {
      held.push_back(address);
    }
  }
  for (std::byte* address : held) {
    Extent gap = take_gap(gaps_.find(address));
    gap.stream = nullptr;
    add_gap(gap);
  }
}

void Arena::reserve(cann::StreamHandle stream) {
  const auto [available, total] = capacity(device_);
  // On a device that could never hold HCCL's buffers, there is nothing to leave room for.
  const size_t headroom = headroom_ < total ? headroom_ : 0;
  Extent whole;
  if (size_ <= available && headroom <= available - size_) {
    whole = upstream_.allocate({.size = size_, .stream = stream});
  }
  if (whole.address == nullptr) {
    const std::string room =
        headroom == 0 ? "" : ", and " + readable(headroom) + " must stay free for HCCL";
    throw OutOfMemory("NPU out of memory. Tried to reserve an arena of " + readable(size_) +
                      " (NPU " + std::to_string(device_) + "; " + readable(available) + " free" +
                      room + "). Lower allocator.limit.");
  }
  reserved_ = true;
  add_gap({.address = whole.address, .size = whole.size});
}

Arena::Gaps::iterator Arena::best_fit(cann::StreamHandle stream, size_t size) {
  const auto found = by_size_.lower_bound({stream, size, nullptr});
  const bool fits = found != by_size_.end() && std::get<0>(*found) == stream;
  return fits ? gaps_.find(std::get<2>(*found)) : gaps_.end();
}

void Arena::add_gap(Extent gap) {
  if (const auto next = gaps_.find(gap.end());
      next != gaps_.end() && next->second.stream == gap.stream) {
    gap.size += take_gap(next).size;
  }
  if (const auto after = gaps_.lower_bound(gap.address); after != gaps_.begin()) {
    if (const auto previous = std::prev(after);
        previous->second.end() == gap.address && previous->second.stream == gap.stream) {
      gap.address = previous->first;
      gap.size += take_gap(previous).size;
    }
  }
  gaps_.emplace(gap.address, gap);
  by_size_.emplace(gap.stream, gap.size, gap.address);
}

Extent Arena::take_gap(Gaps::iterator gap) {
  const Extent taken = gap->second;
  by_size_.erase({taken.stream, taken.size, taken.address});
  gaps_.erase(gap);
  return taken;
}

}  // namespace npu::core::memory
