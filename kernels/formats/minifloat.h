// FP8 and fp16 codes times a power of two.
#pragma once

#include "formats/storage.h"

namespace mta::MTA_TARGET {

// Converts magnitudes without any fp32 subnormal: a + max(a, smallest normal) moves the subnormal codes into a separate
// binade, and every normal code up by one binade.
template <int kExponentBits, int kMantissaBits>
struct Minifloat {
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr u32 kSmallestNormalBits = u32(128 - kBias) << 23;

  static U round_magnitude(F abs_value, I noise) {
    const F shifted = abs_value + maximum(abs_value, from_bits(broadcast(kSmallestNormalBits)));
    return round_off<kDroppedBits>(to_bits(shifted) - kSmallestNormalBits, noise);
  }

  static F decode_magnitude(U code) {
    const F shifted = from_bits((code << kDroppedBits) + kSmallestNormalBits);
    return minimum(shifted - from_bits(broadcast(kSmallestNormalBits)), shifted * 0.5f);
  }
};

// A positive moment (kPositive) never rounds to 0, because updates divide by it. A signed one never rounds up from less
// than half the smallest code, which would turn a tiny gradient into a large update.
template <class Code_, Dtype kDtype_, int kExponentBits, int kMantissaBits, u32 kMaxFiniteCode, bool kPositive>
struct ScaledMinifloat : CodecDefaults {
  using Code = Code_;
  using Scale = u16;
  using Number = Minifloat<kExponentBits, kMantissaBits>;
  static constexpr Dtype kDtype = kDtype_, kScaleDtype = Dtype::bfloat16;
  static constexpr int kBlockSize = 64;
  static constexpr bool kIsPositive = kPositive, kUsesHashedNoise = true;
  static constexpr int kSignShift = 31 - kExponentBits - kMantissaBits;
  static constexpr u32 kMagnitudeMask = ~kSignBit >> kSignShift, kUnscalableCode = kMagnitudeMask;
  static constexpr u32 kMaxFiniteBits = (kMaxFiniteCode << Number::kDroppedBits) + (u32(127 - Number::kBias) << 23);

  F scale, inverse;

  explicit ScaledMinifloat(U word) : scale(from_bits(word)), inverse(from_bits((254u << 23) - word)) {}

  // Returns the smallest power of two that scales `absmax` into the range of the codes.
  static U compute_scale(U absmax) {
    const I exponent = as_signed(absmax - kMaxFiniteBits + 0x7fffffu) >> 23;
    return as_unsigned(maximum(exponent + 127, 1)) << 23;
  }

  F decode(U code) const {
    if constexpr (kExponentBits == 5) {  // E5M2 is the upper byte of an fp16.
      const F number = half_to_float(code << (10 - kMantissaBits));
      if (kPositive) return minimum(number * scale, from_bits(broadcast(kInfinityBits)));
      return mul_add(number, scale, number * 0.0f);  // Infinity becomes NaN.
    }
    const U abs_value = code & kMagnitudeMask;
    const U value = as_signed(abs_value) <= int(kMaxFiniteCode) ? to_bits(Number::decode_magnitude(abs_value) * scale)
                                                                : broadcast(kPositive ? kInfinityBits : kNanBits);
    return from_bits(value | ((code << kSignShift) & kSignBit));
  }

  U encode(F x, I noise) const {
    const F abs_value = (kPositive ? x : magnitude(x)) * inverse;
    U code = minimum(Number::round_magnitude(abs_value, noise), kMaxFiniteCode);
    if (kPositive) {
      code = maximum(code, minimum(to_bits(x), 1u));
    } else {
      code = abs_value < Number::decode_magnitude(broadcast(1u)) * 0.5f ? broadcast(0u) : code;
      code |= (to_bits(x) & kSignBit) >> kSignShift;
    }
    return code;
  }
};

template <bool kPositive>
using E4M3 = ScaledMinifloat<u8, Dtype::e4m3, 4, 3, 0x7e, kPositive>;
template <bool kPositive>
using E5M2 = ScaledMinifloat<u8, Dtype::e5m2, 5, 2, 0x7b, kPositive>;
template <bool kPositive>
using E5M10 = ScaledMinifloat<u16, Dtype::float16, 5, 10, 0x7bff, kPositive>;

MTA_SCALED_FORMAT(e4m3_signed, E4M3<false>)
MTA_SCALED_FORMAT(e4m3_positive, E4M3<true>)
MTA_SCALED_FORMAT(e5m2_signed, E5M2<false>)
MTA_SCALED_FORMAT(e5m2_positive, E5M2<true>)
MTA_SCALED_FORMAT(fp16_signed, E5M10<false>)
MTA_SCALED_FORMAT(fp16_positive, E5M10<true>)

}  // namespace mta::MTA_TARGET
