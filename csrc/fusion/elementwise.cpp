#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <type_traits>
#include <utility>

#include "fusion/dtypes.h"
#include "fusion/math.h"
#include "fusion/operations.h"

namespace npu::fusion {
namespace {

template <typename T>
struct Varying {
  const T* data;
  T operator[](int64_t index) const { return data[index]; }
};

template <typename T>
struct Uniform {
  T value;
  T operator[](int64_t /*index*/) const { return value; }
};

// Calls `body` with each input as Varying or Uniform, which compiles a loop for each combination.
template <typename Body>
[[gnu::always_inline]] inline void specialize(Body body, const bool* /*varies*/) {
  body();
}

template <typename Body, typename T, typename... Rest>
[[gnu::always_inline]] inline void specialize(Body body, const bool* varies, const T* input,
                                              const Rest*... rest) {
  if (*varies) {
    specialize([=](auto... others) { body(Varying<T>{input}, others...); }, varies + 1, rest...);
  } else {
    specialize([=](auto... others) { body(Uniform<T>{*input}, others...); }, varies + 1, rest...);
  }
}

template <typename F, typename Out, typename... Inputs>
[[gnu::flatten]] void loop(Out* __restrict out, int64_t count, Inputs... inputs) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    out[i] = static_cast<Out>(F{}(inputs[i]...));
  }
}

template <typename F, typename Out, typename... In, size_t... kPositions>
View map_at(Tile& tile, const Instruction& instruction,
            std::index_sequence<kPositions...> /*positions*/) {
  const std::array<View, sizeof...(In)> views{tile.source(instruction, kPositions)...};
  const bool by_column = (views[kPositions].varies || ...);
  const bool by_row = ((views[kPositions].pitch != 0) || ...);
  const int64_t width = by_column ? tile.columns : 1;
  int64_t rows = by_row ? tile.rows : 1;
  int64_t length = width;

  std::array varies{(by_column ? views[kPositions].varies : views[kPositions].pitch != 0)...};
  const bool gapless = ((views[kPositions].pitch == (varies[kPositions] ? width : 0)) && ...);
  if (gapless) {
    length *= std::exchange(rows, 1);
  }
  Out* out = tile.target<Out>(instruction);
  for (int64_t row = 0; row < rows; ++row) {
    specialize([=](auto... inputs) { loop<F>(out + (row * width), length, inputs...); },
               varies.data(), views[kPositions].template row<In>(row)...);
  }
  return {out, by_row ? width : 0, by_column};
}

template <typename F, typename Out, typename... In>
View map(Tile& tile, const Instruction& instruction) {
  return map_at<F, Out, In...>(tile, instruction, std::index_sequence_for<In...>{});
}

// Integers wrap around, as in torch.
template <typename F>
struct Wrapping {
  template <typename... T>
  auto operator()(T... x) const {
    if constexpr ((std::is_integral_v<T> && ...)) {
      return F{}(static_cast<uint64_t>(x)...);
    } else {
      return F{}(x...);
    }
  }
};

class Registrar {
 public:
  Registrar(Operations& table, const char* suffix) : table_(&table), suffix_(suffix) {}

  template <typename Out, typename... In, typename F>
  Operation& add(const char* name, F /*function*/, Chaining chaining = Chaining::kNone) {
    Operation operation{std::string(name) + suffix_, map<F, Out, In...>};
    if constexpr (std::is_same_v<Out(In...), float(float)>) {
      operation.chaining = Chaining::kCall;
      operation.on_run = [](float* out, const float* in, int64_t count) {
        loop<F>(out, count, Varying<float>{in});
      };
    } else if constexpr (std::is_same_v<Out, float>) {
      operation.chaining = chaining;
    }
    return table_->emplace_back(operation);
  }

 private:
  Operations* table_;
  const char* suffix_;
};

