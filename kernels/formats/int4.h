// The two 4-bit codecs, for signed and for positive moments. docs/formats.md specifies them.
#pragma once

#include "formats/logarithmic.h"

namespace mta::MTA_TARGET {

// Codes 0 to 7 represent 0, 1, 2, 3, 4, 6, 8 and 10 units. The scale is 10 units.
struct GaplessInt4 : CodecDefaults {
  using Code = i4;
  using Scale = u16;
  // The dtypes are only containers for bytes. They differ from those of every other format, because the ops infer the
  // format from them.
  static constexpr Dtype kDtype = Dtype::uint8, kScaleDtype = Dtype::bfloat16;
  static constexpr int kBlockSize = 32;
  static constexpr u32 kUnscalableCode = u32(-8);
  static constexpr bool kHasEncoder = true, kAddsNoiseAfterSign = true;

  F unit, inverse;

  explicit GaplessInt4(F unit) : unit(unit), inverse(1.0f / unit) {}
  explicit GaplessInt4(U word) : GaplessInt4(from_bits(word) * 0.1f) {}

  // The lower bound keeps the inverses finite.
  static U compute_scale(U absmax) { return maximum(absmax, 21u << 23); }

  // Codes refer to the unrounded scale, so a block that only decays keeps its codes and accumulates no error.
  static GaplessInt4 make_encoder(U, U absmax) { return GaplessInt4(compute_scale(absmax)); }
  static GaplessInt4 make_stable_encoder(U word, U) { return GaplessInt4(word); }

  F decode(U code) const {
    const F number = to_float(as_signed(code)), abs_value = magnitude(number);
    const F units = apply_sign(number, maximum(abs_value, mul_add(abs_value, 2.0f, -4.0f)));
    return (code == kUnscalableCode ? from_bits(broadcast(kNanBits)) : units) * unit;
  }

  U encode(F x, I noise) const { return round_to_code(x, get_half_offset_position(x), noise); }

  // Returns the unrounded code of |x|, plus 0.5.
  F get_half_offset_position(F x) const {
    const F linear = mul_add(magnitude(x), inverse, 0.5f);
    return minimum(linear, mul_add(linear, 0.5f, 2.25f));
  }

  // No value is rounded up to over four times its magnitude, which would turn a tiny gradient into a large update. The
  // noise is added after the sign, so that its errors still cancel when a value crosses zero.
  static U round_to_code(F x, F half_offset_position, I noise) {
    return as_unsigned(half_offset_position >= 0.75f ? truncate(add_dither(apply_sign(x, half_offset_position), noise))
                                                     : broadcast(0));
  }
};

// In a block with an outlier, the unit is divided by 2^gap, while code 7 still represents the scale. So the outlier
// uses code 7, and the other elements use the remaining codes.
struct SignedInt4 : GaplessInt4 {
  using FastCodec = GaplessInt4;
  static constexpr bool kHasFastCodec = true, kUsesBlockStatistics = true, kHasStableScale = true;
  // If a scale word's sign bit is set, the low four of its 16 bits hold the gap.
  static constexpr u32 kGapBits = 15u << 16;
  static constexpr u32 kTypicalLogRange = 5 * kOctave / 2;  // Slightly above that of normally distributed values.
  static constexpr u32 kMaxCountInGap = 4, kMaxCountInStableGap = 8;

  F scale, inverse_gap;
  U gap;

  explicit SignedInt4(U word) : SignedInt4(from_bits(extract_scale(word)), get_gap(word)) {}
  SignedInt4(F scale, U gap)
      : GaplessInt4(scale * from_bits(to_bits(broadcast(0.1f)) - gap * kOctave)),
        scale(scale),
        inverse_gap(1.0f / mul_add(unit, -8.0f, scale)),
        gap(gap) {}

  static U get_gap(U word) { return as_signed(word) < 0 ? (word & kGapBits) >> 16 : broadcast(0u); }
  static U extract_scale(U word) { return word & ~(kSignBit | get_gap(word) << 16); }
  static SignedInt4 make_encoder(U word, U absmax) { return {from_bits(compute_scale(absmax)), get_gap(word)}; }

  template <class Statistics>
  static U compute_block_scale(const Statistics& statistics, I noise) {
    const U scale = compute_scale(statistics.absmax), default_scale = round_off<16>(scale, noise) << 16;
    if (!statistics.may_exceed_log_range(kTypicalLogRange + kOctave)) return default_scale;
    U gap = minimum(
        (maximum(statistics.compute_log_range(24 * kOctave), kTypicalLogRange) - kTypicalLogRange) / kOctave, 15u);
    if (!statistics.span.has_lane_at_least(gap, 1)) return default_scale;
    // A few tiny values also increase the log range. Many other values would then fall into the gap.
    gap = statistics.count_above(scale - gap * kOctave) <= kMaxCountInGap ? gap : broadcast(0u);
    return gap > 0u ? kSignBit | (round_off<20>(scale, noise) << 20) | (gap << 16) : default_scale;
  }

