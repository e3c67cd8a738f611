// float32 functions without branches or calls, so that the compiler vectorises loops over them.
// The polynomials are Chebyshev interpolants on the stated ranges.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "cann/bit_cast.h"

namespace npu::fusion::math {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
// ln 2 in two parts, the first short enough to be multiplied by an exponent exactly.
inline constexpr float kLn2High = 0.693359375F;
inline constexpr float kLn2Low = -2.12194440e-4F;

inline uint32_t to_bits(float x) { return npu::bit_cast<uint32_t>(x); }
inline float from_bits(uint32_t bits) { return npu::bit_cast<float>(bits); }

// Coefficients run from the constant term up.
template <typename... Rest>
float polynomial([[maybe_unused]] float x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return constant;
  } else {
    return constant + (x * polynomial(x, rest...));
  }
}

inline float exp(float x) {
  x = x < -104.0F ? -104.0F : x;
  x = x > 89.0F ? 89.0F : x;
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  constexpr float kShift = 12582912.0F;
  const float shifted = (x * 1.44269504F) + kShift;
  const float n = shifted - kShift;
  const float r = (x - (n * kLn2High)) - (n * kLn2Low);  // |r| <= ln 2 / 2
  const float mantissa =
      polynomial(r, 1.0F, 1.0F, 0.5F, 0.16666577F, 0.0416665546F, 0.00836317763F, 0.00139261818F);
  // 2^n as two factors, which reach the subnormals and infinity.
  const uint32_t exponents = to_bits(shifted) - to_bits(kShift) + (2U * 127U);
  const uint32_t half = exponents >> 1U;
  return mantissa * from_bits(half << 23U) * from_bits((exponents - half) << 23U);
}

inline float log(float x) {
  const bool subnormal = x < std::numeric_limits<float>::min();
  constexpr uint32_t kSqrtHalf = 0x3f3504f3;
  const uint32_t offset = to_bits(subnormal ? x * 0x1p23F : x) - kSqrtHalf;
  const float n = static_cast<float>(static_cast<int32_t>(offset & 0xff800000U)) * 0x1p-23F -
                  (subnormal ? 23.F : 0.F);
  const float m = from_bits((offset & 0x7fffffU) + kSqrtHalf);
  const float s = (m - 1.0F) / (m + 1.0F);  // log m = 2 atanh s
  const float series = s * polynomial(s * s, 2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9);
  float result = (n * kLn2High) + (series + (n * kLn2Low));
  result = x < kInfinity ? result : x;
  result = x == 0.0F ? -kInfinity : result;
  return x < 0.0F ? kNan : result;
}

inline float sigmoid(float x) { return 1.0F / (1.0F + exp(-x)); }

inline float tanh(float x) {
  const float a = std::fabs(x);
  const float near_zero = a * polynomial(a * a, 1.0F, -0.333333303F, 0.133329154F, -0.0538739489F,
                                         0.0211109591F, -0.00626911973F);
  const float elsewhere = 1.0F - (2.0F / (exp(2.0F * a) + 1.0F));
  return std::copysign(a < 0.6F ? near_zero : elsewhere, x);
}

inline float erf(float x) {
  const float a = std::fabs(x);
  const float near_zero =
      a * polynomial(a * a, 1.12837917F, -0.376126267F, 0.112835947F, -0.026854212F, 0.00518908742F,
                     -0.000801686429F, 7.87587508e-05F);
  const float log_erfc =  // on [1, 4]; erf rounds to 1 beyond
      polynomial((a > 4.0F ? 4.0F : a) - 1.0F, -1.84960584F, -2.63895347F, -0.843204155F,
                 -0.0413113347F, 0.00973253801F, -0.00180944884F, 0.00022403049F, -1.32723618e-05F);
  return std::copysign(a < 1.0F ? near_zero : 1.0F - exp(log_erfc), x);
}

// These two pass NaN on from either side, as torch does.
template <typename T>
T maximum(T a, T b) {
  const T larger = a > b ? a : b;
  return a != a ? a : larger;
}

template <typename T>
T minimum(T a, T b) {
  const T smaller = a < b ? a : b;
  return a != a ? a : smaller;
}

}  // namespace npu::fusion::math
