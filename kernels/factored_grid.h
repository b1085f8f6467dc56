// How CUDA blocks divide a row or column reduction. The host sizes the grid with the same functions.
#pragma once

#include "table.h"

namespace mta {

// Returns a power of two. Up to the warp size, each thread gets at least 8 terms. More threads amortize the reduction
// across threads only on a long slice, such as a row of an embedding.
inline u32 count_threads_per_slice(SliceLayout slices) {
  u32 threads = 1;
  while (threads < 32 && 16 * threads <= slices.length) threads *= 2;
  while (slices.stride == 1 && threads < kCudaThreads && 256 * threads <= slices.length) threads *= 2;
  return threads;
}

// A patch is the part of one matrix that one block of kernels/cuda/patches.h reduces. It is one tile wide.
constexpr u32 kPatchRows = 128;

struct PatchGrid {
  u32 rows, columns;  // Of each matrix.

  u32 count_vertical() const { return (rows + kPatchRows - 1) / kPatchRows; }
  u32 count_horizontal() const { return (columns + kTileSize - 1) / kTileSize; }

  // The layout of one matrix's partial results, ordered by patch index along the reduced dimension.
  SliceLayout get_partials_shape(bool is_per_column) const {
    return is_per_column ? SliceLayout{count_vertical(), columns} : SliceLayout{count_horizontal(), rows};
  }
};

}  // namespace mta
