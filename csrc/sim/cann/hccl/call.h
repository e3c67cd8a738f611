// What a rank asks for, and whether the chip can do it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "sim/cann/failure.h"
#include "sim/cann/settings.h"

namespace npu::sim::hccl {

enum class Operator : uint8_t {
  kAllGather,
  kAllReduce,
  kAllToAll,
  kAllToAllV,
  kBarrier,
  kBroadcast,
  kReceive,
  kReduce,
  kReduceScatter,
  kScatter,
  kSend,
};

// The arguments on which ranks must agree.
struct Call {
  Operator kind = Operator::kBarrier;
  uint64_t count = 0;
  DataType type = kInt8;
  ReduceOp op = kSum;
  uint32_t root = 0;  // or the peer of a send or a receive

  bool operator==(const Call&) const = default;
  bool reduces() const;
  size_t bytes() const;
  const char* function() const;
  std::string describe() const;
  // Fails as HCCL does on a count, root, type or operation that it would refuse.
  void check(ChipFamily family, uint32_t ranks) const;
};

size_t size_of(DataType type);

}  // namespace npu::sim::hccl
