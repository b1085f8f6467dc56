// Moves values between a tile and a factored operand, which has one value per row or column.
#pragma once

#include "cpu/dispatch_table.h"
#include "numerics.h"

namespace mta::MTA_TARGET {

using Quad = VectorOf<float, 4>::type;

// Adds kLanes floats to kLanes doubles. The doubles fill two registers, and GCC would move a type of that size through
// the stack.
inline void add_widened(double* sums, const float* values) {
  using Floats = VectorOf<float, kLanes / 2>::type;
  using Doubles = VectorOf<double, kLanes / 2>::type;
  MTA_UNROLL
  for (int i = 0; i < kLanes; i += kLanes / 2) {
    const Doubles widened = __builtin_convertvector(read_unaligned<Floats>(values + i), Doubles);
    write_unaligned(sums + i, read_unaligned<Doubles>(sums + i) + widened);
  }
}

template <int kDistance = kLanes / 2>
inline float sum_lanes(F x) {
  x += from_bits(swap_lanes<kDistance>(to_bits(x)));
  if constexpr (kDistance > 1) return sum_lanes<kDistance / 2>(x);
  return x[0];
}

// A run is at most a tile long, so each lane adds few terms.
inline double sum_run(const float* run, int length) {
  double result = 0;
  int i = 0;
  if (length >= kLanes) {
    F even = {}, odd = {};
    for (; i + 2 * kLanes <= length; i += 2 * kLanes)
      even += read_unaligned<F>(run + i), odd += read_unaligned<F>(run + i + kLanes);
    if (i + kLanes <= length) even += read_unaligned<F>(run + i), i += kLanes;
    result = sum_lanes(even + odd);
  }
  if (i + 4 <= length) {
    Quad sums = {};
    for (; i + 4 <= length; i += 4) sums += read_unaligned<Quad>(run + i);
    result += (sums[0] + sums[2]) + (sums[1] + sums[3]);
  }
  for (; i < length; ++i) result += run[i];
  return result;
}

// Tracks the position of consecutive tiles in a factored operand, because a division per tile would be slow. The
// elements form runs of `width`. A run is one slice or, if `is_strided`, has one element of each slice of its `group`.
class SliceCursor {
  void* data;
  bool is_strided;
  i64 width, height, column, row, group;
  // The buffer is valid for any tile that starts at this slice and stays within its group. Otherwise -1.
  i64 cached_slice;

  i64 get_slice() const { return is_strided ? group * width + column : group; }
  bool is_within_group(int count) const { return count <= (height - row) * width - column; }

  void advance(int count) {
    if ((column += count) < width) return;
    const i64 rows = column < 2 * width ? 1 : column / width;
    column -= rows * width;
    if ((row += rows) == height) row = 0, ++group;
  }

  // Calls `visit(offset, length, slice)` for each run of the next `count` elements.
  template <class Visitor>
  void for_each_run(int count, Visitor visit) {
    SliceCursor cursor = *this;  // A copy can stay in registers.
    for (int offset = 0, length; offset < count; offset += length) {
      length = cursor.width - cursor.column < count - offset ? int(cursor.width - cursor.column) : count - offset;
      visit(offset, length, cursor.get_slice());
      if ((cursor.column += length) < cursor.width) continue;
      cursor.column = 0;
      if (++cursor.row == cursor.height) cursor.row = 0, ++cursor.group;
    }
    *this = cursor;
  }

 public:
  void seek(Operand operand, i64 first) {
    const SliceLayout slices = __builtin_bit_cast(SliceLayout, operand.aux);
    data = operand.data, is_strided = slices.stride != 1, cached_slice = -1;
    width = is_strided ? slices.stride : slices.length, height = is_strided ? slices.length : 1;
    column = first % width, row = first / width % height, group = first / width / height;
  }

  // Returns a value for each of the next `count` elements. `tile` must be the same buffer in each call, with one vector
  // of padding. Only the last call may have a smaller `count`.
  float* broadcast_values(int count, float* tile) {
    float* values = static_cast<float*>(data);
    const i64 first_slice = get_slice();
    if (is_strided && count <= width - column && count % kLanes == 0) return advance(count), values + first_slice;
    const bool is_in_group = is_within_group(count);
    if (is_in_group && first_slice == cached_slice) return advance(count), tile;
    cached_slice = is_in_group ? first_slice : -1;
    if (is_strided) {
      for_each_run(count, [&](int offset, int length, i64 index) {
        __builtin_memcpy(tile + offset, values + index, length * sizeof(float));
      });
    } else {
      for_each_run(count, [&](int offset, int length, i64 index) {
        const F value = broadcast(values[index]);
        for (int i = 0; i < length; i += kLanes) write_unaligned(tile + offset + i, value);
      });
    }
    return tile;
  }

  void accumulate_maxima(int count, const float* tile) {
    for_each_run(count, [&](int offset, int length, i64 index) {
      for (int i = 0; i < length; ++i) {
        double& result = static_cast<double*>(data)[is_strided ? index + i : index];
        const double x = tile[offset + i];
        result = x > result || x != x ? x : result;
      }
    });
  }

  void accumulate_sums(int count, const float* tile) {
    double* results = static_cast<double*>(data);
    if (!is_strided) {
      for_each_run(count, [&](int offset, int length, i64 index) { results[index] += sum_run(tile + offset, length); });
    } else if (kLanes >= width && !(width & (width - 1)) && count % kLanes == 0 && is_within_group(count)) {
      double sums[kLanes] = {};  // Each lane maps to one slice, as in a narrow LoRA matrix.
      for (int i = 0; i < count; i += kLanes) add_widened(sums, tile + i);
      for (int lane = 0; lane < kLanes; ++lane) results[group * width + ((column + lane) & (width - 1))] += sums[lane];
      advance(count);
    } else {
      for_each_run(count, [&](int offset, int length, i64 index) {
        int i = 0;
        for (; i + kLanes <= length; i += kLanes) add_widened(results + index + i, tile + offset + i);
        for (; i < length; ++i) results[index + i] += tile[offset + i];
      });
    }
  }
};

}  // namespace mta::MTA_TARGET