  // With so few codes, even one change of the unit is a large error for an unchanged value. So the unit stays while
  // the gap can absorb the larger values, and otherwise changes by whole octaves, where a decrease is exact. Code 7
  // changes with the gap, so a new unit leaves it free. A "base" is the bit pattern of 10 units.
  template <class Statistics>
  static U compute_stable_scale(const Statistics& statistics, const ElementMask& mask, I noise) {
    constexpr u32 kTolerance = 16;  // In ulp, for the rounding errors of `decode`.
    const auto multiply = [](U bits, float factor) { return to_bits(from_bits(bits) * factor); };
    const U absmax = compute_scale(statistics.absmax) - kTolerance;
    const U unchanged_absmax = statistics.with_values(mask.unchanged).absmax;
    const U old_scale = round_off<20>(extract_scale(mask.old_scales), I{}) << 20;
    const U old_base = old_scale - get_gap(mask.old_scales) * kOctave;

    const U outlier_gap = get_gap(compute_block_scale(statistics, I{}));
    const U preferred_base = outlier_gap > 0u ? absmax - outlier_gap * kOctave : multiply(absmax, 1.5f);
    const auto has_few_in_gap = [&](U base) {
      return statistics.count_above(multiply(base, 0.8f) + kTolerance) <= kMaxCountInStableGap;
    };
    // Both counts are reductions across threads, so neither may depend on a branch.
    const auto fits_old_base = has_few_in_gap(old_base), fits_next_base = has_few_in_gap(old_base + kOctave);
    const U sufficient_base = fits_old_base ? old_base : fits_next_base ? old_base + kOctave : preferred_base;
    const U lazy_base =
        preferred_base <= old_base + 3 * kOctave ? minimum(sufficient_base, preferred_base) : preferred_base;
    // An unchanged value needs a code below 7, unless it keeps code 7 and the scale.
    const auto keeps_top_code = (unchanged_absmax + kTolerance >= old_scale) & (absmax <= old_scale);
    const U unchanged_base = multiply(compute_scale(unchanged_absmax) - kTolerance, 1.25f);
    const U min_base = maximum(lazy_base, keeps_top_code ? U{} : unchanged_base);

    U base = unchanged_absmax > 0u ? old_base + round_up_to_octave(min_base - old_base)
                                   : (preferred_base + 0xfffffu) & ~0xfffffu;
    base = minimum(base, kUnscalableBits);
    // Above twice the base, the absmax is rounded to the scale without bias.
    const U lower_scale = base + ((maximum(absmax, base) - base) & ~(kOctave - 1));
    const auto rounds_up =
        (lower_scale == base) | (from_bits(absmax) > from_bits(lower_scale) * add_dither(broadcast(1.5f), noise));
    const U scale = rounds_up ? lower_scale + kOctave : lower_scale;
    return absmax > base ? kSignBit | scale | (minimum((scale - base) / kOctave, 15u) << 16) : base;
  }

  // The unit is the stored one. Code 7 refers to the absmax wherever the scale is its unbiased rounding.
  static SignedInt4 make_stable_encoder(U word, U absmax) {
    SignedInt4 codec(word);
    codec.scale = codec.gap > 1u ? from_bits(absmax) : maximum(codec.scale, from_bits(absmax));
    codec.inverse_gap = 1.0f / mul_add(codec.unit, -8.0f, codec.scale);
    return codec;
  }

  F decode(U code) const {
    const F number = to_float(as_signed(code));
    return (magnitude(number) == 7.0f) & (gap != 0u) ? apply_sign(number, scale) : FastCodec::decode(code);
  }

  U encode(F x, I noise) const {
    const F abs_value = magnitude(x), curve_position = get_half_offset_position(x);
    const F gap_position =
        abs_value >= scale * 0.25f ? mul_add(mul_add(unit, -8.0f, abs_value), inverse_gap, 6.5f) : broadcast(6.5f);
    return round_to_code(x, gap != 0u ? minimum(curve_position, gap_position) : curve_position, noise);
  }
};

struct Grid4 {
  using Code = u4;
  static constexpr Dtype kDtype = Dtype::int8;
  // With fewer steps in the range, rounding would widen the range at each optimizer step. With more, it would collapse.
  static constexpr u32 kMaxCode = 14, kStepsInRange = 13;
  static constexpr float kHeadroom = 1.01f, kMinStep = 1 << 17;
  // With a smaller step, unchanged values would be rounded again whenever the others move away from them.
  static constexpr float kMinStableStep = 1 << 22;
  static constexpr float kDefaultMaxStep = 3 << 20;  // Nearly 5 octaves in all.
  static constexpr u32 kMargin = 2 * kOctave, kMaxLogRange = 40 * kOctave;
};

MTA_FORMAT(int4_signed, Blockwise<SignedInt4>)
MTA_FORMAT(int4_positive, Blockwise<Logarithmic<Grid4>>)

}  // namespace mta::MTA_TARGET
