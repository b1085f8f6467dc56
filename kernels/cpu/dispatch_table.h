// The interface between the host and one instruction set's build of the CPU kernels. Plain data only; see table.h.
#pragma once

#include "table.h"

namespace mta {

struct FormatInfo {
  const char* name;
  Dtype dtype, aux_dtype;
  int elements_per_aux, block_size, itemsize;
  bool is_fp32;  // If true, a loop operates on the tensor in place.
  bool loses_infinity, is_salted;
  bool is_packed;     // Two codes per byte. `itemsize` is then 0, and the codec prefetches.
  const void* codec;  // Points to a TileCodec.
};

// How a loop accesses an operand. All but `direct` are for a factored operand: each value is broadcast to the elements
// of its slice, or receives the sum or the maximum of the values written along its slice.
enum class Access : u8 { direct, broadcast, sum, maximum };

// The properties of a loop body that the kernel template needs. mta/scheduling/bodies.py describes each member.
struct LoopTraits {
  int operand_count, moment_count, sum_count, maximum_count;
  u32 reads, writes, has_absmax, has_idle_elements;
  bool checks_finite, is_update, rounds_stochastically, ignores_zero_tiles;
  Access access[kMaxOperands];
};

// A generated loop over `count` decoded values of each operand. It also prefetches from `prefetch_addresses`, which
// advance by `itemsizes` per element, and adds to `accumulator`.
using LoopFunction = void (*)(const float* constants, float* const* values, i64 count,
                              const char* const* prefetch_addresses, const i64* itemsizes, void* accumulator);

// The arguments for running a loop body on a range of elements of one tensor.
struct ChunkArguments {
  const LoopTraits* traits;
  LoopFunction loop;
  const LoopControl* control;
  const float* constants;
  i64 begin, end;
  u32 seed;
  bool unscales_gradient;
  Operand operands[kMaxOperands];  // The `data` of a reduced operand points to doubles.
  const FormatInfo* formats[kMaxOperands];
};

struct DispatchTable {
  static constexpr int kCapacity = 255;
  FormatInfo formats[kCapacity];
  int format_count, lane_count;
  bool (*run_loop)(const ChunkArguments&, ReductionResults&);  // Returns whether a checked value was not finite.
};

namespace baseline {
void fill_dispatch_table(DispatchTable&);
}
namespace avx2 {
void fill_dispatch_table(DispatchTable&);
}
namespace avx512 {
void fill_dispatch_table(DispatchTable&);
}

}  // namespace mta
