// How the six dtypes lie in memory. In registers there are only two types: float, which also
// holds float16, bfloat16 and bool (as 0 or 1), and int64_t, which also holds int32.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "fusion/math.h"
#include "fusion/simd.h"

namespace npu::fusion {

template <typename InMemory, typename InRegister>
struct Converted {
  using Stored = InMemory;
  using Held = InRegister;
  static Held widen(Stored x) { return static_cast<Held>(x); }
  static Stored narrow(Held x) { return static_cast<Stored>(x); }
};

using Float32 = Converted<float, float>;
using Int32 = Converted<int32_t, int64_t>;
using Int64 = Converted<int64_t, int64_t>;

struct Bool {
  using Stored = uint8_t;
  using Held = float;
  static Held widen(Stored x) { return x != 0 ? 1.0F : 0.0F; }
  static Stored narrow(Held x) { return x != 0.0F ? 1 : 0; }
};

struct BFloat16 {
  using Stored = uint16_t;
  using Held = float;
  static Held widen(Stored x) { return math::from_bits(uint32_t{x} << 16U); }
  static Stored narrow(Held x) {
    const uint32_t bits = math::to_bits(x);
    const uint32_t nearest_even = (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
    return static_cast<Stored>(std::isnan(x) ? 0x7fc0U : nearest_even);
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Held = float;
  static constexpr uint32_t kRebias = (127U - 15U) << 23U;

  static Held widen(Stored x) {
    const uint32_t magnitude = x & 0x7fffU;
    const uint32_t normal = (magnitude << 13U) + (magnitude >= 0x7c00U ? 2 * kRebias : kRebias);
    const float subnormal = static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F;
    const uint32_t bits = magnitude < 0x400U ? math::to_bits(subnormal) : normal;
    return math::from_bits(bits | ((x & 0x8000U) << 16U));
  }

  static Stored narrow(Held x) {
    const float a = std::fabs(x);
    const uint32_t bits = math::to_bits(a);
    const uint32_t normal = (bits - kRebias + 0xfffU + ((bits >> 13U) & 1U)) >> 13U;
    // Next to 0.5 a float has a subnormal half's spacing, so the addition does the rounding.
    const uint32_t subnormal = math::to_bits(a + 0.5F) - math::to_bits(0.5F);
    uint32_t result = a < 0x1p-14F ? subnormal : normal;
    result = a >= 65520.0F ? 0x7c00U : result;
    result = std::isnan(a) ? 0x7e00U : result;
    return static_cast<Stored>(result | ((math::to_bits(x) >> 16U) & 0x8000U));
  }
};

template <typename D>
void widen_all(typename D::Held* __restrict out, const typename D::Stored* in, int64_t count) {
  int64_t i = 0;
  if constexpr (std::is_same_v<D, Float16>) {
    i = simd::widen_halves(out, in, count);
  }
  for (; i < count; ++i) {
    out[i] = D::widen(in[i]);
  }
}

template <typename D>
void narrow_all(typename D::Stored* __restrict out, const typename D::Held* in, int64_t count) {
  int64_t i = 0;
  if constexpr (std::is_same_v<D, Float16>) {
    i = simd::narrow_to_halves(out, in, count);
  }
  for (; i < count; ++i) {
    out[i] = D::narrow(in[i]);
  }
}

}  // namespace npu::fusion
