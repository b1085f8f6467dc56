// Reduces large, aligned matrices along rows and along columns in one read, with vector loads. Each block writes the
// partial results of one patch, and a second launch combines them in a fixed order.
#pragma once

#include "cuda/factored.h"

namespace mta::cuda {

// The body of that second launch. Its operands are the partial results and the target.
template <bool kIsMaximum>
struct PartialsBody {
  static constexpr int kOperandCount = 2, kScalarCount = 0;
  static constexpr u32 kReads = 1, kFactored = 2, kMaximized = kIsMaximum ? 2 : 0, kHasAbsmax = 0;
  static constexpr bool kRoundsStochastically = false, kUnscalesGradient = false;

  void prepare(const ScalarBindings&, LoopControl& control) { control.is_enabled = 1; }
  void apply(F* x, Accumulator&) const { x[1] = x[0]; }
};

// Each target's `data` points to its partial results, and its `aux` is the PatchGrid. A warp processes every eighth row
// of the patch, so a thread always has the same 8 columns.
template <class Body, class... Formats>
inline void reduce_patch(const BlockState<Body>& state, const Operand* operands, u32 block) {
  using AlignedTile = Tile<true, Body, Formats...>;
  constexpr int kOperandCount = Body::kOperandCount, kWarpCount = kCudaThreads / kWarpSize;
  constexpr int kRowsPerIteration = Body::kReads == 1 ? 4 : Body::kReadTensorCount == 1 ? 2 : 1;
  constexpr u32 kColumnTargets = Body::kReduced & Body::kPerColumn, kRowTargets = Body::kReduced & ~Body::kPerColumn;
  const auto is_maximum = [](int k) { return bool(Body::kMaximized >> k & 1); };

  PatchGrid grid;
  MTA_UNROLL
  for (int k = 0; k < kOperandCount; ++k)
    if (Body::kReduced >> k & 1) grid = {get_slice_layout(operands[k]).length, get_slice_layout(operands[k]).stride};
  const u32 horizontal = block % grid.count_horizontal(), band = block / grid.count_horizontal();
  const u32 vertical = band % grid.count_vertical(), matrix = band / grid.count_vertical();
  const u32 lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const u32 first_column = horizontal * kTileSize, row_end = minimum((vertical + 1) * kPatchRows, grid.rows);
  const auto get_partials = [&](int k) {
    const bool is_per_column = kColumnTargets >> k & 1;
    const SliceLayout shape = grid.get_partials_shape(is_per_column);
    return static_cast<float*>(operands[k].data) +
           (u64(matrix) * shape.length + (is_per_column ? vertical : horizontal)) * shape.stride;
  };

  // Out-of-range threads reread the last row or the last columns, and their results are discarded.
  const u32 excess = maximum(first_column + (lane + 1) * kElementsPerThread, grid.columns) - grid.columns;
  const auto make_tile = [&](u32 row) {
    return AlignedTile(operands,
                       (i64(matrix) * grid.rows + minimum(row, row_end - 1)) * grid.columns + first_column - excess);
  };

  typename AlignedTile::Values column_results;
  MTA_UNROLL
  for (int k = 0; k < kOperandCount; ++k) {
    MTA_UNROLL
    for (int i = 0; i < kElementsPerThread; ++i) column_results[k][i] = get_identity(is_maximum(k));
  }

  MTA_NO_UNROLL
  for (u32 first_row = vertical * kPatchRows + warp; first_row < row_end; first_row += kWarpCount * kRowsPerIteration) {
    FetchedOperand fetched[kRowsPerIteration][kOperandCount];
    MTA_UNROLL
    for (int r = 0; r < kRowsPerIteration; ++r) make_tile(first_row + r * kWarpCount).fetch(fetched[r]);
    __syncwarp();  // Keeps ptxas from delaying some of the loads.
    MTA_UNROLL
    for (int r = 0; r < kRowsPerIteration; ++r) {
      const u32 row = first_row + r * kWarpCount;
      if (row >= row_end) break;
      typename AlignedTile::Values values;
      Accumulator unused;
      make_tile(row).decode(fetched[r], values);
      make_tile(row).apply_body(state, values, unused);
      MTA_UNROLL
      for (int k = 0; k < kOperandCount; ++k) {
        float result = get_identity(is_maximum(k));
        MTA_UNROLL
        for (int i = 0; i < kElementsPerThread; ++i)
          accumulate(is_maximum(k), kColumnTargets >> k & 1 ? column_results[k][i] : result, values[k][i]);
        if (!(kRowTargets >> k & 1)) continue;
        if (excess) result = get_identity(is_maximum(k));
        MTA_UNROLL
        for (int distance = 1; distance < kWarpSize; distance *= 2)
          accumulate(is_maximum(k), result, __shfl_xor_sync(kFullWarpMask, result, distance));
        if (lane == 0) get_partials(k)[row] = result;
      }
    }
  }

  // The padding maps the 8 values of a thread's columns to different banks.
  __shared__ float warp_results[kWarpCount][kElementsPerThread][kWarpSize + 4];
  MTA_UNROLL
  for (int k = 0; k < kOperandCount; ++k) {
    if (!(kColumnTargets >> k & 1)) continue;
    MTA_UNROLL
    for (int i = 0; i < kElementsPerThread; ++i) warp_results[warp][i][lane] = column_results[k][i];
    __syncthreads();
    static_assert(kTileSize == kCudaThreads);
    float result = get_identity(is_maximum(k));
    MTA_UNROLL
    for (int other = 0; other < kWarpCount; ++other)
      accumulate(is_maximum(k), result,
                 warp_results[other][threadIdx.x % kElementsPerThread][threadIdx.x / kElementsPerThread]);
    if (first_column + threadIdx.x < grid.columns) get_partials(k)[first_column + threadIdx.x] = result;
    __syncthreads();
  }
}

}  // namespace mta::cuda
