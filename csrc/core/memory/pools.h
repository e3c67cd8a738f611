#pragma once

#include <map>
#include <vector>

#include "core/memory/stacks.h"

namespace npu::core::memory {

// One device's allocator and its pools, and which of them an allocation goes to.
class Pools {
 public:
  Pools(Accounts& accounts, const Settings& settings)
      : accounts_(accounts), main_(accounts, settings) {}

  Resource& resource_for(cann::StreamHandle stream) const;
  // Spares the pools that somebody holds, except for `also`.
  void release_cached(Resource* also = nullptr);

  void hold(PoolId id, const std::optional<Plugin>& plugin);
  void release(PoolId id);
  int holders(PoolId id) const;
  void begin(PoolId id, std::function<bool(cann::StreamHandle)> applies);
  void end(PoolId id);

  // Everything reserved, in order, with no blocks. An arena is cut around the pools within it.
  std::vector<SegmentState> segments() const;

 private:
  struct Pool {
    Stack stack;
    int holders = 0;
  };

  struct Route {
    PoolId id;
    std::function<bool(cann::StreamHandle)> applies;
  };

  Accounts& accounts_;
  Stack main_;
  std::map<PoolId, Pool> pools_;
  std::vector<Route> routes_;  // newest first
};

}  // namespace npu::core::memory
