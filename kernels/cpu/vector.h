// The CPU's vector types: compiler vector extensions, with intrinsics only for what they lack.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "table.h"

#define MTA_UNROLL _Pragma("GCC unroll 16")
#define MTA_FOR_VECTORS(i) MTA_UNROLL for (int i = 0; i < Span::kVectorCount; ++i)

namespace mta::MTA_TARGET {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

template <class T, int kCount = kLanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};
using F = VectorOf<float>::type;
using U = VectorOf<u32>::type;
using I = VectorOf<int>::type;

inline F broadcast(float x) { return x - F{}; }
inline U broadcast(u32 x) { return x + U{}; }
inline I broadcast(int x) { return x + I{}; }
inline F broadcast(F x) { return x; }
inline U broadcast(U x) { return x; }
inline I broadcast(I x) { return x; }
inline float get_first_lane(F x) { return x[0]; }
inline u32 get_first_lane(U x) { return x[0]; }

inline U to_bits(F x) { return U(x); }
inline F from_bits(U x) { return F(x); }
inline I as_signed(U x) { return I(x); }
inline U as_unsigned(I x) { return U(x); }
inline F to_float(I x) { return __builtin_convertvector(x, F); }
inline I truncate(F x) { return __builtin_convertvector(x, I); }
inline F magnitude(F x) { return from_bits(to_bits(x) & 0x7fffffffu); }

template <class V>
inline V read_unaligned(const void* src) {
  V value;
  __builtin_memcpy(&value, src, sizeof value);
  return value;
}

template <class V>
inline void write_unaligned(void* dst, V value) {
  __builtin_memcpy(dst, &value, sizeof value);
}

inline U get_lane_indices() {
  static constexpr u32 kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read_unaligned<U>(kIndices);
}

}  // namespace mta::MTA_TARGET

#if defined(__AVX512F__)
#include "cpu/avx512.h"
#elif defined(__AVX2__)
#include "cpu/avx2.h"
#else
#include "cpu/baseline.h"
#endif

namespace mta::MTA_TARGET {

// Returns the maximum of all lanes, in every lane.
template <int kDistance = kLanes / 2>
inline U reduce_lane_maximum(U x) {
  const U other = swap_lanes<kDistance>(x);
  x = x > other ? x : other;
  if constexpr (kDistance > 1) return reduce_lane_maximum<kDistance / 2>(x);
  return x;
}

}  // namespace mta::MTA_TARGET
