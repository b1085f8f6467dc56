// Tells an encoder which values a step has left unchanged, as `skip_zeros` does.
#pragma once

#include "numerics.h"

namespace mta::MTA_TARGET {

// A step that masks elements stores the same values again and again. If their scale followed the other values, each
// store would add a rounding error, and they would do a random walk. So such a step takes its scales from a sparse set
// (`compute_stable_scale`), and rounds unchanged values to nearest.
struct ElementMask {
  static constexpr bool kIsEnabled = true;

  const F* unchanged;  // The values that the step has left as they were, and zeros in place of the others.
  U old_scales;

  // An unchanged value gets a bias of 1/16 of a code instead of noise: toward zero if the scale increases, and else
  // away from zero. So a tie is undone when the scale returns, and the smallest code does not double with the scale.
  template <class Codec>
  I select_noise(I noise, int vector, U new_scale) const {
    I bias = (new_scale & ~kSignBit) > (old_scales & ~kSignBit) ? broadcast(-(1 << 28)) : broadcast(1 << 28);
    if constexpr (Codec::kAddsNoiseAfterSign) bias = unchanged[vector] < 0.0f ? -bias : bias;
    return unchanged[vector] == 0.0f ? noise : bias;
  }

  template <class Span>
  ElementMask get_block(const Span& span, int block) const {
    return {unchanged + block * Span::kVectorCount, span.select_block(old_scales, block)};
  }

  // `values` holds the old values, and receives `unchanged`.
  template <int kCount>
  static ElementMask create(F (&values)[kCount], const F* new_values, U old_scales) {
    MTA_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = values[i] == new_values[i] ? values[i] : broadcast(0.0f);
    return {values, old_scales};
  }
};

struct NoMask {
  static constexpr bool kIsEnabled = false;

  template <class Codec>
  I select_noise(I noise, int, U) const {
    return noise;
  }
  template <class Span>
  NoMask get_block(const Span&, int) const {
    return {};
  }
};

}  // namespace mta::MTA_TARGET
