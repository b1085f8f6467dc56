// The plain data that the host passes to a kernel template. It has no functions: this header is compiled for every
// instruction set in one namespace, so the linker could select a copy that the processor cannot execute.
#pragma once

namespace mta {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

constexpr int kMaxOperands = 16;
// The operand indices in an optimizer's update.
constexpr int kGradient = 0, kWeight = 1, kFirstMoment = 2;
constexpr int kTileSize = 256;  // Elements that are decoded together. Every block size divides it.

constexpr int kCudaThreads = 256;

enum class Dtype : u8 {
  none,
  float32,
  float16,
  bfloat16,
  int8,
  uint8,
  int16,
  int32,
  e4m3,
  e5m2,
  float64,
  int64,
  boolean
};

// Special values for the number of elements per entry of a format's auxiliary tensor. Any other is a block size.
constexpr int kNoAux = 0;
constexpr int kPerElement = 1;
constexpr int kPerTensor = -1;

struct Operand {
  void* data;
  void* aux;  // Scales, a remainder, another copy of the weight, or a SliceLayout.
};

// Maps a tensor to a factored operand, which has one value per row or column. Viewed with shape [any, length, stride],
// the tensor has one slice along its middle dimension for each value of that operand.
struct SliceLayout {
  u32 length, stride;
};

// Describes the tensors at one index of the tensor lists. In a CUDA launch table, the operands and the scalars follow
// it.
struct DescriptorHeader {
  i64 size;
  u32 first_chunk;
  u32 record_offset;  // The offset of its settings record from the first record, in words.
  u32 tensor_index;   // Its index in a reduction buffer.
  u32 seed;
};

// The reduction results of one pass, for a chunk, for a tensor or for all tensors.
constexpr int kSumsPerPass = 4, kMaximaPerPass = 4;
struct ReductionResults {
  double sums[kSumsPerPass];
  double maxima[kMaximaPerPass];
};

// The index range of one tensor's partial results.
struct PartialRange {
  u32 first;
  u32 count;
};

// The values that a loop body's scalar part computes per tensor for the kernel template, before any element is read.
struct LoopControl {
  double is_enabled;           // 0 if the loop is skipped.
  double step;                 // Seeds the rounding noise.
  double inverse_scale;        // The reciprocal of the loss scale.
  float absmax[kMaxOperands];  // The new absmax of each operand with a per-tensor scale.
};

// The arguments that all tensors of a pass share.
struct PassContext {
  // One buffer per reducing pass, with an entry per tensor and a last entry for the global result.
  const ReductionResults* reduction_buffers;
  ReductionResults* output_buffer;
  // The workspace of a reduction on CUDA.
  ReductionResults* partials;
  PartialRange* partial_ranges;
  u32* finished_block_count;
  u32 tensor_count;
  // The layout of a CUDA launch table.
  u32 chunk_size;  // Elements per block.
  u32 first_partial;
  u32 descriptor_count;
  u32 records_offset;
};

}  // namespace mta
