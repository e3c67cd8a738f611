#include "fusion/layout.h"

#include <algorithm>
#include <numeric>
#include <span>

namespace npu::fusion {
namespace {

// Shorter rows than this are gathered into longer ones.
constexpr int64_t kShortRow = 32;
// Narrow enough that a tile spans whole cache lines of a transposed tensor.
constexpr int64_t kTransposedColumns = 64;

using Sizes = std::span<const int64_t>;

Sizes take(const int64_t*& words, int64_t count) {
  words += count;
  return {words - count, words};
}

bool is_reduced(const Header& header, size_t axis) {
  return ((header.reduced_axes >> axis) & 1U) != 0;
}

PerAxis broadcast_strides(Sizes shape, Sizes sizes, Sizes strides) {
  PerAxis result{};
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    result[shape.size() - sizes.size() + axis] = sizes[axis] == 1 ? 0 : strides[axis];
  }
  return result;
}

// For an output that has dropped the reduced axes.
PerAxis kept_strides(const Header& header, Sizes shape, Sizes strides) {
  PerAxis result{};
  size_t next = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    result[axis] = is_reduced(header, axis) ? 0 : strides[next++];
  }
  return result;
}

}  // namespace

Layout::Layout(const Header& header, const int64_t* words, int64_t tile_size)
    : tensors(header.tensors) {
  const int64_t rank = *words++;
  const Sizes shape = take(words, rank);
  std::vector<PerAxis> strides;
  strides.reserve(tensors.size());
  for (int i = 0; i < header.tensors; ++i) {
    const Sizes head = take(words, 3);
    tensors[i].data = reinterpret_cast<std::byte*>(head[0]);  // NOLINT(performance-no-int-to-ptr)
    tensors[i].item_size = head[1];
    const Sizes own_sizes = take(words, head[2]);
    const Sizes own_strides = take(words, head[2]);
    const bool dropped_axes = i >= header.inputs + header.full_outputs && head[2] < rank;
    strides.push_back(dropped_axes ? kept_strides(header, shape, own_strides)
                                   : broadcast_strides(shape, own_sizes, own_strides));
  }

  // Whether every tensor steps from the outermost of `axes` into `axis` without a gap.
  const auto continues = [&](const Axes& axes, PerAxis Tensor::* side, size_t axis) {
    const int last = axes.rank - 1;
    for (size_t i = 0; last >= 0 && i < tensors.size(); ++i) {
      if (strides[i][axis] != (tensors[i].*side)[last] * axes.sizes[last]) {
        return false;
      }
    }
    return last >= 0;
  };
  const auto append = [&](Axes& axes, PerAxis Tensor::* side, size_t axis) {
    if (continues(axes, side, axis)) {
      axes.sizes[axes.rank - 1] *= shape[axis];
    } else {
      for (size_t i = 0; i < tensors.size(); ++i) {
        (tensors[i].*side)[axes.rank] = strides[i][axis];
      }
      axes.sizes[axes.rank++] = shape[axis];
    }
    axes.count *= shape[axis];
  };

  // Innermost first. Without a reduction any order will do, so follow the first output's memory.
  std::vector<size_t> order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (header.mode == Mode::kPointwise) {
    std::ranges::sort(order, {}, [&](size_t axis) { return strides[header.inputs][axis]; });
  }
  for (const size_t axis : order) {
    if (shape[axis] == 1) {
      continue;
    }
    bool is_column = false;
    if (header.mode == Mode::kPointwise) {
      is_column = rows.rank == 0 &&
                  (columns.count < kShortRow || continues(columns, &Tensor::column_strides, axis));
    } else {
      // The innermost axis is always a column, so that loads run along memory.
      if (header.mode == Mode::kAccumulate && columns.rank == 0) {
        reduces_rows = !is_reduced(header, axis);
      }
      is_column = is_reduced(header, axis) != reduces_rows;
    }
    append(is_column ? columns : rows, is_column ? &Tensor::column_strides : &Tensor::row_strides,
           axis);
  }
  for (Tensor& tensor : tensors) {
    tensor.varies = tensor.column_strides != PerAxis{};
    for (int axis = 1; axis < columns.rank; ++axis) {
      const int64_t even = tensor.column_strides[axis - 1] * columns.sizes[axis - 1];
      tensor.evenly_spaced = tensor.evenly_spaced && tensor.column_strides[axis] == even;
    }
  }
  reduced_count = reduces_rows ? rows.count : columns.count;
  cut_into_tiles(header.mode, tile_size);
}

void Layout::cut_into_tiles(Mode mode, int64_t tile_size) {
  tile_columns =
      mode == Mode::kWholeRows ? columns.count : std::clamp<int64_t>(columns.count, 1, tile_size);
  if (mode == Mode::kPointwise && std::ranges::any_of(tensors, &Tensor::is_transposed)) {
    tile_columns = std::min(tile_columns, kTransposedColumns);
  }
  column_blocks = ceil_div(columns.count, tile_columns);
  if (rows.count == 0) {
    return;
  }
  if (mode != Mode::kAccumulate || reduces_rows) {
    tile_rows = std::clamp<int64_t>(tile_size / tile_columns, 1, rows.sizes[0]);
  }
  blocks_per_run = ceil_div(rows.sizes[0], tile_rows);
  row_blocks = rows.count / rows.sizes[0] * blocks_per_run;
}

}  // namespace npu::fusion
