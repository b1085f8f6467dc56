// The two 8-bit integer codecs, for signed and for positive moments. docs/formats.md specifies them.
#pragma once

#include "formats/logarithmic.h"

namespace mta::MTA_TARGET {

// Code c represents scale * c * (|c| + 32) / (127 * 159): linear near zero, and 9 times coarser at the top.
struct Quadratic {
  static constexpr float kTop = 127 * 159;

  F unit, inverse;

  explicit Quadratic(F scale) : unit(scale * (1 / kTop)), inverse(kTop / scale) {}

  F decode_position(F code) const { return code * (magnitude(code) + 32.0f) * unit; }

  // `get_position` is the inverse of `decode_position`, plus kOffset.
  static constexpr float kOffset = 16;
  F get_position(F abs_value) const { return square_root(mul_add(abs_value, inverse, kOffset * kOffset)); }
};

// The codes are uniformly spaced bit patterns from 1.0 up, over 8 or 16 octaves. A value is (that float - 1) * unit.
struct Exponential {
  static constexpr u32 kOneBits = 127u << 23;

  // The unscaled value of code 127.
  static constexpr float kTopValue8Octaves = 247, kTopValue16Octaves = 61439;

  F step, inverse_step, unit, inverse;

  Exponential(F scale, U has_16_octaves)
      : step(from_bits((127u + 19u + has_16_octaves) << 23)),
        inverse_step(from_bits((127u - 19u - has_16_octaves) << 23)),
        unit(scale * (has_16_octaves != 0u ? broadcast(1 / kTopValue16Octaves) : broadcast(1 / kTopValue8Octaves))),
        inverse((has_16_octaves != 0u ? broadcast(kTopValue16Octaves) : broadcast(kTopValue8Octaves)) / scale) {}

  F get_unscaled_value(F abs_value) const {
    return from_bits(as_unsigned(truncate(mul_add(abs_value, step, float(kOneBits))))) - 1.0f;
  }
  F decode_position(F code) const { return apply_sign(code, get_unscaled_value(magnitude(code)) * unit); }
  F get_position(F abs_value) const {
    return to_float(as_signed(to_bits(mul_add(abs_value, inverse, 1.0f)) - kOneBits)) * inverse_step;
  }
};

// The part of a signed codec that is independent of its curve.
struct SignedInt8Codes : CodecDefaults {
  using Code = i8;
  using Scale = u16;
  static constexpr Dtype kDtype = Dtype::int8, kScaleDtype = Dtype::bfloat16;
  static constexpr int kBlockSize = 32;
  static constexpr bool kHasEncoder = true, kHasStableScale = true;
  static constexpr u32 kUnscalableCode = u32(-128);

  // The lower bound keeps each curve's `inverse` finite.
  static U compute_scale(U absmax) { return maximum(absmax, 16u << 23); }

  static F mask_unscalable(U code, F value) { return code == kUnscalableCode ? from_bits(broadcast(kNanBits)) : value; }

  // The scale is the absmax, rounded without bias. Magnitudes from this threshold up get the top code, so that the
  // scale does not drift.
  U top_threshold;

  SignedInt8Codes(U scale, U absmax) : top_threshold(minimum(compute_scale(absmax), scale)) {}

  // `position` is the unrounded code of x plus Quadratic::kOffset.
  U round_to_code(F x, F position, I noise) const {
    position =
        as_signed(get_magnitude_bits(x)) < as_signed(top_threshold) ? position : broadcast(127 + Quadratic::kOffset);
    const I code = truncate(apply_sign(x, position + add_dither(broadcast(0.5f - Quadratic::kOffset), noise)));
    // Rounding up from less than half a code would turn a tiny gradient into a large update.
    return as_unsigned(position >= 0.5f + Quadratic::kOffset ? code : broadcast(0));
  }
};

struct QuadraticInt8 : SignedInt8Codes {
  Quadratic curve;

  explicit QuadraticInt8(U word, U absmax = U{}) : SignedInt8Codes(word, absmax), curve(from_bits(word)) {}
  static QuadraticInt8 make_encoder(U word, U absmax) { return QuadraticInt8(word, absmax); }
  static QuadraticInt8 make_stable_encoder(U word, U) { return QuadraticInt8(word, word); }

