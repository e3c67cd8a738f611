#include "core/memory/pools.h"

#include <algorithm>
#include <stdexcept>

namespace npu::core::memory {

Resource& Pools::resource_for(cann::StreamHandle stream) const {
  for (const Route& route : routes_) {
    if (route.applies(stream)) {
      return pools_.at(route.id).stack.top();
    }
  }
  return main_.top();
}

void Pools::release_cached(Resource* also) {
  for (auto entry = pools_.begin(); entry != pools_.end();) {
    const auto& [stack, holders] = entry->second;
    if (holders == 0 || &stack.top() == also) {
      stack.top().release_cached();
    }
    const bool finished = holders == 0 && stack.cached_segments().empty();
    entry = finished ? pools_.erase(entry) : std::next(entry);
  }
  main_.top().release_cached();
}

void Pools::hold(PoolId id, const std::optional<Plugin>& plugin) {
  auto found = pools_.find(id);
  if (found == pools_.end()) {
    found = pools_.emplace(id, Pool{Stack(accounts_, main_, plugin)}).first;
  }
  ++found->second.holders;
}

void Pools::release(PoolId id) {
  if (holders(id) == 0) {
    throw std::invalid_argument("The memory pool has already been released.");
  }
  if (--pools_.at(id).holders == 0) {
    std::erase_if(routes_, [id](const Route& route) { return route.id == id; });
  }
}

int Pools::holders(PoolId id) const {
  const auto found = pools_.find(id);
  return found == pools_.end() ? 0 : found->second.holders;
}

void Pools::begin(PoolId id, std::function<bool(cann::StreamHandle)> applies) {
  if (std::ranges::find(routes_, id, &Route::id) != routes_.end()) {
    throw std::runtime_error("The memory pool is already in use by another block of code.");
  }
  hold(id, std::nullopt);
  routes_.insert(routes_.begin(), {id, std::move(applies)});
}

void Pools::end(PoolId id) {
  if (std::erase_if(routes_, [id](const Route& route) { return route.id == id; }) == 0) {
    throw std::runtime_error("The memory pool is not in use.");
  }
}

std::vector<SegmentState> Pools::segments() const {
  std::map<std::byte*, std::pair<Extent, PoolId>> pooled;
  for (const auto& [id, pool] : pools_) {
    for (const Extent& extent : pool.stack.cached_segments()) {
      pooled.try_emplace(extent.address, extent, id);
    }
  }
  std::vector<SegmentState> result;
  const auto add = [&](const Extent& like, const std::byte* begin, const std::byte* end,
                       PoolId pool) {
    if (begin < end) {
      result.push_back({reinterpret_cast<uintptr_t>(begin),
                        static_cast<size_t>(end - begin),
                        like.stream,
                        like.small,
                        pool,
                        {}});
    }
  };
  for (const auto& [address, segment] : accounts_.segments) {
    const std::byte* cursor = address;
    for (auto inside = pooled.lower_bound(address);
         inside != pooled.end() && inside->first < segment.end(); ++inside) {
      const auto& [extent, id] = inside->second;
      add(segment, cursor, extent.address, {});
      add(extent, extent.address, extent.end(), id);
      cursor = extent.end();
    }
    add(segment, cursor, segment.end(), {});
  }
  return result;
}

}  // namespace npu::core::memory
