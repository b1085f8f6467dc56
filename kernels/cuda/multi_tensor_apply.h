// The CUDA kernel templates. NVRTC compiles this header, a generated Body, and one MTA_KERNEL line that names the
// formats.
#pragma once

#include "cuda/vector.h"

#define MTA_FORMAT(name, ...) using format_##name = __VA_ARGS__;

#include "cuda/patches.h"
#include "formats/all.h"

// How many blocks each multiprocessor must be able to hold, which limits a thread's registers.
#ifndef MTA_RESIDENT_BLOCKS
#define MTA_RESIDENT_BLOCKS 1
#endif

// The launch table is passed by value, so there is no copy to the device, and a CUDA graph captures all of it.
#define MTA_KERNEL(bytes, ...)                                                          \
  extern "C" __global__ void __launch_bounds__(mta::kCudaThreads, MTA_RESIDENT_BLOCKS)  \
      multi_tensor_apply(const __grid_constant__ mta::cuda::LaunchTable<bytes> table) { \
    using namespace mta::cuda;                                                          \
    __VA_ARGS__(table.context, table.words);                                            \
  }

namespace mta::cuda {

// `words` holds the descriptors, followed by the settings records.
template <int kBytes>
struct LaunchTable {
  PassContext context;
  u64 words[(kBytes - sizeof(PassContext)) / sizeof(u64)];
};

// A descriptor in a launch table: a header, followed by its operands and its scalars.
template <class Body>
struct TableDescriptor {
  static constexpr u32 kWordCount =
      (sizeof(DescriptorHeader) + Body::kOperandCount * sizeof(Operand)) / sizeof(u64) + Body::kScalarCount;

  const DescriptorHeader& header;

  TableDescriptor(const u64* words, u32 index)
      : header(*reinterpret_cast<const DescriptorHeader*>(words + index * kWordCount)) {}

  // A block finds its descriptor by binary search, so that the table's size is independent of the tensors' sizes.
  static TableDescriptor find_for_block(const PassContext& context, const u64* words) {
    u32 index = 0;
    for (u32 end = context.descriptor_count; end - index > 1;) {
      const u32 middle = (index + end) / 2;
      if (TableDescriptor(words, middle).header.first_chunk <= blockIdx.x) {
        index = middle;
      } else {
        end = middle;
      }
    }
    return {words, index};
  }

  const Operand* get_operands() const { return reinterpret_cast<const Operand*>(&header + 1); }

