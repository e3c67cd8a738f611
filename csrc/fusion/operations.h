// The instruction set. An opcode is a position in this table, which Python looks up by name.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fusion/program.h"
#include "fusion/tile.h"

namespace npu::fusion {

// What the parts of one sweep have accumulated.
struct Partials {
  const std::byte* first;
  int64_t spacing;
  int64_t count;
};

// How an operation takes part in a Chain, which reads what kLoad loads from where it lies.
// The binary ones come last.
enum class Chaining : uint8_t { kNone, kLoad, kStore, kCall, kAdd, kSubtract, kMultiply, kDivide };

using RunFunction = void (*)(float* out, const float* in, int64_t count);

struct Operation {
  std::string name;
  View (*run)(Tile&, const Instruction&);
  // Only where `run` accumulates: combines the parts and writes the result to its tensor.
  void (*finish)(Tile&, const Instruction&, const Partials&) = nullptr;
  Chaining chaining = Chaining::kNone;
  RunFunction on_run = nullptr;  // for kCall
};

using Operations = std::vector<Operation>;

void add_elementwise_operations(Operations& table);
void add_memory_operations(Operations& table);
void add_reductions(Operations& table);

}  // namespace npu::fusion