  F decode(U code) const { return mask_unscalable(code, curve.decode_position(to_float(as_signed(code)))); }
  U encode(F x, I noise) const { return round_to_code(x, curve.get_position(magnitude(x)), noise); }
};

// In a block with an outlier, the quadratic curve would round most values to zero, so such a block uses an exponential
// curve. The scale's sign bit flags that, and the lowest of its 16 bits selects the curve.
struct SignedInt8 : SignedInt8Codes {
  using FastCodec = QuadraticInt8;
  static constexpr bool kHasFastCodec = true, kUsesBlockStatistics = true;
  static constexpr u32 kCurveBit = 1u << 16;
  static constexpr u32 kMaxLogRangeQuadratic = 9 * kOctave / 2, kMaxLogRange8Octaves = 15 * kOctave / 2;

  I word;
  Quadratic quadratic;
  Exponential exponential;

  explicit SignedInt8(U word, U absmax = U{})
      : SignedInt8Codes(extract_scale(word), absmax),
        word(as_signed(word)),
        quadratic(from_bits(word)),
        exponential(from_bits(extract_scale(word)), (word & kCurveBit) >> 16) {}
  static SignedInt8 make_encoder(U word, U absmax) { return SignedInt8(word, absmax); }
  static SignedInt8 make_stable_encoder(U word, U) { return SignedInt8(word, extract_scale(word)); }

  static U extract_scale(U word) { return as_signed(word) < 0 ? word & ~(kSignBit | kCurveBit) : word; }

  template <class Statistics>
  static U compute_block_scale(const Statistics& statistics, I noise) {
    const U scale = compute_scale(statistics.absmax), default_scale = round_off<16>(scale, noise) << 16;
    if (!statistics.may_exceed_log_range(kMaxLogRangeQuadratic)) return default_scale;
    const U log_range = statistics.compute_log_range(20 * kOctave);
    const U curve = log_range > kMaxLogRange8Octaves ? broadcast(kSignBit | kCurveBit) : broadcast(kSignBit);
    return log_range > kMaxLogRangeQuadratic ? (round_off<17>(scale, noise) << 17) | curve : default_scale;
  }

  // Each new scale or curve rounds unchanged values again. So their block widens its range at once, but narrows it only
  // if it is several times too wide, or back to the quadratic curve in one of 256 steps.
  template <class Statistics>
  static U compute_stable_scale(const Statistics& statistics, const ElementMask& mask, I noise) {
    const auto get_curve = [](U word) { return word ^ extract_scale(word); };
    const U preferred_curve = get_curve(compute_block_scale(statistics, I{}));
    const auto may_narrow = (statistics.with_values(mask.unchanged).absmax == 0u) |
                            ((preferred_curve == 0u) & (as_unsigned(noise) < 1u << 24));
    const U curve = may_narrow ? preferred_curve : maximum(preferred_curve, get_curve(mask.old_scales));
    const U min_scale = round_up_to_octave(compute_scale(statistics.absmax)),
            old_scale = extract_scale(mask.old_scales);
    const U max_excess = may_narrow ? U{} : curve != 0u ? broadcast(5 * kOctave) : broadcast(kOctave);
    // A smaller old scale wraps around. One from a step without a mask may lack room for the curve's bit.
    return (old_scale - min_scale <= max_excess ? old_scale & ~(kOctave - 1) : min_scale) | curve;
  }

  F decode(U code) const {
    const F number = to_float(as_signed(code));
    return mask_unscalable(code, word < 0 ? exponential.decode_position(number) : quadratic.decode_position(number));
  }

  U encode(F x, I noise) const {
    const F abs_value = magnitude(x);
    return round_to_code(
        x, word < 0 ? exponential.get_position(abs_value) + Quadratic::kOffset : quadratic.get_position(abs_value),
        noise);
  }
};

struct Grid8 {
  using Code = u8;
  static constexpr Dtype kDtype = Dtype::uint8;
  static constexpr u32 kMaxCode = 254, kStepsInRange = 251;
  static constexpr float kHeadroom = 1.25f, kMinStep = 1 << 12, kMinStableStep = kMinStep;
  static constexpr float kDefaultMaxStep = 5 << 17;  // 20 octaves in all.
  static constexpr u32 kMargin = 10 * kOctave, kMaxLogRange = 48 * kOctave;
};

MTA_FORMAT(int8_signed, Blockwise<SignedInt8>)
MTA_FORMAT(int8_signed_per_tensor, Tensorwise<QuadraticInt8>)
MTA_SCALED_FORMAT(int8_positive, Logarithmic<Grid8>)

}  // namespace mta::MTA_TARGET
