// A 16-bit weight with its fp32 master. The 16-bit weight is authoritative: whatever the auxiliary tensor holds, the
// decoded value is within half an ulp of it.
#pragma once

#include "formats/floats.h"

namespace mta::MTA_TARGET {

// The master's bits are (weight << 16) + remainder.
struct BFloat16WithRemainder {
  using Code = u16;
  using Aux = i16;
  static constexpr Dtype kDtype = Dtype::bfloat16, kAuxDtype = Dtype::int16;
  static constexpr bool kReadsAux = true;

  static F decode(U code, U remainder) {
    const U weight = code << 16, abs_value = weight & ~kSignBit;
    // A stale remainder must not move the weight across zero, or away from infinity or NaN.
    const U refined = as_unsigned(maximum(as_signed(abs_value + remainder), 0));
    return from_bits((as_signed(abs_value) < int(kInfinityBits) ? refined : abs_value) | (weight & kSignBit));
  }

  static void encode(F x, U& code, U& remainder) {
    remainder = BFloat16::canonicalize_nan(x);
    code = (remainder + 0x8000u) >> 16;
  }
};

// fp16 has a narrower exponent, so its master is stored in full, and is valid only while it rounds to the weight.
struct Float16WithMaster {
  using Code = u16;
  using Aux = u32;
  static constexpr Dtype kDtype = Dtype::float16, kAuxDtype = Dtype::float32;
  static constexpr bool kReadsAux = true;

  static F decode(U code, U master) {
    return float_to_half(from_bits(master)) == code ? from_bits(master) : half_to_float(code);
  }

  static void encode(F x, U& code, U& master) {
    code = float_to_half(x);
    master = to_bits(x);
  }
};

// For ops whose caller owns the master: the master is authoritative, and the copy is write-only.
template <class Copy>
struct MasterWithCopy {
  using Code = u32;
  using Aux = typename Copy::Code;
  static constexpr Dtype kDtype = Dtype::float32, kAuxDtype = Copy::kDtype;
  static constexpr bool kReadsAux = false;

  static F decode(U master, U) { return from_bits(master); }

  static void encode(F x, U& master, U& copy) {
    master = to_bits(x);
    copy = Copy::encode(x);
  }
};

MTA_FORMAT(bf16_remainder, Paired<BFloat16WithRemainder>)
MTA_FORMAT(fp16_master, Paired<Float16WithMaster>)
MTA_FORMAT(fp32_copy_fp32, Paired<MasterWithCopy<Float32>>)
MTA_FORMAT(fp32_copy_fp16, Paired<MasterWithCopy<Float16>>)
MTA_FORMAT(fp32_copy_bf16, Paired<MasterWithCopy<BFloat16>>)

}  // namespace mta::MTA_TARGET
