// All that depends on the instruction set. Everything else is left to the compiler.
#pragma once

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

}  // namespace npu::fusion::simd