template <typename T>
void add_for_both_types(Registrar ops) {
  ops.add<T, T>("copy", [](T x) { return x; });
  ops.add<T, T>("neg", Wrapping<std::negate<>>{});
  ops.add<T, T, T>("add", Wrapping<std::plus<>>{}, Chaining::kAdd);
  ops.add<T, T, T>("sub", Wrapping<std::minus<>>{}, Chaining::kSubtract);
  ops.add<T, T, T>("mul", Wrapping<std::multiplies<>>{}, Chaining::kMultiply);
  ops.add<T, T, T>("maximum", [](T a, T b) { return math::maximum(a, b); });
  ops.add<T, T, T>("minimum", [](T a, T b) { return math::minimum(a, b); });
  ops.add<float, T, T>("equal", [](T a, T b) { return a == b ? 1.0F : 0.0F; });
  ops.add<float, T, T>("not_equal", [](T a, T b) { return a != b ? 1.0F : 0.0F; });
  ops.add<float, T, T>("less", [](T a, T b) { return a < b ? 1.0F : 0.0F; });
  ops.add<float, T, T>("less_equal", [](T a, T b) { return a <= b ? 1.0F : 0.0F; });
  ops.add<T, float, T, T>("select", [](float test, T a, T b) { return test != 0.0F ? a : b; });
  ops.add<float, T>("to_bool", [](T x) { return x != 0 ? 1.0F : 0.0F; });
}

void round_to_float16(float* out, const float* in, int64_t count) {
  std::array<uint16_t, 256> halves;
  for (int64_t first = 0; first < count; first += std::ssize(halves)) {
    const int64_t length = std::min<int64_t>(std::ssize(halves), count - first);
    narrow_all<Float16>(halves.data(), in + first, length);
    widen_all<Float16>(out + first, halves.data(), length);
  }
}

void add_for_floats(Registrar ops) {
  using T = float;
  ops.add<T, T>("abs", [](T x) { return std::fabs(x); });
  ops.add<T, T>("sqrt", [](T x) { return std::sqrt(x); });
  ops.add<T, T>("rsqrt", [](T x) { return 1.0F / std::sqrt(x); });
  ops.add<T, T>("reciprocal", [](T x) { return 1.0F / x; });
  ops.add<T, T>("exp", [](T x) { return math::exp(x); });
  ops.add<T, T>("log", [](T x) { return math::log(x); });
  ops.add<T, T>("tanh", [](T x) { return math::tanh(x); });
  ops.add<T, T>("sigmoid", [](T x) { return math::sigmoid(x); });
  ops.add<T, T>("erf", [](T x) { return math::erf(x); });
  ops.add<T, T>("round", [](T x) { return std::nearbyint(x); });
  ops.add<T, T>("floor", [](T x) { return std::floor(x); });
  ops.add<T, T>("ceil", [](T x) { return std::ceil(x); });
  ops.add<T, T>("trunc", [](T x) { return std::trunc(x); });
  ops.add<T, T>("isfinite", [](T x) { return std::fabs(x) < math::kInfinity ? 1.0F : 0.0F; });
  ops.add<T, T>("logical_not", [](T x) { return 1.0F - x; });
  ops.add<T, T, T>("div", std::divides<>{}, Chaining::kDivide);
  ops.add<T, T, T>("pow", [](T a, T b) { return std::pow(a, b); });
  ops.add<T, T>("to_float16", [](T x) { return Float16::widen(Float16::narrow(x)); }).on_run =
      round_to_float16;
  ops.add<T, T>("to_bfloat16", [](T x) { return BFloat16::widen(BFloat16::narrow(x)); });
  ops.add<int64_t, T>("to_int64", [](T x) {
    return std::fabs(x) < 0x1p63F ? static_cast<int64_t>(x) : std::numeric_limits<int64_t>::min();
  });
}

void add_for_integers(Registrar ops) {
  using T = int64_t;
  ops.add<T, T>("abs", [](T x) { return x < 0 ? -static_cast<uint64_t>(x) : x; });
  ops.add<T, T>("to_int32", [](T x) { return Int32::narrow(x); });
  ops.add<float, T>("to_float32", [](T x) { return x; });
}

}  // namespace

void add_elementwise_operations(Operations& table) {
  add_for_both_types<float>({table, ".float"});
  add_for_both_types<int64_t>({table, ".int"});
  add_for_floats({table, ".float"});
  add_for_integers({table, ".int"});
}

}  // namespace npu::fusion
