// The host's network, over which HCCL's ranks reach their root before they make a communicator.
#pragma once

#include <cstdint>
#include <optional>

#include "sim/cann/hccl/group.h"

namespace npu::sim::hccl {

// Returns a number that is equal for the processes that share their interfaces and routes.
uint64_t network_namespace();

// Returns the address that HCCL picks in this process, if the host has one that fits HCCL_IF_IP or
// HCCL_SOCKET_IFNAME. As in HCCL, the first address that is found stays for the rest of the
// process.
std::optional<Endpoint> picked_endpoint();
// Returns the same address, or fails and says why there is none.
Endpoint required_endpoint();

// A socket at which the root lets the ranks of other hosts show that they can reach it.
class Listener {
 public:
  explicit Listener(const Endpoint& own);

  const Endpoint& endpoint() const { return endpoint_; }

 private:
  File socket_;
  Endpoint endpoint_;
};

// Fails unless a connection from `own` reaches the listener at `root` within a few seconds.
void require_route(uint32_t rank, const Endpoint& own, const Endpoint& root);

}  // namespace npu::sim::hccl
