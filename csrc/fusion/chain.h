// Runs consecutive float instructions together, a strip of the tile at a time, with the running
// value in the CPU's vector registers. One at a time, each would store a whole tile and the next
// would load it again, and memory would sit idle meanwhile.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "fusion/operations.h"
#include "fusion/prefetch.h"
#include "fusion/program.h"
#include "fusion/simd.h"
#include "fusion/tile.h"

namespace npu::fusion {

class Chain {
 public:
  Chain(Tile& tile, const Instruction* code, Prefetcher& prefetcher)
      : tile_(&tile), code_(code), prefetcher_(&prefetcher) {}

  // Defers an instruction until `flush`. False if it has to run by itself.
  bool append(int32_t value, const Operation& operation);

  void flush() {
    if (count_ != 0) {
      run();
    }
  }

 private:
  // What a step does to the running value. "Reversed" puts the operand on the left, and "uniform"
  // reads one number for each row.
  enum class Action : uint8_t {
    kLoad,
    kSave,
    kStream,
    kCall,
    kSquare,
    kAdd,
    kAddUniform,
    kMultiply,
    kMultiplyUniform,
    kSubtract,
    kSubtractUniform,
    kSubtractReversed,
    kSubtractReversedUniform,
    kDivide,
    kDivideUniform,
    kDivideReversed,
    kDivideReversedUniform,
  };

  struct Step {
    Action action;
    int32_t value;  // that the operand holds
    float* operand;
    int64_t pitch;
    int64_t column_step;  // 0 where every strip has the same operand address
    RunFunction function;
  };

  static constexpr int32_t kNothing = -1;
  static constexpr int kVectorsPerStrip = 8;
  using Strip = std::array<float, kVectorsPerStrip * sizeof(simd::Widest) / sizeof(float)>;

  bool append_store(int32_t value);
  void append_arithmetic(int32_t value, Chaining chaining);
  void push(Action action, int32_t value, const View& view);
  void read(Action action, int32_t value);
  void save();
  void shorten_lives();
  void run();
  template <typename Vector, int kCount>
  int64_t run_strips(int64_t row, int64_t column);

  alignas(kCacheLine) std::array<Strip, 16> strips_{};  // by slot
  Tile* tile_;
  const Instruction* code_;
  Prefetcher* prefetcher_;
  std::array<Step, 96> steps_{};
  size_t count_ = 0;
  int32_t first_ = 0;  // the instructions deferred
  int32_t last_ = 0;
  int32_t running_ = kNothing;    // the value in the vector registers
  bool saved_ = true;             // whether that is in its tile register as well
  uint64_t broadcast_slots_ = 0;  // read again by each strip, so not to be overwritten yet
};

}  // namespace npu::fusion
