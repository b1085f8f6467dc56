// The CPU kernel template. It decodes a tile of each operand into the L1 cache, runs a generated loop over it, and
// encodes the results. So one compiled loop works for every combination of formats.
#pragma once

#include "cpu/tiles.h"

namespace mta::MTA_TARGET {

// The per-lane reduction state of a generated loop. mta/backends/cpu/codegen.py depends on this layout.
struct Accumulator {
  double sums[kSumsPerPass][kLanes];
  I maxima[kMaximaPerPass];  // As order keys.
  U max_abs_bits;            // The largest magnitude that was checked.

  explicit Accumulator(const LoopTraits& traits) : max_abs_bits{} {
    for (int i = 0; i < traits.sum_count; ++i) __builtin_memset(sums[i], 0, sizeof sums[i]);
    for (int i = 0; i < traits.maximum_count; ++i) maxima[i] = broadcast(kLowestKey);
  }

  void reduce_lanes(const LoopTraits& traits, ReductionResults& result) {
    for (int i = 0; i < traits.sum_count; ++i) {
      MTA_UNROLL
      for (int half = kLanes / 2; half > 0; half /= 2) {
        MTA_UNROLL
        for (int lane = 0; lane < half; ++lane) sums[i][lane] += sums[i][lane + half];
      }
      result.sums[i] = sums[i][0];
    }
    for (int i = 0; i < traits.maximum_count; ++i)
      result.maxima[i] =
          from_order_key(as_signed(reduce_lane_maximum(as_unsigned(maxima[i]) ^ kSignBit) ^ kSignBit))[0];
  }
};

inline bool is_all_zero(const float* values, int count) {
  U nonzero_bits = {};
  for (int i = 0; i < count; i += kLanes) nonzero_bits |= get_magnitude_bits(read_unaligned<F>(values + i));
  return reduce_lane_maximum(nonzero_bits)[0] == 0;
}

inline void reset_overflowed_tile(float* const* moments, int moment_count, int count) {
  for (int i = 0; i < count; i += kLanes) {
    F x[kMaxOperands];
    for (int k = 0; k < moment_count; ++k) x[k] = read_unaligned<F>(moments[k] + i);
    reset_overflowed_moments(x, moment_count);
    for (int k = 0; k < moment_count; ++k) write_unaligned(moments[k] + i, x[k]);
  }
}

inline u32 compute_tile_salt(const float* grads, const float* weights, int count) {
  U sums = {};
  for (int i = 0; i < count; i += kLanes)
    sums += compute_salt(read_unaligned<F>(grads + i), read_unaligned<F>(weights + i));
  u32 salt = 0;
  for (int lane = 0; lane < kLanes; ++lane) salt += sums[lane];
  return salt;
}

inline void unscale_gradient(const ChunkArguments& chunk, i64 begin, i64 end) {
  const FormatInfo* format = chunk.formats[kGradient];
  const Operand gradient = chunk.operands[kGradient];
  const float factor = float(chunk.control->inverse_scale);
  F tile[kTileSize / kLanes];
  for (i64 first = begin; first < end; first += kTileSize) {
    const int count = end - first < kTileSize ? int(end - first) : kTileSize;
    const bool in_place = format->is_fp32 && count % kLanes == 0;
    float* values = in_place ? static_cast<float*>(gradient.data) + first : reinterpret_cast<float*>(tile);
    if (!in_place) get_codec(format).load(gradient, first, count, tile);
    for (int i = 0; i < count; i += kLanes) write_unaligned(values + i, read_unaligned<F>(values + i) * factor);
    if (!in_place) get_codec(format).store(gradient, first, count, {}, tile);
  }
}

// Plain fp32 operands need no tiles: the loop operates on the tensors in place.
inline bool try_run_in_place(const ChunkArguments& chunk, Accumulator& accumulator) {
  const LoopTraits& traits = *chunk.traits;
  const i64 count = chunk.end - chunk.begin;
  if (count % kLanes || traits.ignores_zero_tiles || chunk.unscales_gradient) return false;
  float* values[kMaxOperands];
  const char* prefetch_addresses[kMaxOperands];
  i64 itemsizes[kMaxOperands];
  for (int k = 0; k < traits.operand_count; ++k) {
    if (!chunk.formats[k]->is_fp32 || traits.access[k] != Access::direct) return false;
    values[k] = static_cast<float*>(chunk.operands[k].data) + chunk.begin;
    prefetch_addresses[k] = reinterpret_cast<const char*>(values[k] + kTileSize);
    itemsizes[k] = sizeof(float);
  }
  if (count) chunk.loop(chunk.constants, values, count, prefetch_addresses, itemsizes, &accumulator);
  return true;
}

__attribute__((noinline)) inline void run_loop_on_tiles(const ChunkArguments& chunk, Accumulator& accumulator) {
  const LoopTraits& traits = *chunk.traits;
  const NoiseSeeds seeds =
      traits.rounds_stochastically ? NoiseSeeds::create(chunk.seed, chunk.control->step) : NoiseSeeds{};
  Tiles tiles(chunk, seeds);
  const bool resets_moments = traits.is_update && tiles.loses_infinity;
  const bool is_salted = traits.is_update && chunk.formats[kWeight]->is_salted;
  const Rounding unsalted = seeds.make_rounding(kWeight, -1);
  const u32 preloaded_mask = traits.ignores_zero_tiles ? 1u << kGradient : 0;
  float** values = tiles.values;

  for (i64 first = chunk.begin; first < chunk.end; first += tiles.tile_size) {
    const int count = chunk.end - first < tiles.tile_size ? int(chunk.end - first) : tiles.tile_size;
    tiles.seek(first, count);
    if (preloaded_mask) {
      tiles.load(preloaded_mask);
      if (is_all_zero(values[kGradient], count)) {
        tiles.skip();
        continue;
      }
    }
    tiles.load(~preloaded_mask);
    if (is_salted)
      tiles.get_rounding(kWeight) = unsalted.add_salt(compute_tile_salt(values[kGradient], values[kWeight], count));

    chunk.loop(chunk.constants, values, count, tiles.prefetch_addresses, tiles.itemsizes, &accumulator);

    if (chunk.unscales_gradient) unscale_gradient(chunk, first, first + count);
    if (resets_moments) reset_overflowed_tile(values + kFirstMoment, traits.moment_count, count);
    tiles.store();
  }
}

inline bool run_loop(const ChunkArguments& chunk, ReductionResults& results) {
  if (chunk.control->is_enabled == 0) {
    if (chunk.unscales_gradient) unscale_gradient(chunk, chunk.begin, chunk.end);  // Also in a skipped step.
    return false;
  }
  Accumulator accumulator(*chunk.traits);
  if (!try_run_in_place(chunk, accumulator)) run_loop_on_tiles(chunk, accumulator);
  accumulator.reduce_lanes(*chunk.traits, results);
  return chunk.traits->checks_finite && reduce_lane_maximum(accumulator.max_abs_bits)[0] >= kInfinityBits;
}

}  // namespace mta::MTA_TARGET
