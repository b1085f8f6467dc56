// The operations of cpu/vector.h that need AVX-512 intrinsics.
#pragma once

namespace mta::MTA_TARGET {

using D = __m512d;

inline F fused_multiply_add(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
inline D fused_multiply_add(D a, D b, D c) { return _mm512_fmadd_pd(a, b, c); }
// GCC compiles the generic versions in numerics.h to a comparison and a blend if one argument is a constant.
inline F maximum(F a, F b) { return _mm512_max_ps(a, b); }
inline F maximum(F a, float b) { return maximum(a, broadcast(b)); }
inline F minimum(F a, F b) { return _mm512_min_ps(a, b); }
inline F minimum(F a, float b) { return minimum(a, broadcast(b)); }
inline F square_root(F x) { return _mm512_sqrt_ps(x); }
inline D widen_low_half(F x) { return _mm512_cvtps_pd(_mm512_castps512_ps256(x)); }
inline D widen_high_half(F x) { return _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)); }
inline F half_to_float(U x) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(x))); }
inline U float_to_half(F x) { return U(_mm512_cvtepu16_epi32(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT))); }

template <int kDistance>
inline U swap_lanes(U x) {
  if constexpr (kDistance == 8) return U(_mm512_shuffle_i32x4(__m512i(x), __m512i(x), 0x4e));
  if constexpr (kDistance == 4) return U(_mm512_shuffle_i32x4(__m512i(x), __m512i(x), 0xb1));
  return U(_mm512_shuffle_epi32(__m512i(x), _MM_PERM_ENUM(kDistance == 2 ? 0x4e : 0xb1)));
}

inline bool is_any_at_least(U x, u32 limit) { return _mm512_cmpge_epu32_mask(__m512i(x), __m512i(broadcast(limit))); }

inline U widen(const u32* src) { return read_unaligned<U>(src); }
inline U widen(const u16* src) { return U(_mm512_cvtepu16_epi32(read_unaligned<__m256i>(src))); }
inline U widen(const i16* src) { return U(_mm512_cvtepi16_epi32(read_unaligned<__m256i>(src))); }
inline U widen(const u8* src) { return U(_mm512_cvtepu8_epi32(read_unaligned<__m128i>(src))); }
inline U widen(const i8* src) { return U(_mm512_cvtepi8_epi32(read_unaligned<__m128i>(src))); }

template <class T>
constexpr int kVectorsPerNarrow = 1;

template <class T>
inline void narrow(T* dst, const U* x) {
  if constexpr (sizeof(T) == 4) write_unaligned(dst, *x);
  if constexpr (sizeof(T) == 2) write_unaligned(dst, _mm512_cvtepi32_epi16(__m512i(*x)));
  if constexpr (sizeof(T) == 1) write_unaligned(dst, _mm512_cvtepi32_epi8(__m512i(*x)));
}

constexpr int kVectorsPerPack = 2;

// Writes the low four bits of each lane.
inline void narrow_packed(u8* dst, const U* x) {
  const auto pairs = [](U codes) { return __m512i((U(_mm512_srli_epi64(__m512i(codes), 28)) & ~15u) | (codes & 15u)); };
  const __m512i even_lanes = __m512i(get_lane_indices() * 2u);
  write_unaligned(dst, _mm512_cvtepi32_epi8(_mm512_permutex2var_epi32(pairs(x[0]), even_lanes, pairs(x[1]))));
}

// Only the low four bits of each index are used.
inline F permute_lanes(F table, U indices) { return _mm512_permutexvar_ps(__m512i(indices), table); }

// Returns function(index), for a function that depends only on the low three bits of `index`. Its table fits in one
// register.
template <class Function>
inline F evaluate_tabulated(Function function, U index) {
  return permute_lanes(function(get_lane_indices()), index);
}

}  // namespace mta::MTA_TARGET
