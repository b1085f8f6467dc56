// Reductions: the accumulator of each thread, and the reduction across the threads of a block.
#pragma once

#include "cuda/span.h"
#include "scalars.h"

namespace mta::cuda {

// A thread adds at most a few hundred terms, in fp32, because most GPUs are slow in fp64. A second, scaled-down sum of
// squares replaces the first if that overflows.
struct Accumulator {
  float unscaled_sums[kSumsPerPass] = {}, scaled_sums[kSumsPerPass] = {};
  I maxima[kMaximaPerPass] = {kLowestKey, kLowestKey, kLowestKey, kLowestKey};
  U max_abs_bits = 0;

  void add(int slot, F x) { unscaled_sums[slot] += x; }
  void add_square(int slot, F x) {
    const float scaled = x * 0x1p-70f;
    unscaled_sums[slot] = fmaf(x, x, unscaled_sums[slot]);
    scaled_sums[slot] = fmaf(scaled, scaled, scaled_sums[slot]);
  }
  void add_maximum(int slot, F x) { maxima[slot] = maximum(maxima[slot], to_order_key(x)); }
  void add_magnitude(int slot, F x) { maxima[slot] = maximum(maxima[slot], as_signed(get_magnitude_bits(x))); }
  void check_finite(F x) { max_abs_bits = maximum(max_abs_bits, get_magnitude_bits(x)); }

  template <class Body>
  ReductionResults get_results() const {
    ReductionResults results = make_identity_results();
    MTA_UNROLL
    for (int i = 0; i < Body::kSumCount; ++i)
      results.sums[i] =
          unscaled_sums[i] < 0x1p127f || scaled_sums[i] == 0 ? unscaled_sums[i] : scaled_sums[i] * 0x1p140;
    MTA_UNROLL
    for (int i = 0; i < Body::kMaximumCount; ++i) results.maxima[i] = from_order_key(maxima[i]);
    return results;
  }
};

// Reduces the results of a block's threads, in a fixed order. The return value is valid only in thread 0.
template <int kSumCount, int kMaximumCount>
inline ReductionResults reduce_block(ReductionResults results) {
  __shared__ ReductionResults warp_results[kCudaThreads / kWarpSize];
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    ReductionResults other;
    MTA_UNROLL
    for (int i = 0; i < kSumCount; ++i) other.sums[i] = __shfl_xor_sync(kFullWarpMask, results.sums[i], distance);
    MTA_UNROLL
    for (int i = 0; i < kMaximumCount; ++i)
      other.maxima[i] = __shfl_xor_sync(kFullWarpMask, results.maxima[i], distance);
    combine_results<kSumCount, kMaximumCount>(results, other);
  }
  if (threadIdx.x % kWarpSize == 0) warp_results[threadIdx.x / kWarpSize] = results;
  __syncthreads();
  if (threadIdx.x == 0)
    for (int warp = 1; warp < kCudaThreads / kWarpSize; ++warp)
      combine_results<kSumCount, kMaximumCount>(results, warp_results[warp]);
  return results;
}

template <int kSumCount, int kMaximumCount>
inline ReductionResults reduce_range(const volatile ReductionResults* src, u32 count) {
  ReductionResults results = make_identity_results();
  for (u32 index = threadIdx.x; index < count; index += kCudaThreads) {
    ReductionResults other;
    MTA_UNROLL
    for (int i = 0; i < kSumCount; ++i) other.sums[i] = src[index].sums[i];
    MTA_UNROLL
    for (int i = 0; i < kMaximumCount; ++i) other.maxima[i] = src[index].maxima[i];
    combine_results<kSumCount, kMaximumCount>(results, other);
  }
  return reduce_block<kSumCount, kMaximumCount>(results);
}

}  // namespace mta::cuda
