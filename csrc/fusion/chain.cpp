#include "fusion/chain.h"

#include <cstring>
#include <span>
#include <utility>

namespace npu::fusion {
namespace {

using simd::Four;
using simd::Widest;

constexpr size_t kMostStepsPerInstruction = 4;  // with the save that may end the chain

// What is left of a row after its whole strips is slow, and would dominate a short row.
bool is_worth_chaining(int64_t columns) { return columns >= 256 || columns % 64 == 0; }

uint64_t slot_bit(int32_t slot) { return uint64_t{1} << (static_cast<uint32_t>(slot) % 64U); }

// Unrolled in the source, so that the compiler keeps an array of vectors in registers.
template <int kCount, typename Body>
[[gnu::always_inline]] inline void repeat(Body body) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...> /*indices*/) {
    (body(kIndex), ...);
  }(std::make_index_sequence<kCount>{});
}

}  // namespace

bool Chain::append(int32_t value, const Operation& operation) {
  if (operation.chaining <= Chaining::kLoad || !is_worth_chaining(tile_->columns)) {
    return false;
  }
  const Instruction& instruction = code_[value];
  const bool is_binary = operation.chaining >= Chaining::kAdd;
  if (!tile_->source(instruction).varies && !(is_binary && tile_->source(instruction, 1).varies)) {
    return false;
  }
  if (count_ + kMostStepsPerInstruction > steps_.size() ||
      (broadcast_slots_ & slot_bit(instruction.slot)) != 0) {
    flush();
  }
  if (count_ == 0) {
    first_ = value;
  }
  if (operation.chaining == Chaining::kStore) {
    return append_store(value);
  }
  if (is_binary) {
    append_arithmetic(value, operation.chaining);
  } else {
    save();
    read(Action::kCall, instruction.sources[0]);
    steps_[count_ - 1].function = operation.on_run;
  }
  tile_->values[value] = {tile_->target<float>(instruction), tile_->rows == 1 ? 0 : tile_->columns,
                          true};
  running_ = last_ = value;
  saved_ = false;
  return true;
}

bool Chain::append_store(int32_t value) {
  const Instruction& instruction = code_[value];
  const Tensor& tensor = tile_->tensor(instruction);
  if (!tensor.has_dense_rows()) {
    return false;
  }
  const int32_t source = instruction.sources[0];
  if (running_ != source) {
    save();
    read(Action::kLoad, source);
    running_ = source;
  }
  saved_ = saved_ || code_[source].last_use == value;
  const float* start = tile_->row_start<float>(tensor) + tile_->first_column;
  const int64_t pitch = tensor.row_strides[0];
  const bool aligned =
      (reinterpret_cast<uintptr_t>(start) | (pitch * sizeof(float))) % kCacheLine == 0;
  push(tensor.streamed && aligned ? Action::kStream : Action::kSave, kNothing,
       {start, pitch, true});
  last_ = value;
  return true;
}

void Chain::append_arithmetic(int32_t value, Chaining chaining) {
  auto [first, second, unused] = code_[value].sources;
  const bool reversed = first != running_ && (second == running_ || !tile_->values[first].varies);
  if (reversed) {
    std::swap(first, second);
  }
  const bool squares = chaining == Chaining::kMultiply && first == second;
  if (first != running_ || code_[first].last_use != value || (first == second && !squares)) {
    save();
  }
  if (first != running_) {
    read(Action::kLoad, first);
  }
  if (squares) {
    push(Action::kSquare, kNothing, {});
    return;
  }
  Action action = chaining == Chaining::kAdd ? Action::kAdd : Action::kMultiply;
  if (chaining == Chaining::kSubtract) {
    action = reversed ? Action::kSubtractReversed : Action::kSubtract;
  } else if (chaining == Chaining::kDivide) {
    action = reversed ? Action::kDivideReversed : Action::kDivide;
  }
  const int uniform = tile_->values[second].varies ? 0 : 1;
  read(static_cast<Action>(static_cast<int>(action) + uniform), second);
}

void Chain::push(Action action, int32_t value, const View& view) {
  auto* operand = static_cast<float*>(const_cast<void*>(view.data));
  steps_[count_++] = {action, value, operand, view.pitch, view.varies ? 1 : 0, nullptr};
}

void Chain::read(Action action, int32_t value) {
  const View& view = tile_->values[value];
  if (!view.varies || (view.pitch == 0 && tile_->rows > 1)) {
    broadcast_slots_ |= slot_bit(code_[value].slot);
  }
  push(action, value, view);
}

