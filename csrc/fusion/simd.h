// All that depends on the instruction set. Everything else is left to the compiler.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __AVX__
#include <immintrin.h>
#endif

namespace npu::fusion::simd {

#ifdef __AVX512F__
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

using Widest [[gnu::vector_size(kVectorBytes)]] = float;
using Four [[gnu::vector_size(16)]] = float;

inline constexpr bool kCanStream = kVectorBytes > 16;

template <typename Vector>
void store(float* to, Vector value) {
  std::memcpy(to, &value, sizeof(value));
}

// A store that bypasses the caches where it can. `to` is aligned to the vector.
template <typename Vector>
void stream(float* to, Vector value) {
  if constexpr (kCanStream && sizeof(Vector) == kVectorBytes) {
#ifdef __AVX512F__
    _mm512_stream_ps(to, value);
#elif defined(__AVX__)
    _mm256_stream_ps(to, value);
#endif
  } else {
    store(to, value);
  }
}

// Streamed stores are weakly ordered, even on x86.
inline void finish_streaming() {
#ifdef __AVX__
  _mm_sfence();
#endif
}

// The CPU's own float16 conversions. Each returns how many elements it did, from the front.
#ifdef __F16C__
inline int64_t widen_halves(float* out, const uint16_t* in, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(in + i));
    _mm256_storeu_ps(out + i, _mm256_cvtph_ps(halves));
  }
  return i;
}

inline int64_t narrow_to_halves(uint16_t* out, const float* in, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out + i), halves);
  }
  return i;
}
#else
inline int64_t widen_halves(float* /*out*/, const uint16_t* /*in*/, int64_t /*count*/) { return 0; }
inline int64_t narrow_to_halves(uint16_t* /*out*/, const float* /*in*/, int64_t /*count*/) {
  return 0;
}
#endif

}  // namespace npu::fusion::simd
