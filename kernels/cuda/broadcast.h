// Broadcasts a factored operand, which has one value per row or column, to the elements of a tile.
#pragma once

#include "cuda/span.h"
#include "formats/floats.h"

namespace mta::cuda {

inline SliceLayout get_slice_layout(const Operand& operand) {
  return {u32(u64(operand.aux)), u32(u64(operand.aux) >> 32)};
}

// The format of a factored operand.
struct Factored : Plain<Float32> {
  // Returns the index of the slice that contains element `index`.
  static i64 find_slice(const Operand& operand, i64 index) {
    const SliceLayout slices = get_slice_layout(operand);
    return find_group(index, slices) * slices.stride + find_offset(index, slices) % slices.stride;
  }

  // Whether the elements of each thread lie in one row, and can be indexed with 32 bits.
  static bool is_aligned(const Operand& operand, bool is_per_column, i64 size) {
    const SliceLayout slices = get_slice_layout(operand);
    return size >> 32 == 0 && (is_per_column ? slices.stride % kElementsPerThread == 0 && u64(operand.data) % 16 == 0
                                             : slices.length % kElementsPerThread == 0);
  }

  static PackedCodes fetch(const Span<kBlockSize, true>& span, const Operand& operand, bool is_per_column) {
    const SliceLayout slices = get_slice_layout(operand);
    const u32 first = u32(span.first);
    if (is_per_column) {
      const u32 index = first / (slices.length * slices.stride) * slices.stride + first % slices.stride;
      return Span<kBlockSize, true>{index}.fetch<u32>(operand.data);
    }
    const u32 word = assume_global(static_cast<const u32*>(operand.data))[first / slices.length];
    return {{word, word, word, word, word, word, word, word}};
  }

  static PackedCodes fetch(const Span<kBlockSize, false>& span, const Operand& operand, bool) {
    const SliceLayout slices = get_slice_layout(operand);
    const u32* words = assume_global(static_cast<const u32*>(operand.data));
    i64 group_start = find_group(span.first, slices) * slices.stride;
    u32 offset = find_offset(span.first, slices), column = offset % slices.stride;
    PackedCodes packed;
    MTA_UNROLL
    for (int i = 0; i < kElementsPerThread; ++i) {
      packed.words[i] = i < span.count ? words[group_start + column] : 0;
      if (++column == slices.stride) column = 0;
      if (++offset == slices.length * slices.stride) offset = 0, group_start += slices.stride;
    }
    return packed;
  }

 private:
  // Returns the index of an element's group of slices. The host has checked that a group has fewer than 2^32 elements,
  // and a 32-bit division is much faster.
  static i64 find_group(i64 index, SliceLayout slices) {
    const u32 group_size = slices.length * slices.stride;
    return index >> 32 ? u64(index) / group_size : u32(index) / group_size;
  }

  static u32 find_offset(i64 index, SliceLayout slices) {
    return u32(index - find_group(index, slices) * (slices.length * slices.stride));
  }
};

}  // namespace mta::cuda
