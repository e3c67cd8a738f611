#include "sim/cann/hccl/reduce.h"

#include <array>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "cann/bit_cast.h"

namespace npu::sim::hccl {
namespace {

template <typename T>
struct Plain {
  using Stored = T;
  static T load(T value) { return value; }
  static T store(T value) { return value; }
};

struct BFloat16 {
  using Stored = uint16_t;
  static float load(uint16_t bits) { return npu::bit_cast<float>(uint32_t{bits} << 16); }
  static uint16_t store(float value) {
    const auto bits = npu::bit_cast<uint32_t>(value);
    return std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  }
};

struct Float16 {
  using Stored = uint16_t;
  static float load(uint16_t bits) {
    const uint32_t rest = (bits & 0x7FFFU) << 13;
    // The product moves the exponent's bias from 15 to 127, and normalises subnormals.
    const float size = (bits & 0x7C00) == 0x7C00 ? npu::bit_cast<float>(rest | 0x7F800000U)
                                                 : npu::bit_cast<float>(rest) * 0x1p112F;
    return (bits & 0x8000) != 0 ? -size : size;
  }
  static uint16_t store(float value) {
    const uint32_t sign = (npu::bit_cast<uint32_t>(value) >> 16) & 0x8000;
    const float size = std::fabs(value);
    if (!(size < 65520.0F)) {
      return sign | (std::isnan(value) ? 0x7E00 : 0x7C00);
    }
    if (size < 0x1p-14F) {
      return sign | static_cast<uint32_t>(std::nearbyint(size * 0x1p24F));
    }
    const uint32_t bits = npu::bit_cast<uint32_t>(size) - (112U << 23);
    return sign | ((bits + 0xFFF + ((bits >> 13) & 1)) >> 13);
  }
};

template <ReduceOp kOp, typename T>
T combine(T a, T b) {
  // Integers wrap around.
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  if constexpr (kOp == kSum) {
    return static_cast<T>(static_cast<Wrapping>(a) + static_cast<Wrapping>(b));
  } else if constexpr (kOp == kProduct) {
    return static_cast<T>(static_cast<Wrapping>(a) * static_cast<Wrapping>(b));
  } else {
    const bool is_nan = b != b;
    return (kOp == kMax ? b > a : b < a) || is_nan ? b : a;
  }
}

// A fixed length and a local total let the compiler vectorise, whatever `out` aliases.
template <typename Format, ReduceOp kOp, size_t kLength>
void reduce_block(std::span<const std::byte* const> sources, std::byte* out, size_t first) {
  using Stored = Format::Stored;
  std::array<decltype(Format::load({})), kLength> total;
  const auto* in = reinterpret_cast<const Stored*>(sources[0]) + first;
  for (size_t i = 0; i < kLength; ++i) {
    total[i] = Format::load(in[i]);
  }
  for (const std::byte* source : sources.subspan(1)) {
    in = reinterpret_cast<const Stored*>(source) + first;
    for (size_t i = 0; i < kLength; ++i) {
      total[i] = combine<kOp>(total[i], Format::load(in[i]));
    }
  }
  for (size_t i = 0; i < kLength; ++i) {
    reinterpret_cast<Stored*>(out)[first + i] = Format::store(total[i]);
  }
}

template <typename Format, ReduceOp kOp>
void reduce_with(std::span<const std::byte* const> sources, std::byte* out, size_t count) {
  constexpr size_t kBlock = 64;
  size_t done = 0;
  for (; done + kBlock <= count; done += kBlock) {
    reduce_block<Format, kOp, kBlock>(sources, out, done);
  }
  for (; done < count; ++done) {
    reduce_block<Format, kOp, 1>(sources, out, done);
  }
}

template <typename Format>
void reduce_as(std::span<const std::byte* const> sources, std::byte* out, size_t count,
               ReduceOp op) {
  constexpr std::array kKernels = {reduce_with<Format, kSum>, reduce_with<Format, kProduct>,
                                   reduce_with<Format, kMax>, reduce_with<Format, kMin>};
  kKernels.at(op)(sources, out, count);
}

}  // namespace

void reduce(std::span<const std::byte* const> sources, std::byte* out, size_t count, DataType type,
            ReduceOp op) {
  switch (type) {
    case kInt8:
      return reduce_as<Plain<int8_t>>(sources, out, count, op);
    case kInt16:
      return reduce_as<Plain<int16_t>>(sources, out, count, op);
    case kInt32:
      return reduce_as<Plain<int32_t>>(sources, out, count, op);
    case kInt64:
      return reduce_as<Plain<int64_t>>(sources, out, count, op);
    case kUInt64:
      return reduce_as<Plain<uint64_t>>(sources, out, count, op);
    case kFloat16:
      return reduce_as<Float16>(sources, out, count, op);
    case kBFloat16:
      return reduce_as<BFloat16>(sources, out, count, op);
    case kFloat32:
      return reduce_as<Plain<float>>(sources, out, count, op);
    case kFloat64:
      return reduce_as<Plain<double>>(sources, out, count, op);
    default:
      fail(kHcclNotSupported, "no chip reduces data type ", static_cast<int>(type));
  }
}

}  // namespace npu::sim::hccl
