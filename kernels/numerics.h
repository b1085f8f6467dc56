// Arithmetic shared by the kernel templates and the formats, on a device's vector types F (float), U (unsigned) and I
// (int).
#pragma once

#include "table.h"

namespace mta::MTA_TARGET {

constexpr u32 kSignBit = 0x80000000u;
constexpr u32 kInfinityBits = 0x7f800000u;
constexpr u32 kNanBits = 0x7fc00000u;
constexpr u32 kOctave = 1u << 23;  // The bits of 2 * x minus the bits of x.
constexpr double kFloatMin = 1.1754943508222875e-38;

// The types of signed and of unsigned 4-bit codes. A byte holds two, with the first in its low half.
struct i4 {};
struct u4 {};
template <class Code>
constexpr bool kIsPacked = __is_empty(Code);

// Returns the 4-bit code that starts `shift` bits below the most significant bit of `word`.
inline U extract_nibble(i4, U word, U shift) { return as_unsigned(as_signed(word << shift) >> 28); }
inline U extract_nibble(u4, U word, U shift) { return (word << shift) >> 28; }

// `maximum` and `minimum` return `b` if `a` is NaN. `b` may be NaN only if `a` is.
template <class A, class B>
inline A maximum(A a, B b) {
  const A other = broadcast(b);
  return a > other ? a : other;
}

template <class A, class B>
inline A minimum(A a, B b) {
  const A other = broadcast(b);
  return a < other ? a : other;
}

template <class A, class B, class C>
inline F mul_add(A a, B b, C c) {
  return fused_multiply_add(broadcast(a), broadcast(b), broadcast(c));
}

// These integers have the same order as the magnitudes, with NaN above infinity.
inline U get_magnitude_bits(F x) { return to_bits(x) & ~kSignBit; }

// Returns the magnitude's bits, or 0 for a value too large to be rounded up, which excludes it from its block's scale.
constexpr u32 kUnscalableBits = 0x7f000000u;
inline U get_scalable_bits(F x) {
  return get_magnitude_bits(x) < kUnscalableBits ? get_magnitude_bits(x) : broadcast(0u);
}

// An order key is an integer with the same order as its float, with NaN above infinity.
constexpr int kLowestKey = int(0x807fffffu);
inline I flip_if_negative(I x) { return x ^ ((x >> 31) & 0x7fffffff); }
inline I to_order_key(F x) { return x == x ? flip_if_negative(as_signed(to_bits(x))) : broadcast(int(kNanBits)); }
inline F from_order_key(I key) { return from_bits(as_unsigned(flip_if_negative(key))); }

}  // namespace mta::MTA_TARGET