  ScalarBindings make_bindings(const PassContext& context, const u64* words) const {
    return {context, header.tensor_index, words + context.records_offset + header.record_offset,
            reinterpret_cast<const u64*>(get_operands() + Body::kOperandCount)};
  }
};

template <class Body>
inline const BlockState<Body>& prepare_block(const TableDescriptor<Body>& descriptor, const PassContext& context,
                                             const u64* words) {
  __shared__ BlockState<Body> shared_state;
  if (threadIdx.x == 0) shared_state.prepare(descriptor.make_bindings(context, words), descriptor.header.seed);
  __syncthreads();
  return shared_state;
}

// One block per chunk. A fast loop processes the full, aligned tiles, and a generic loop the remainder.
template <class Body, class... Formats>
inline void run_loop(const PassContext& context, const u64* words) {
  // A warp may fetch several tiles per iteration. One tile of a single operand would not saturate the memory bandwidth.
  constexpr int kTilesPerIteration = Body::kOperandCount == 1 ? 4 : Body::kReadTensorCount == 1 ? 2 : 1;
  constexpr int kElementsPerIteration = kTilesPerIteration * kTileSize, kWarpCount = kCudaThreads / kWarpSize;
  using AlignedTile = Tile<true, Body, Formats...>;
  using GenericTile = Tile<false, Body, Formats...>;

  const auto descriptor = TableDescriptor<Body>::find_for_block(context, words);
  const DescriptorHeader& header = descriptor.header;
  const Operand* operands = descriptor.get_operands();
  const i64 begin = i64(blockIdx.x - header.first_chunk) * context.chunk_size;
  const int length = header.size - begin < context.chunk_size ? int(header.size - begin) : int(context.chunk_size);
  const int warp = threadIdx.x / kWarpSize;

  const BlockState<Body>& shared_state = prepare_block(descriptor, context, words);

  if constexpr (Body::kUnscalesGradient) {  // Also in a skipped step.
    MTA_NO_UNROLL
    for (int offset = warp * kTileSize; !shared_state.is_enabled && offset < length; offset += kWarpCount * kTileSize)
      GenericTile(operands, begin + offset, length - offset).scale_gradient(shared_state.inverse_scale);
  }

  const bool is_aligned = !Body::kIgnoresZeroTiles && AlignedTile::is_aligned(operands, header.size);
  const int aligned_length = is_aligned ? length / kElementsPerIteration * kElementsPerIteration : 0;

  Accumulator accumulator;
  FetchedOperand fetched[kTilesPerIteration][Body::kOperandCount];
  // The generic loop comes first, so that none of its registers stay live in the fast loop.
  MTA_NO_UNROLL
  for (int offset = aligned_length + warp * kTileSize; shared_state.is_enabled && offset < length;
       offset += kWarpCount * kTileSize) {
    const GenericTile tile(operands, begin + offset, length - offset);
    if constexpr (Body::kIgnoresZeroTiles)
      if (tile.is_gradient_zero()) continue;
    tile.fetch(fetched[0]);
    tile.run(shared_state, fetched[0], accumulator);
  }

  const BlockState<Body> register_state = shared_state;
  const BlockState<Body>& state = (Formats::kNeedsRegisters || ...) ? shared_state : register_state;
  // Recomputed, because keeping `aligned_length` live across the generic loop makes some kernels spill.
  const int fast_length =
      shared_state.is_enabled && is_aligned ? length / kElementsPerIteration * kElementsPerIteration : 0;
  MTA_NO_UNROLL
  for (int offset = warp * kElementsPerIteration; offset < fast_length; offset += kWarpCount * kElementsPerIteration) {
    MTA_UNROLL
    for (int i = 0; i < kTilesPerIteration; ++i)
      AlignedTile(operands, begin + offset + i * kTileSize).fetch(fetched[i]);
    __syncwarp();  // Otherwise ptxas would delay some of these loads until after a decode, to save registers.
    MTA_UNROLL
    for (int i = 0; i < kTilesPerIteration; ++i)
      AlignedTile(operands, begin + offset + i * kTileSize).run(state, fetched[i], accumulator);
  }

  if constexpr (Body::kOverflowSetting >= 0)
    if (accumulator.max_abs_bits >= kInfinityBits)
      descriptor.make_bindings(context, words).set_setting(Body::kOverflowSetting, 1);
  if constexpr (Body::kReduces) {
    const ReductionResults results =
        reduce_block<Body::kSumCount, Body::kMaximumCount>(accumulator.get_results<Body>());
    if (threadIdx.x != 0) return;
    const u32 partial = context.first_partial + blockIdx.x;
    context.partials[partial] = results;
    if (begin == 0)
      context.partial_ranges[header.tensor_index] = {
          partial, u32(maximum((header.size + context.chunk_size - 1) / context.chunk_size, 1ll))};
    if (blockIdx.x == 0) *context.finished_block_count = 0;
  }
}

// Here `header.size` is the number of slices.
template <class Body, int kTarget, class... Formats>
inline void reduce_slices(const PassContext& context, const u64* words) {
  const auto descriptor = TableDescriptor<Body>::find_for_block(context, words);
  reduce_slices_in_block<Body, kTarget, Formats...>(prepare_block(descriptor, context, words),
                                                    descriptor.get_operands(), descriptor.header.size,
                                                    blockIdx.x - descriptor.header.first_chunk);
}

// One block per patch. A launch of `reduce_slices` on PartialsBody follows it.
template <class Body, class... Formats>
inline void reduce_patches(const PassContext& context, const u64* words) {
  const auto descriptor = TableDescriptor<Body>::find_for_block(context, words);
  reduce_patch<Body, Formats...>(prepare_block(descriptor, context, words), descriptor.get_operands(),
                                 blockIdx.x - descriptor.header.first_chunk);
}

// One thread per tensor.
template <class Body>
inline void run_scalar_bodies(const PassContext& context, const u64* words) {
  const u32 index = blockIdx.x * kCudaThreads + threadIdx.x;
  if (index >= context.descriptor_count) return;
  const TableDescriptor<Body> descriptor(words, index);
  ReductionResults results = make_identity_results();
  Body::run(descriptor.make_bindings(context, words), results);
  if constexpr (Body::kReduces) {
    context.partials[descriptor.header.tensor_index] = results;
    context.partial_ranges[descriptor.header.tensor_index] = {descriptor.header.tensor_index, 1};
    if (index == 0) *context.finished_block_count = 0;
  }
}

struct EmptyScalarBody {
  static void run(const ScalarBindings&, ReductionResults&) {}
};

// One block per tensor reduces that tensor's partial results. The last block to finish reduces across tensors. It then
// runs a ScalarBody that reads only reduction results and settings, which saves a launch.
template <int kSumCount, int kMaximumCount, class ScalarBody>
inline void reduce_partials(const PassContext& context, const u64* words) {
  __shared__ bool is_last;
  const PartialRange range = context.partial_ranges[blockIdx.x];
  const ReductionResults results = reduce_range<kSumCount, kMaximumCount>(context.partials + range.first, range.count);
  if (threadIdx.x == 0) {
    context.output_buffer[blockIdx.x] = results;
    __threadfence();
    is_last = atomicAdd(context.finished_block_count, 1u) == context.tensor_count - 1;
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return;
  ReductionResults total = reduce_range<kSumCount, kMaximumCount>(context.output_buffer, context.tensor_count);
  if (threadIdx.x == 0) context.output_buffer[context.tensor_count] = total;
  __threadfence();
  __syncthreads();
  for (u32 tensor_index = threadIdx.x; tensor_index < context.tensor_count; tensor_index += kCudaThreads)
    ScalarBody::run({context, tensor_index, words + context.records_offset, nullptr}, total);
}

}  // namespace mta::cuda
