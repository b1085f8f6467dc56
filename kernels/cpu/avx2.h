// The operations of cpu/vector.h that need AVX2, FMA and F16C intrinsics.
#pragma once

namespace mta::MTA_TARGET {

using D = __m256d;

// Returns the low 16 bits of each lane, packed contiguously.
inline __m128i pack_low_halves(U x) {
  const __m256i halves = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi64x(0x0d0c090805040100));
  return _mm256_castsi256_si128(_mm256_permute4x64_epi64(halves, 0x08));
}

inline F fused_multiply_add(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
inline D fused_multiply_add(D a, D b, D c) { return _mm256_fmadd_pd(a, b, c); }
// GCC compiles the generic versions in numerics.h to a comparison and a blend if one argument is a constant.
inline F maximum(F a, F b) { return _mm256_max_ps(a, b); }
inline F maximum(F a, float b) { return maximum(a, broadcast(b)); }
inline F minimum(F a, F b) { return _mm256_min_ps(a, b); }
inline F minimum(F a, float b) { return minimum(a, broadcast(b)); }
inline F square_root(F x) { return _mm256_sqrt_ps(x); }
inline D widen_low_half(F x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
inline D widen_high_half(F x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }
inline F half_to_float(U x) { return _mm256_cvtph_ps(pack_low_halves(x)); }
inline U float_to_half(F x) { return U(_mm256_cvtepu16_epi32(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT))); }

template <int kDistance>
inline U swap_lanes(U x) {
  if constexpr (kDistance == 4) return U(_mm256_permute4x64_epi64(__m256i(x), 0x4e));
  return U(_mm256_shuffle_epi32(__m256i(x), kDistance == 2 ? 0x4e : 0xb1));
}

inline bool is_any_at_least(U x, u32 limit) { return _mm256_movemask_ps(__m256(x >= limit)); }

inline U widen(const u32* src) { return read_unaligned<U>(src); }
inline U widen(const u16* src) { return U(_mm256_cvtepu16_epi32(read_unaligned<__m128i>(src))); }
inline U widen(const i16* src) { return U(_mm256_cvtepi16_epi32(read_unaligned<__m128i>(src))); }
inline U widen(const u8* src) { return U(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read_unaligned<i64>(src)))); }
inline U widen(const i8* src) { return U(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read_unaligned<i64>(src)))); }

// Filling a whole register takes half as many shuffles as narrowing each vector alone.
template <class T>
constexpr int kVectorsPerNarrow = 4 / sizeof(T);

// Packing works within each half of a register, so a permutation has to restore the order.
template <class T>
inline void narrow(T* dst, const U* x) {
  constexpr bool kIsSigned = T(-1) < 0;
  if constexpr (sizeof(T) == 4) write_unaligned(dst, *x);
  if constexpr (sizeof(T) == 2) {
    const u32 mask = kIsSigned ? 0xffffu : ~0u;
    const __m256i halves = _mm256_packus_epi32(__m256i(x[0] & mask), __m256i(x[1] & mask));
    write_unaligned(dst, _mm256_permute4x64_epi64(halves, 0xd8));
  }
  if constexpr (sizeof(T) == 1) {
    const __m256i low = _mm256_packs_epi32(__m256i(x[0]), __m256i(x[1]));
    const __m256i high = _mm256_packs_epi32(__m256i(x[2]), __m256i(x[3]));
    const __m256i bytes = kIsSigned ? _mm256_packs_epi16(low, high) : _mm256_packus_epi16(low, high);
    write_unaligned(dst, _mm256_permutevar8x32_epi32(bytes, __m256i(U{0, 4, 1, 5, 2, 6, 3, 7})));
  }
}

constexpr int kVectorsPerPack = 4;

// Writes the low four bits of each lane.
inline void narrow_packed(u8* dst, const U* x) {
  i8 bytes[32];
  narrow(bytes, x);
  const __m256i low_bits = read_unaligned<__m256i>(bytes) & _mm256_set1_epi8(15);
  const __m256i pairs = _mm256_maddubs_epi16(low_bits, _mm256_set1_epi16(0x1001));
  write_unaligned(dst, _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1)));
}

// Returns function(index), for a function that depends only on the low three bits of `index`. Its table fits in one
// register.
template <class Function>
inline F evaluate_tabulated(Function function, U index) {
  return _mm256_permutevar8x32_ps(function(get_lane_indices()), __m256i(index));
}

}  // namespace mta::MTA_TARGET
