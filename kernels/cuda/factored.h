// Reduces elements along rows or columns of any shape and alignment, for one target at a time.
#pragma once

#include "cuda/tile.h"
#include "factored_grid.h"

namespace mta::cuda {

// A format's memory accessor for a single element.
template <int kBlockSize>
struct ElementSpan {
  static constexpr int kBlockCount = 1, kVectorCount = 1;
  static constexpr bool kIsFastPath = false;

  i64 first;

  template <class T>
  void read(const void* tensor, U* codes) const {
    if constexpr (kIsPacked<T>) {
      *codes = extract_nibble(T{}, assume_global(static_cast<const u8*>(tensor))[u64(first) / 2], first & 1 ? 24 : 28);
    } else {
      *codes = U(assume_global(static_cast<const T*>(tensor))[first]);
    }
  }
  template <class T>
  void read_aux(const void* tensor, U* codes) const {
    read<T>(tensor, codes);
  }
  template <class T>
  U read_scales(const void* scales) const {
    return U(assume_global(static_cast<const T*>(scales))[u64(first) / kBlockSize]);
  }
  const ElementSpan& get_block(int) const { return *this; }
  template <class T>
  const T& select_block(const T& value, int) const {
    return value;
  }
};

template <class Body, int k, class Format, class... Rest>
inline void load_element(const Operand* operands, i64 index, F* x) {
  if constexpr (Body::kReads >> k & 1) {
    const i64 first = Body::kFactored >> k & 1 ? Factored::find_slice(operands[k], index) : index;
    Format::load(ElementSpan<Format::kBlockSize>{first}, operands[k], x + k);
  }
  if constexpr (sizeof...(Rest) > 0) load_element<Body, k + 1, Rest...>(operands, index, x);
}

// Adds `x` to a sum, or to a maximum that propagates NaN.
template <class T>
inline void accumulate(bool is_maximum, T& result, T x) {
  result = !is_maximum ? result + x : x > result || x != x ? x : result;
}

inline float get_identity(bool is_maximum) { return is_maximum ? from_order_key(kLowestKey) : 0; }

// Reduces the values that the body writes to operand kTarget along that operand's slices. Several threads share each
// slice and combine their partial results in a fixed order, so the result is deterministic and needs no atomics.
template <class Body, int kTarget, class... Formats>
inline void reduce_slices_in_block(const BlockState<Body>& state, const Operand* operands, i64 slice_count, u32 block) {
  constexpr bool kIsMaximum = Body::kMaximized >> kTarget & 1;
  constexpr u32 kTermsInFp32 = 16;
  const float identity = get_identity(kIsMaximum);

  const SliceLayout slices = get_slice_layout(operands[kTarget]);
  const u32 thread_count = count_threads_per_slice(slices), slices_per_block = kCudaThreads / thread_count;
  // Adjacent threads read adjacent elements.
  const u32 slice_in_block = slices.stride == 1 ? threadIdx.x / thread_count : threadIdx.x % slices_per_block;
  const u32 part = slices.stride == 1 ? threadIdx.x % thread_count : threadIdx.x / slices_per_block;
  const i64 slice = i64(block) * slices_per_block + slice_in_block;

  double result = identity;
  if (state.is_enabled && slice_count > 0) {
    // Out-of-range threads reread the last element, so there is no branch between the loads and the warp stays
    // converged.
    const i64 clamped_slice = minimum(slice, slice_count - 1), last = slices.length - 1;
    const i64 start = clamped_slice / slices.stride * slices.length * slices.stride + clamped_slice % slices.stride;
    for (i64 offset = 0; offset < slices.length; offset += kTermsInFp32 * thread_count) {
      float partial = identity;
      MTA_UNROLL
      for (u32 term = 0; term < kTermsInFp32; ++term) {
        const i64 position = offset + part + term * thread_count;
        F x[Body::kOperandCount] = {};
        Accumulator unused;
        load_element<Body, 0, Formats...>(operands, start + minimum(position, last) * slices.stride, x);
        state.body.apply(x, unused);
        accumulate(kIsMaximum, partial, position <= last ? x[kTarget] : identity);
      }
      accumulate(kIsMaximum, result, double(partial));
    }
  }

  __shared__ double parts[kCudaThreads];
  parts[part * slices_per_block + slice_in_block] = result;
  __syncthreads();
  if (part != 0 || slice >= slice_count) return;
  for (u32 other = 1; other < thread_count; ++other)
    accumulate(kIsMaximum, result, parts[other * slices_per_block + slice_in_block]);
  static_cast<float*>(operands[kTarget].data)[slice] = float(result);
}

}  // namespace mta::cuda
