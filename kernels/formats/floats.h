// The floating-point dtypes, rounded to nearest or stochastically.
#pragma once

#include "formats/minifloat.h"
#include "formats/storage.h"

namespace mta::MTA_TARGET {

struct Float32 : CodecDefaults {
  using Code = u32;
  static constexpr Dtype kDtype = Dtype::float32;
  static F decode(U code) { return from_bits(code); }
  static U encode(F x, I = I{}) { return to_bits(x); }
};

struct Float16 : CodecDefaults {
  using Code = u16;
  static constexpr Dtype kDtype = Dtype::float16;
  static F decode(U code) { return half_to_float(code); }
  static U encode(F x, I = I{}) { return float_to_half(x); }
};

struct BFloat16 : CodecDefaults {
  using Code = u16;
  static constexpr Dtype kDtype = Dtype::bfloat16;
  static F decode(U code) { return from_bits(code << 16); }
  static U encode(F x, I = I{}) { return (canonicalize_nan(x) + 0x7fffu + ((to_bits(x) >> 16) & 1u)) >> 16; }

  // Rounding up could carry from a NaN's payload into its sign bit.
  static U canonicalize_nan(F x) { return x == x ? to_bits(x) : broadcast(kNanBits); }
};

struct StochasticFloat16 : Float16 {
  static U encode(F x, I noise) {
    const U code = minimum(Minifloat<5, 10>::round_magnitude(magnitude(x), noise), 0x7c00u);
    return (x == x ? code : broadcast(0x7e00u)) | ((to_bits(x) & kSignBit) >> 16);
  }
};

struct StochasticBFloat16 : BFloat16 {
  static U encode(F x, I noise) { return round_off<16>(canonicalize_nan(x), noise); }
};

struct BFloat16Moment : StochasticBFloat16 {
  static constexpr bool kUsesHashedNoise = true;
};

template <class Codec>
struct StochasticWeight : Plain<Codec> {
  static constexpr bool kIsSalted = true;
};

MTA_FORMAT(fp32, Plain<Float32>)
MTA_FORMAT(fp16, Plain<Float16>)
MTA_FORMAT(bf16, Plain<BFloat16>)
MTA_FORMAT(fp16_stochastic, StochasticWeight<StochasticFloat16>)
MTA_FORMAT(bf16_stochastic, StochasticWeight<StochasticBFloat16>)
MTA_FORMAT(bf16_moment, Plain<BFloat16Moment>)

}  // namespace mta::MTA_TARGET
