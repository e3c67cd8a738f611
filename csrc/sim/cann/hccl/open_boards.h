// How ranks find their board when no root info leads them to it, as with a rank table.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "sim/cann/hccl/group.h"

namespace npu::sim::hccl {

// Calls `take_seat` with the oldest board of that identity that still waits for this rank, or else
// with a new one. No other rank on the machine looks for a board meanwhile.
void join_open_board(const std::string& identity, uint32_t rank,
                     const std::function<void(const std::shared_ptr<Group>&)>& take_seat);

}  // namespace npu::sim::hccl
