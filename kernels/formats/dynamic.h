// The dynamic maps of Dettmers et al. (arXiv 2110.02861), in the layout of bitsandbytes' checkpoints. The map is
// computed, not stored: seven decades below 1, each divided uniformly into half as many cells as the one above.
#pragma once

#include "formats/storage.h"

namespace mta::MTA_TARGET {

template <bool kSignedMap, bool kPositive>
struct DynamicMap : CodecDefaults {
  using Code = u8;
  using Scale = u32;
  static constexpr Dtype kDtype = Dtype::uint8, kScaleDtype = Dtype::float32;
  static constexpr int kBlockSize = 256;
  // Magnitudes have ranks from 0 to kRankOfOne. In the top decade, the leading bit of rank + kRankOffset is kTopBit.
  static constexpr int kZeroCode = kSignedMap ? 127 : 0, kRankOfOne = 255 - kZeroCode;
  // The maps have no unused code. A positive block that contains an infinity reserves its top code for it.
  static constexpr u32 kUnscalableCode = kPositive ? 255 : kZeroCode;
  static constexpr bool kIsPositive = kPositive, kMarksInfinityInScale = kPositive, kHasStableScale = true;
  static constexpr int kRankOffset = kSignedMap ? 0 : 1;
  static constexpr u32 kTopBit = kSignedMap ? 6 : 7;

  static constexpr float kSmallest = kSignedMap ? 5.5e-7f : 3.25e-7f;
  // The encoder multiplies magnitudes by this. Then 0.1, 0.01 and so on to 1e-6 each lie in a different group of four
  // binades, so a magnitude's exponent identifies the nearest decade boundary.
  static constexpr float kPrescale = 1.5f;

  F scale, inverse;

  explicit DynamicMap(U word)
      : scale(from_bits(word)), inverse(kPrescale / maximum(magnitude(scale), float(kFloatMin))) {}

  static U compute_scale(U absmax) { return absmax; }

  template <class Statistics>
  static U compute_stable_scale(const Statistics& statistics, const ElementMask&, I) {
    return round_up_to_octave(statistics.absmax);
  }

  // The sign bit is the flag. The scale also increases, so that finite values stay below the top code.
  static U mark_infinity(U scale) { return to_bits(maximum(from_bits(scale) * 1.008f, float(kFloatMin))) | kSignBit; }

  // `first` times `ratio` to the power of the low three bits of `exponent`.
  static F get_geometric_term(double first, double ratio, U exponent) {
    const auto term = [=](U n) {
      F x = (n & 1u) != 0u ? broadcast(float(first * ratio)) : broadcast(float(first));
      x = (n & 2u) != 0u ? x * float(ratio * ratio) : x;
      return (n & 4u) != 0u ? x * float(ratio * ratio * ratio * ratio) : x;
    };
    return evaluate_tabulated(term, exponent);
  }

  static F decode_position(F rank) {
    // The cells of each decade span one binade of `center`, starting at the binade of 2.
    const U center = to_bits(kSignedMap ? mul_add(rank, 2.0f, 1.0f) : rank + 1.5f);
    const F one_to_ten = mul_add(from_bits((center & 0x7fffffu) | 0x3f800000u), 9.0f, -8.0f);
    // Ranks 0 and kRankOfOne evaluate to more than 1. A select for them would make CUDA branch around this code.
    return minimum(one_to_ten * get_geometric_term(1e-7, 10, center >> 23), minimum(rank, 1.0f));
  }

  // The inverse of `decode_position`, plus 0.5, for a prescaled magnitude from kSmallest to 1. Linear within a decade.
  static F get_half_offset_position(F abs_value) {
    const U group = to_bits(abs_value) >> 25;  // The low three bits are 7 around 0.1, and 2 around 1e-6.
    // Both linear functions are 9 at the boundary. Below it the cells are a fifth as wide, and the steeper function is
    // the smaller one.
    const F above = mul_add(abs_value, get_geometric_term(1e8 / kPrescale, 0.1, group), 8.0f),
            below = mul_add(above, 5.0f, -36.0f);
    const F ninth_of_cells = get_geometric_term((1 << kTopBit) / (9.0 * 128), 2, group);
    const F within = mul_add(minimum(above, below), ninth_of_cells, float(-kRankOffset));
    return maximum(within, mul_add(within, 2.0f, 0.5f - kRankOfOne));  // 1 is half a cell above the rest.
  }

  F decode(U code) const {
    const F rank = to_float(as_signed(code) - kZeroCode);
    const F top_value = scale < 0.0f ? from_bits(broadcast(kInfinityBits)) : scale;
    const F factor = kPositive ? (code == kUnscalableCode ? top_value : magnitude(scale)) : magnitude(scale);
    return kSignedMap ? apply_sign(rank, decode_position(magnitude(rank)) * factor) : decode_position(rank) * factor;
  }

  U encode(F x, I noise) const {
    constexpr float kLowest = kSmallest * kPrescale;
    F abs_value = minimum((kPositive ? x : magnitude(x)) * inverse, kPrescale);
    if (kPositive) {
      const I rank = truncate(add_dither(get_half_offset_position(maximum(abs_value, kLowest)), noise));
      return minimum(as_unsigned(rank), to_bits(x)) + u32(kZeroCode);  // Only 0 gets rank 0.
    }
    abs_value = abs_value >= kLowest / 2 ? abs_value : broadcast(0.0f);
    const F near_zero = mul_add(abs_value, 1 / kLowest, 0.5f);
    const I rank = truncate(apply_sign(x, add_dither(minimum(get_half_offset_position(abs_value), near_zero), noise)));
    return as_unsigned(maximum(rank + kZeroCode, 0));  // The signed map lacks -1.
  }
};

MTA_SCALED_FORMAT(dynamic_signed, DynamicMap<true, false>)
MTA_SCALED_FORMAT(dynamic_positive, DynamicMap<false, true>)
// bitsandbytes gives a rule's first moment the signed map even where that moment is positive.
MTA_SCALED_FORMAT(dynamic_signed_positive, DynamicMap<true, true>)

}  // namespace mta::MTA_TARGET
