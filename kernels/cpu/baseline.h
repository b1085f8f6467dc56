// The operations of cpu/vector.h for any processor with 128-bit vectors: SSE2, NEON, or the compiler's generic code.
#pragma once

namespace mta::MTA_TARGET {

using D = VectorOf<double, 2>::type;

#if defined(__aarch64__)
inline F fused_multiply_add(F a, F b, F c) { return vfmaq_f32(c, a, b); }
inline F square_root(F x) { return vsqrtq_f32(x); }
#else
// The product must not be rounded: a moving average adds terms that are smaller than its ulp.
inline F fused_multiply_add(F a, F b, F c) {
  using Wide = VectorOf<double>::type;
  return __builtin_convertvector(
      __builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide) + __builtin_convertvector(c, Wide), F);
}
#if defined(__x86_64__)
inline F square_root(F x) { return _mm_sqrt_ps(x); }
#else
inline F square_root(F x) {
  return F{__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]), __builtin_sqrtf(x[3])};
}
#endif
#endif

inline D fused_multiply_add(D a, D b, D c) { return a * b + c; }
inline D widen_low_half(F x) { return D{x[0], x[1]}; }
inline D widen_high_half(F x) { return D{x[2], x[3]}; }

inline F half_to_float(U x) {
  const U abs_bits = x & 0x7fffu;
  const U normal = (abs_bits << 13) + (abs_bits >= 0x7c00u ? broadcast(224u << 23) : broadcast(112u << 23));
  return from_bits((abs_bits < 0x400u ? to_bits(to_float(as_signed(abs_bits)) * 0x1p-24f) : normal) |
                   ((x & 0x8000u) << 16));
}

inline U float_to_half(F x) {
  const U abs_bits = to_bits(x) & 0x7fffffffu;
  // Adding 0.5 rounds to a multiple of 2^-24, the spacing of fp16's subnormals.
  const U subnormal = to_bits(from_bits(abs_bits) + 0.5f) - 0x3f000000u;
  const U normal = (abs_bits - (112u << 23) + 0xfffu + ((abs_bits >> 13) & 1u)) >> 13;
  const U finite = abs_bits < (113u << 23) ? subnormal : normal < 0x7c00u ? normal : broadcast(0x7c00u);
  return (x == x ? finite : broadcast(0x7e00u)) | ((to_bits(x) >> 16) & 0x8000u);
}

template <int kDistance>
inline U swap_lanes(U x) {
  return U{x[kDistance], x[1 ^ kDistance], x[2 ^ kDistance], x[3 ^ kDistance]};
}

inline bool is_any_at_least(U x, u32 limit) {
  const auto halves = VectorOf<u64, 2>::type(x >= limit);
  return halves[0] | halves[1];
}

template <class T>
inline U widen(const T* src) {
  return __builtin_convertvector(read_unaligned<typename VectorOf<T>::type>(src), U);
}

template <class T>
constexpr int kVectorsPerNarrow = 1;

template <class T>
inline void narrow(T* dst, const U* x) {
  write_unaligned(dst, __builtin_convertvector(*x, typename VectorOf<T>::type));
}

constexpr int kVectorsPerPack = 1;

// Writes the low four bits of each lane.
inline void narrow_packed(u8* dst, const U* x) {
  const U codes = *x & 15u;
  write_unaligned(dst, u16(codes[0] | codes[1] << 4 | codes[2] << 8 | codes[3] << 12));
}

// The other instruction sets use a lookup table in a register.
template <class Function>
inline F evaluate_tabulated(Function function, U index) {
  return function(index);
}

}  // namespace mta::MTA_TARGET
