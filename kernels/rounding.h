// The noise for stochastic rounding, and its seeding per tensor and step.
#pragma once

#include "numerics.h"

namespace mta::MTA_TARGET {

// The noise of one operand: uniform over the 32-bit integers, so centered on 0. If `seed` and `stride` are 0, rounding
// is to nearest.
struct Noise {
  static constexpr u32 kElementStride = 0xc13fa9a9u;  // 2^32 / the plastic number

  u32 seed, stride;

  I generate(u32 first, U offsets) const { return as_signed(offsets * stride + (first * stride + seed)); }
};

inline u32 hash(u32 x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

// Returns one element's term of its tile's salt, which is the sum of these terms. Padding adds 0. The gradient's
// exponent is masked out, so that the salt is independent of the loss scale.
inline U compute_salt(F grad, F weight) {
  const U combined = (to_bits(grad) & ~kInfinityBits) + (to_bits(weight) >> 13);
  return combined * (2u * combined + 1u);  // In a linear sum, opposite changes of two weights would cancel.
}

// The rounding of one operand of one tensor when it is stored. Each codec selects one of two noise sequences.
//
// Quasirandom noise advances by an irrational fraction of its range per step. It has low discrepancy, so a slowly
// changing average cannot stall on a code, and successive errors largely cancel. But a value that decreases by about
// one code per step can correlate with it and drift, so low-precision floating-point moments use hashed noise.
struct Rounding {
  static constexpr u32 kStepStride = 0x6a09e667u;  // 2^32 * (sqrt(2) - 1)

  Noise quasirandom, hashed;
  float absmax = -1;  // The new absmax of a tensor with a per-tensor scale, if an earlier pass has computed it.

  template <class Codec>
  Noise select_noise() const {
    return Codec::kUsesHashedNoise ? hashed : quasirandom;
  }

  // A new optimizer on the same weights repeats the step counts. With the same noise, it would round the same elements
  // up every time. So the noise for weights also depends on data that is identical on all replicas.
  Rounding add_salt(u32 salt) const { return {{quasirandom.seed + hash(salt), quasirandom.stride}, hashed, absmax}; }
};

// Resets all moments of an element to 0 if any has overflowed. If only the second moment lost its infinity, the next
// step would divide a huge first moment by a small number.
inline void reset_overflowed_moments(F* moments, int count) {
  U max_abs_bits = {};
  for (int i = 0; i < count; ++i) max_abs_bits = maximum(max_abs_bits, get_magnitude_bits(moments[i]));
  for (int i = 0; i < count; ++i) moments[i] = max_abs_bits < kUnscalableBits ? moments[i] : broadcast(0.0f);
}

// The noise seeds of one tensor in one step.
struct NoiseSeeds {
  u32 quasirandom, hashed, hashed_stride;

  static NoiseSeeds create(u32 tensor_seed, double step) {
    const u32 quasirandom = hash(tensor_seed + 1) + u32(u64(step)) * Rounding::kStepStride, hashed = hash(quasirandom);
    return {quasirandom, hashed, hash(hashed) | 1};  // A fixed stride would correlate the elements' errors.
  }

  Rounding make_rounding(int operand, float absmax) const {
    const u32 offset = u32(operand) * 0x9e3779b9u;
    return {{quasirandom + offset, Noise::kElementStride}, {hashed + offset, hashed_stride}, absmax};
  }
};

}  // namespace mta::MTA_TARGET
