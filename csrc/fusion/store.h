// Writes a tile's value to a tensor.
#pragma once

#include <cstdint>

#include "fusion/dtypes.h"
#include "fusion/tile.h"

namespace npu::fusion {

template <typename D>
void write_run(typename D::Stored* __restrict out, int64_t stride, const typename D::Held* in,
               int64_t length) {
  if (stride == 1) {
    narrow_all<D>(out, in, length);
  } else {
    for (int64_t i = 0; i < length; ++i) {
      out[i * stride] = D::narrow(in[i]);
    }
  }
}

template <typename D>
void write(const Tile& tile, const Tensor& tensor, const View& view) {
  auto* start = tile.row_start<typename D::Stored>(tensor);
  const int64_t stride = tensor.column_strides[0];
  for (int64_t row = 0; row < tile.rows; ++row) {
    auto* out = start + (row * tensor.row_strides[0]);
    const auto* in = view.row<typename D::Held>(row);
    if (!tensor.varies) {
      *out = D::narrow(*in);
      continue;
    }
    tile.for_each_run(tensor, [&](int64_t column, int64_t offset, int64_t length) {
      if (view.varies) {
        write_run<D>(out + offset, stride, in + column, length);
      } else {
        const auto element = D::narrow(*in);
        for (int64_t i = 0; i < length; ++i) {
          out[offset + (i * stride)] = element;
        }
      }
    });
  }
}

}  // namespace npu::fusion
