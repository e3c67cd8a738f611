// What an instruction sees: one tile of the stage, and the values computed on it so far.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "fusion/layout.h"
#include "fusion/program.h"

namespace npu::fusion {

// A value on one tile, in a register or still in its tensor. Broadcast values stay small.
struct View {
  const void* data;
  int64_t pitch;  // elements from row to row: 0 if all rows are alike, 1 if only rows differ
  bool varies;    // from column to column

  template <typename T>
  [[nodiscard]] const T* row(int64_t index) const {
    return static_cast<const T*>(data) + (index * pitch);
  }
};

struct Tile {
  const Layout* layout;
  const std::byte* numbers;  // eight bytes each: a double or an int64_t
  View* values;
  std::byte* registers;
  int64_t register_bytes;
  std::byte* accumulators;
  int64_t accumulator_bytes;

  int64_t first_row = 0;
  int64_t first_column = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  bool starts_sweep = false;  // the accumulators hold nothing yet

  [[nodiscard]] const View& source(const Instruction& instruction, size_t position = 0) const {
    return values[instruction.sources[position]];
  }

  template <typename T>
  [[nodiscard]] T* target(const Instruction& instruction) const {
    return reinterpret_cast<T*>(registers + (instruction.slot * register_bytes));
  }

  [[nodiscard]] const Tensor& tensor(const Instruction& instruction) const {
    return layout->tensors[instruction.index];
  }

  // Where the tile's first row begins, at the stage's column 0.
  template <typename T>
  [[nodiscard]] T* row_start(const Tensor& tensor) const {
    return reinterpret_cast<T*>(tensor.data) +
           offset_of(first_row, layout->rows, tensor.row_strides);
  }

  // Calls visit(column, offset, length) for each evenly spaced run of the tile's columns.
  template <typename Visit>
  void for_each_run(const Tensor& tensor, Visit visit) const {
    const PerAxis& strides = tensor.column_strides;
    if (tensor.evenly_spaced) {
      visit(0, first_column * strides[0], columns);
      return;
    }
    // Runs may be short, so it divides only where the second axis starts again.
    const Axes& axes = layout->columns;
    const int64_t run = axes.sizes[0];
    for (int64_t column = 0; column < columns;) {
      const int64_t index = first_column + column;
      int64_t skipped = index % run;
      int64_t offset = offset_of(index - skipped, axes, strides);
      for (int64_t i = index / run % axes.sizes[1]; i < axes.sizes[1] && column < columns; ++i) {
        const int64_t length = std::min(columns - column, run - skipped);
        visit(column, offset + (skipped * strides[0]), length);
        column += length;
        offset += strides[1];
        skipped = 0;
      }
    }
  }
};

}  // namespace npu::fusion
