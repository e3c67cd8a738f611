#include <algorithm>
#include <array>
#include <limits>
#include <type_traits>

#include "fusion/dtypes.h"
#include "fusion/math.h"
#include "fusion/operations.h"
#include "fusion/store.h"

namespace npu::fusion {
namespace {

// What a reduction carries between tiles, so that its error does not grow with its length.
template <typename T>
using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, double>;

struct Sum {
  template <typename T>
  static T identity() {
    return 0;
  }
  template <typename T>
  static T combine(T a, T b) {
    if constexpr (std::is_integral_v<T>) {
      return static_cast<T>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
    } else {
      return a + b;
    }
  }
};

struct Mean : Sum {};

struct Max {
  template <typename T>
  static T identity() {
    using Limits = std::numeric_limits<T>;
    return Limits::has_infinity ? -Limits::infinity() : Limits::min();
  }
  template <typename T>
  static T combine(T a, T b) {
    return math::maximum(a, b);
  }
};

struct Min {
  template <typename T>
  static T identity() {
    using Limits = std::numeric_limits<T>;
    return Limits::has_infinity ? Limits::infinity() : Limits::max();
  }
  template <typename T>
  static T combine(T a, T b) {
    return math::minimum(a, b);
  }
};

template <typename R, typename T>
T conclude(T total, int64_t count) {
  return std::is_same_v<R, Mean> ? total / static_cast<T>(count) : total;
}

template <typename R, int64_t kCount, typename T>
void combine_into(T* __restrict totals, const T* __restrict in) {
#pragma omp simd
  for (int64_t lane = 0; lane < kCount; ++lane) {
    totals[lane] = R::combine(totals[lane], in[lane]);
  }
}

template <typename R, int64_t kCount, typename T>
T fold_halves(T* lanes) {
  if constexpr (kCount == 1) {
    return *lanes;
  } else {
    combine_into<R, kCount / 2>(lanes, lanes + (kCount / 2));
    return fold_halves<R, kCount / 2>(lanes);
  }
}

// The lanes are independent, which lets the compiler vectorise without reordering any sum.
template <typename R, int64_t kLanes, typename T>
T fold(const T* in, int64_t count) {
  T total = R::template identity<T>();
  if constexpr (kLanes == 1) {
    for (int64_t i = 0; i < count; ++i) {
      total = R::combine(total, in[i]);
    }
    return total;
  } else {
    const int64_t whole = count - (count % kLanes);
    if (whole != 0) {
      alignas(kCacheLine) std::array<T, kLanes> lanes;
      lanes.fill(total);
      for (int64_t i = 0; i < whole; i += kLanes) {
        combine_into<R, kLanes>(lanes.data(), in + i);
      }
      total = fold_halves<R, kLanes>(lanes.data());
    }
    return R::combine(total, fold<R, kLanes / 8>(in + whole, count - whole));
  }
}

template <typename R, typename T>
T fold_row(const View& view, int64_t row, int64_t count) {
  const T* in = view.row<T>(row);
  if (view.varies) {
    return fold<R, 64>(in, count);
  }
  if constexpr (!std::is_base_of_v<Sum, R>) {
    return *in;
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<uint64_t>(*in) * count);
  } else {
    return T{0} + (*in * static_cast<T>(count));  // a sum of negative zeros is positive
  }
}

template <typename R, typename T>
View reduce(Tile& tile, const Instruction& instruction) {
  T* out = tile.target<T>(instruction);
  for (int64_t row = 0; row < tile.rows; ++row) {
    const T total = fold_row<R, T>(tile.source(instruction), row, tile.columns);
    out[row] = conclude<R>(total, tile.columns);
  }
  return {out, tile.rows == 1 ? 0 : 1, false};
}

template <typename R, typename T>
View accumulate(Tile& tile, const Instruction& instruction) {
  using W = Wide<T>;
  const View view = tile.source(instruction);
  auto* __restrict totals =
      reinterpret_cast<W*>(tile.accumulators + (instruction.accumulator * tile.accumulator_bytes));
  const int64_t width = tile.layout->reduces_rows ? tile.columns : 1;
  if (tile.starts_sweep) {
    std::fill_n(totals, width, R::template identity<W>());
  }
  if (!tile.layout->reduces_rows) {
    *totals = R::combine(*totals, static_cast<W>(fold_row<R, T>(view, 0, tile.columns)));
    return {};
  }
  for (int64_t row = 0; row < tile.rows; ++row) {
    const T* in = view.row<T>(row);
    for (int64_t i = 0; i < width; ++i) {
      totals[i] = R::combine(totals[i], static_cast<W>(view.varies ? in[i] : *in));
    }
  }
  return {};
}

template <typename R, typename D>
void finish(Tile& tile, const Instruction& instruction, const Partials& partials) {
  using T = D::Held;
  using W = Wide<T>;
  const std::byte* first = partials.first + (instruction.accumulator * tile.accumulator_bytes);
  T* out = tile.target<T>(instruction);
  const int64_t width = tile.layout->reduces_rows ? tile.columns : 1;
  for (int64_t i = 0; i < width; ++i) {
    W total = R::template identity<W>();
    for (int64_t part = 0; part < partials.count; ++part) {
      total = R::combine(total, reinterpret_cast<const W*>(first + (part * partials.spacing))[i]);
    }
    out[i] = static_cast<T>(conclude<R>(total, tile.layout->reduced_count));
  }
  write<D>(tile, tile.tensor(instruction), {out, 0, true});
}

template <typename R>
void add_reduction(Operations& table, const std::string& name) {
  const std::string sweep = "accumulate_" + name;
  table.push_back({name + ".float", reduce<R, float>});
  table.push_back({sweep + ".float32", accumulate<R, float>, finish<R, Float32>});
  table.push_back({sweep + ".float16", accumulate<R, float>, finish<R, Float16>});
  if constexpr (!std::is_same_v<R, Mean>) {
    table.push_back({name + ".int", reduce<R, int64_t>});
    table.push_back({sweep + ".int32", accumulate<R, int64_t>, finish<R, Int32>});
    table.push_back({sweep + ".int64", accumulate<R, int64_t>, finish<R, Int64>});
  }
  if constexpr (!std::is_base_of_v<Sum, R>) {
    table.push_back({sweep + ".bool", accumulate<R, float>, finish<R, Bool>});
  }
}

}  // namespace

void add_reductions(Operations& table) {
  add_reduction<Sum>(table, "sum");
  add_reduction<Mean>(table, "mean");
  add_reduction<Max>(table, "max");
  add_reduction<Min>(table, "min");
}

}  // namespace npu::fusion
