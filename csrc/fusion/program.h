// The bytecode of one fused stage, as npu_strategy/fusion/_bytecode.py writes it.
// It holds no sizes, so one program serves every shape.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace npu::fusion {

// Instruction i defines value i.
struct Instruction {
  int32_t opcode;
  int32_t slot;                    // the register that it may write
  std::array<int32_t, 3> sources;  // earlier values
  int32_t index;                   // of the tensor or the number that it names
  int32_t accumulator;
  int32_t last_use;  // the last instruction that reads its value
};

enum class Mode : int32_t {
  kPointwise,
  kWholeRows,   // a tile holds all that a reduction covers, so later instructions can use it
  kAccumulate,  // reductions carry over from tile to tile and go straight to memory
};

struct Header {
  Mode mode;
  uint32_t reduced_axes;  // one bit each
  int32_t inputs;         // tensors: the inputs come first,
  int32_t full_outputs;   // then the outputs with the stage's shape,
  int32_t tensors;        // then the reduced ones
  int32_t slots;
  int32_t accumulators;
  int32_t numbers;  // the leading instructions, which need to run only once
  int32_t instructions;
};

struct Program {
  explicit Program(const void* bytecode)
      : header(*static_cast<const Header*>(bytecode)),
        code(reinterpret_cast<const Instruction*>(static_cast<const Header*>(bytecode) + 1),
             header.instructions) {}

  Header header;
  std::span<const Instruction> code;
};

}  // namespace npu::fusion
