// Folds a stage's shape into a matrix and cuts that into tiles. This is all that a new shape costs.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "fusion/program.h"

namespace npu::fusion {

inline constexpr int kMaxRank = 32;
inline constexpr int64_t kCacheLine = 64;

// One number for each axis of the rows, or of the columns. The innermost axis is first.
using PerAxis = std::array<int64_t, kMaxRank>;

struct Axes {
  int rank = 0;
  PerAxis sizes{1};
  int64_t count = 1;
};

struct Tensor {
  std::byte* data = nullptr;
  int64_t item_size = 0;
  PerAxis row_strides{};  // in elements; 0 where it is broadcast or reduced
  PerAxis column_strides{};
  bool varies = false;        // from column to column
  bool evenly_spaced = true;  // its columns are, however many axes they span
  bool streamed = false;      // written past the caches, without first being read into them

  [[nodiscard]] bool has_dense_rows() const { return evenly_spaced && column_strides[0] == 1; }
  [[nodiscard]] bool is_transposed() const { return column_strides[0] > 1 && row_strides[0] == 1; }
};

struct Layout {
  // `words` holds the stage's rank and sizes, then for each tensor its address, item size, rank,
  // sizes and strides.
  Layout(const Header& header, const int64_t* words, int64_t tile_size);

  Axes rows;
  Axes columns;
  std::vector<Tensor> tensors;
  bool reduces_rows = false;  // otherwise reductions run along each row
  int64_t reduced_count = 1;

  // A tile's rows lie along the innermost row axis, so that they are evenly spaced.
  int64_t tile_rows = 1;
  int64_t tile_columns = 1;
  int64_t blocks_per_run = 0;  // row blocks along that axis
  int64_t row_blocks = 0;
  int64_t column_blocks = 0;

 private:
  void cut_into_tiles(Mode mode, int64_t tile_size);
};

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The offset of the index-th element along `axes`.
inline int64_t offset_of(int64_t index, const Axes& axes, const PerAxis& strides) {
  int64_t offset = 0;
  int axis = 0;
  for (; index != 0 && axis + 1 < axes.rank; ++axis) {
    offset += index % axes.sizes[axis] * strides[axis];
    index /= axes.sizes[axis];
  }
  return offset + (index * strides[axis]);
}

}  // namespace npu::fusion
