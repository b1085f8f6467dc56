// On CUDA a vector is one number, and the threads of a warp are its lanes.
#pragma once

#include <cuda/ptx.h>

#include "table.h"

#define MTA_TARGET cuda
#define MTA_FOR_VECTORS(i) MTA_UNROLL for (int i = 0; i < Span::kVectorCount; ++i)

namespace mta::cuda {

constexpr u32 kFullWarpMask = ~0u;

using F = float;
using U = u32;
using I = int;

template <class T>
inline T broadcast(T x) {
  return x;
}

inline U to_bits(F x) { return __float_as_uint(x); }
inline F from_bits(U x) { return __uint_as_float(x); }
inline I as_signed(U x) { return I(x); }
inline U as_unsigned(I x) { return U(x); }
inline F to_float(I x) { return F(x); }
inline I truncate(F x) { return __float2int_rz(x); }
inline F fused_multiply_add(F a, F b, F c) { return fmaf(a, b, c); }
// One instruction each, where the comparison in numerics.h takes two.
inline F maximum(F a, F b) { return fmaxf(a, b); }
inline F minimum(F a, F b) { return fminf(a, b); }
inline F magnitude(F x) { return fabsf(x); }
// For a divisor that is a square root plus eps. Plain division takes three more instructions, for divisors over 2^126.
inline F divide_fast(F x, F divisor) { return __fdividef(x, divisor); }
inline F square_root(F x) { return sqrtf(x); }

// `function` must read only the low three bits of `index`. Each lane holds one entry of its table, so the whole warp
// must call this together.
template <class Function>
inline F evaluate_tabulated(Function function, U index) {
  return __shfl_sync(kFullWarpMask, function(threadIdx.x), index);
}

}  // namespace mta::cuda
