// The codec of positive moments in int8 and in int4. docs/formats.md specifies it.
#pragma once

#include "formats/storage.h"

namespace mta::MTA_TARGET {

// A float's bit pattern approximates its logarithm. Codes 1 to kMaxCode are consecutive multiples of a step that fits
// the block's range. The multiples count from 0, not from the block's bounds, and there are four step sizes per octave.
// So a constant value stays exactly representable while its neighbors change, and accumulates no rounding error.
//
// A few elements without gradients, which decay indefinitely, must not reduce their block's precision. So the step
// exceeds kDefaultMaxStep only as far as the block's typical value is below its absmax, as it is in a block with an
// outlier.
template <class Grid>
struct Logarithmic : CodecDefaults, Grid {
  using Scale = u32;
  using Grid::kMaxCode, Grid::kStepsInRange;
  static constexpr Dtype kScaleDtype = Dtype::int32;
  static constexpr int kBlockSize = 64;
  static constexpr bool kIsPositive = true, kUsesBlockStatistics = true, kHasStableScale = true;
  static constexpr u32 kUnscalableCode = kMaxCode + 1;

  F inverse;
  U step, origin;

  explicit Logarithmic(U word)
      : inverse(1.0f / decode_step(word & 0x7fu)),
        step(as_unsigned(truncate(decode_step(word & 0x7fu)))),
        origin(((word >> 8) - kMaxCode) * step) {}

  static F decode_step(U step_code) { return from_bits((step_code + (127u << 2)) << 21); }

  // The upper 24 bits hold the multiple that kMaxCode represents, and the low bits hold `step_code`.
  static U make_scale_word(U absmax, F min_step) {
    const U step_code = ((to_bits(maximum(min_step, Grid::kMinStep)) + 0x1fffffu) >> 21) - (127u << 2);
    const F inverse = 1.0f / decode_step(step_code),
            top = mul_add(to_float(as_signed(absmax)), inverse, Grid::kHeadroom);
    // Every code must represent a finite, positive number.
    const F max_finite = inverse * float(kInfinityBits - kOctave / 8);
    return (as_unsigned(truncate(maximum(minimum(top, max_finite), float(kMaxCode)))) << 8) | step_code;
  }

  static F compute_step(U range) { return to_float(as_signed(range)) * (1.0f / kStepsInRange); }

  static U compute_scale(U absmax) {
    return make_scale_word(absmax, minimum(compute_step(absmax), Grid::kDefaultMaxStep));
  }

  template <class Statistics>
  static F compute_block_step(const Statistics& statistics) {
    F step = compute_step(statistics.absmax - statistics.find_minimum());
    // On CUDA, a branch here would cost more registers than it saves instructions.
    if (statistics.span.kBlockCount == 1 ||
        statistics.span.has_lane_at_least(to_bits(step - Grid::kDefaultMaxStep) ^ kSignBit, kSignBit)) {
      const F limit = compute_step(statistics.compute_log_range(Grid::kMaxLogRange) + Grid::kMargin);
      step = minimum(step, maximum(limit, Grid::kDefaultMaxStep));
    }
    return step;
  }

  template <class Statistics>
  static U compute_block_scale(const Statistics& statistics, I) {
    return make_scale_word(statistics.absmax, compute_block_step(statistics));
  }

  // If the steps are powers of two, each grid contains all coarser ones.
  template <class Statistics>
  static U compute_stable_scale(const Statistics& statistics, const ElementMask&, I) {
    const F step = maximum(compute_block_step(statistics), Grid::kMinStableStep);
    return make_scale_word(statistics.absmax, from_bits(round_up_to_octave(to_bits(step))));
  }

  F decode(U code) const {
    const U value = as_signed(code) > 0 ? origin + code * step : broadcast(0u);
    return from_bits(code == kUnscalableCode ? broadcast(kInfinityBits) : value);
  }

  U encode(F x, I noise) const {
    const F half_offset_position =
        mul_add(to_float(as_signed(to_bits(x) - origin)), inverse, add_dither(broadcast(0.5f), noise));
    const U code = minimum(as_unsigned(maximum(truncate(half_offset_position), 1)), kMaxCode);
    return minimum(code, to_bits(x));  // Only 0 gets code 0.
  }
};

}  // namespace mta::MTA_TARGET