void Chain::save() {
  if (!saved_) {
    push(Action::kSave, running_, tile_->values[running_]);
    saved_ = true;
  }
}

// A value that nothing after the chain reads needs room for one strip, not for a tile.
void Chain::shorten_lives() {
  for (Step& step : std::span(steps_).first(count_)) {
    if (step.value < first_ || code_[step.value].last_use > last_) {
      continue;
    }
    if (const auto slot = static_cast<size_t>(code_[step.value].slot); slot < strips_.size()) {
      step.operand = strips_[slot].data();
      step.pitch = step.column_step = 0;
    }
  }
}

void Chain::run() {
  save();
  shorten_lives();
  for (int64_t row = 0; row < tile_->rows; ++row) {
    int64_t column = run_strips<Widest, kVectorsPerStrip>(row, 0);
    if (column < tile_->columns) {
      column = run_strips<Widest, 4>(row, column);
      column = run_strips<Widest, 1>(row, column);
      run_strips<float, 1>(row, run_strips<Four, 1>(row, column));
    }
  }
  count_ = 0;
  running_ = kNothing;
  broadcast_slots_ = 0;
}

// Returns the first column that is left over.
template <typename Vector, int kCount>
[[gnu::flatten, gnu::noinline]] int64_t Chain::run_strips(int64_t row, int64_t column) {
  constexpr int64_t kLanes = sizeof(Vector) / sizeof(float);  // NOLINT(bugprone-sizeof-expression)
  constexpr int64_t kLength = kLanes * kCount;
  const int64_t columns = tile_->columns;
  const Step* const end = steps_.data() + count_;
  Vector running[kCount]{};  // std::array drops the attribute

  const auto with_vectors = [&](const float* from, auto update) {
    repeat<kCount>([&](size_t i) {
      Vector operand;
      std::memcpy(&operand, from + (i * kLanes), sizeof(Vector));
      running[i] = update(running[i], operand);
    });
  };
  const auto with_number = [&](float operand, auto update) {
    repeat<kCount>([&](size_t i) { running[i] = update(running[i], operand); });
  };
  const auto replace = [](auto /*old*/, auto operand) { return operand; };
  const auto add = [](auto a, auto b) { return a + b; };
  const auto multiply = [](auto a, auto b) { return a * b; };
  const auto subtract = [](auto a, auto b) { return a - b; };
  const auto subtract_from = [](auto a, auto b) { return b - a; };
  const auto divide = [](auto a, auto b) { return a / b; };
  const auto divide_into = [](auto a, auto b) { return b / a; };

  for (; column + kLength <= columns; column += kLength) {
    prefetcher_->advance(kLength);
    for (const Step* step = steps_.data(); step != end; ++step) {
      float* operand = step->operand + (row * step->pitch) + (column * step->column_step);
      // clang-format off
      switch (step->action) {
        case Action::kLoad: with_vectors(operand, replace); break;
        case Action::kAdd: with_vectors(operand, add); break;
        case Action::kMultiply: with_vectors(operand, multiply); break;
        case Action::kSubtract: with_vectors(operand, subtract); break;
        case Action::kSubtractReversed: with_vectors(operand, subtract_from); break;
        case Action::kDivide: with_vectors(operand, divide); break;
        case Action::kDivideReversed: with_vectors(operand, divide_into); break;
        case Action::kAddUniform: with_number(*operand, add); break;
        case Action::kMultiplyUniform: with_number(*operand, multiply); break;
        case Action::kSubtractUniform: with_number(*operand, subtract); break;
        case Action::kSubtractReversedUniform: with_number(*operand, subtract_from); break;
        case Action::kDivideUniform: with_number(*operand, divide); break;
        case Action::kDivideReversedUniform: with_number(*operand, divide_into); break;
        // clang-format on
        case Action::kSquare:
          repeat<kCount>([&](size_t i) { running[i] *= running[i]; });
          break;
        case Action::kSave:
          repeat<kCount>([&](size_t i) { simd::store(operand + (i * kLanes), running[i]); });
          break;
        case Action::kStream:
          repeat<kCount>([&](size_t i) { simd::stream(operand + (i * kLanes), running[i]); });
          break;
        case Action::kCall: {
          alignas(kCacheLine) std::array<float, kLength> result;
          step->function(result.data(), operand, kLength);
          with_vectors(result.data(), replace);
          break;
        }
      }
    }
  }
  return column;
}

}  // namespace npu::fusion
