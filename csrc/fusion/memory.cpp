#include <cstring>
#include <type_traits>

#include "fusion/dtypes.h"
#include "fusion/operations.h"
#include "fusion/store.h"

namespace npu::fusion {
namespace {

template <typename D>
void read_run(typename D::Held* __restrict out, const typename D::Stored* in, int64_t stride,
              int64_t length) {
  if (stride == 1) {
    widen_all<D>(out, in, length);
  } else {
    for (int64_t i = 0; i < length; ++i) {
      out[i] = D::widen(in[i * stride]);
    }
  }
}

template <typename D>
View load(Tile& tile, const Instruction& instruction) {
  const Tensor& tensor = tile.tensor(instruction);
  const auto* start = tile.row_start<const typename D::Stored>(tensor);
  const int64_t pitch = tile.rows == 1 ? 0 : tensor.row_strides[0];
  const int64_t stride = tensor.column_strides[0];
  if constexpr (std::is_same_v<typename D::Stored, typename D::Held>) {
    if (tensor.has_dense_rows()) {
      return {start + tile.first_column, pitch, true};  // used where it lies
    }
  }
  auto* out = tile.target<typename D::Held>(instruction);
  const int64_t rows = pitch == 0 ? 1 : tile.rows;
  if (!tensor.varies) {
    read_run<D>(out, start, pitch, rows);
    return {out, pitch == 0 ? 0 : 1, false};
  }
  tile.for_each_run(tensor, [&](int64_t column, int64_t offset, int64_t length) {
    if (tensor.is_transposed() && rows > 1) {
      for (int64_t i = 0; i < length; ++i) {
        for (int64_t row = 0; row < rows; ++row) {
          out[(row * tile.columns) + column + i] = D::widen(start[row + offset + (i * stride)]);
        }
      }
      return;
    }
    for (int64_t row = 0; row < rows; ++row) {
      read_run<D>(out + (row * tile.columns) + column, start + (row * pitch) + offset, stride,
                  length);
    }
  });
  return {out, pitch == 0 ? 0 : tile.columns, true};
}

template <typename D>
View store(Tile& tile, const Instruction& instruction) {
  write<D>(tile, tile.tensor(instruction), tile.source(instruction));
  return {};
}

template <typename Passed, typename Held>
View number(Tile& tile, const Instruction& instruction) {
  Passed passed;
  std::memcpy(&passed, tile.numbers + (instruction.index * sizeof(Passed)), sizeof(Passed));
  auto* out = tile.target<Held>(instruction);
  *out = static_cast<Held>(passed);
  return {out, 0, false};
}

template <typename D>
void add_dtype(Operations& table, const std::string& name) {
  constexpr bool kChains = std::is_same_v<D, Float32>;
  table.push_back({"load." + name, load<D>, nullptr, kChains ? Chaining::kLoad : Chaining::kNone});
  table.push_back(
      {"store." + name, store<D>, nullptr, kChains ? Chaining::kStore : Chaining::kNone});
}

}  // namespace

void add_memory_operations(Operations& table) {
  add_dtype<Bool>(table, "bool");
  add_dtype<Float16>(table, "float16");
  add_dtype<BFloat16>(table, "bfloat16");
  add_dtype<Float32>(table, "float32");
  add_dtype<Int32>(table, "int32");
  add_dtype<Int64>(table, "int64");
  table.push_back({"number.float", number<double, float>});
  table.push_back({"number.int", number<int64_t, int64_t>});
}

}  // namespace npu::fusion
