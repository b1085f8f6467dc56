// Buffers one tile of each operand as fp32 values for the generated loop.
#pragma once

#include "bits.h"
#include "cpu/dispatch_table.h"
#include "cpu/factored.h"
#include "cpu/span.h"

namespace mta::MTA_TARGET {

inline const TileCodec& get_codec(const FormatInfo* format) { return *static_cast<const TileCodec*>(format->codec); }

// A tile takes only tens of nanoseconds, so the operands are classified in advance. Each mask has one bit per operand.
class Tiles {
  const ChunkArguments& chunk;
  const LoopTraits& traits = *chunk.traits;
  u32 fp32_mask = 0, encoded_mask = 0, broadcast_mask = 0, reduced_mask = 0;
  u32 codec_mask;  // The operands that need their codec in the current tile.
  i64 first;
  int count;
  const char* prefetch_origins[kMaxOperands];
  SliceCursor cursors[kMaxOperands];
  alignas(Rounding) char roundings[kMaxOperands * sizeof(Rounding)];  // Uninitialized, to save time on small tensors.
  F buffers[kMaxOperands][kLongTileSize / kLanes + 1];

  float* get_buffer(int k) { return reinterpret_cast<float*>(buffers[k]); }

  // Padding affects salts and block scales. A code of 0 need not decode to zero, and a loop may map zeros to any value.
  void clear_padding(u32 mask) {
    if (count == tile_size) return;
    for_each_bit(mask, [&](int k) {
      const int padding = -count & (chunk.formats[k]->block_size - 1);
      if (padding && values[k] == get_buffer(k)) __builtin_memset(get_buffer(k) + count, 0, padding * sizeof(float));
    });
  }

  void seek_cursors(i64 element) {
    for_each_bit(broadcast_mask | reduced_mask, [&](int k) { cursors[k].seek(chunk.operands[k], element); });
  }

 public:
  int tile_size = kTileSize;
  bool loses_infinity = false;
  // The arguments of the loop.
  float* values[kMaxOperands];
  const char* prefetch_addresses[kMaxOperands];
  i64 itemsizes[kMaxOperands];

  Tiles(const ChunkArguments& chunk, const NoiseSeeds& seeds) : chunk(chunk) {
    for (int k = 0; k < traits.operand_count; ++k) {
      const FormatInfo& format = *chunk.formats[k];
      const Access access = traits.access[k];
      if (access == Access::direct) {
        (format.is_fp32 ? fp32_mask : encoded_mask) |= 1u << k;
      } else {
        (access == Access::broadcast ? broadcast_mask : reduced_mask) |= 1u << k;
      }
      itemsizes[k] = access == Access::direct ? format.itemsize : 0;
      values[k] = get_buffer(k);
      loses_infinity |= format.loses_infinity;
      const float absmax = traits.has_absmax >> k & 1 ? chunk.control->absmax[k] : -1;
      get_rounding(k) = traits.rounds_stochastically ? seeds.make_rounding(k, absmax) : Rounding{};
      if (format.elements_per_aux > kPerElement && !traits.ignores_zero_tiles) tile_size = kLongTileSize;
    }
    // With few tensors, one tile of each does not saturate the memory bandwidth. With many, a longer prefetch distance
    // is slower.
    const int distance = __builtin_popcount(fp32_mask | encoded_mask) <= 2 ? 2 * kLongTileSize : tile_size;
    for (int k = 0; k < traits.operand_count; ++k)
      prefetch_origins[k] =
          static_cast<const char*>(itemsizes[k] ? chunk.operands[k].data : get_buffer(k)) + distance * itemsizes[k];
    if (chunk.begin < chunk.end) seek_cursors(chunk.begin);
  }

  Rounding& get_rounding(int k) { return reinterpret_cast<Rounding*>(roundings)[k]; }

  // Only the last tile may have fewer than `tile_size` elements.
  void seek(i64 first_element, int element_count) {
    first = first_element, count = element_count;
    const bool in_place = count % kLanes == 0;
    codec_mask = in_place ? encoded_mask : encoded_mask | fp32_mask;
    for_each_bit(fp32_mask, [&](int k) {
      values[k] = in_place ? static_cast<float*>(chunk.operands[k].data) + first : get_buffer(k);
    });
    // The loop interleaves the prefetches with its arithmetic, which a codec could not.
    for (int k = 0; k < traits.operand_count; ++k) prefetch_addresses[k] = prefetch_origins[k] + first * itemsizes[k];
  }

  void load(u32 mask) {
    mask &= traits.reads;
    for_each_bit(mask & codec_mask,
                 [&](int k) { get_codec(chunk.formats[k]).load(chunk.operands[k], first, count, buffers[k]); });
    for_each_bit(mask & broadcast_mask, [&](int k) { values[k] = cursors[k].broadcast_values(count, get_buffer(k)); });
    clear_padding(mask);
  }

  void skip() { seek_cursors(first + count); }

  void store() {
    const u32 stored_mask = traits.writes & codec_mask;
    clear_padding(stored_mask);
    for_each_bit(stored_mask, [&](int k) {
      const TileCodec& codec = get_codec(chunk.formats[k]);
      const auto store_tile = traits.has_idle_elements >> k & 1 ? codec.store_masked : codec.store;
      store_tile(chunk.operands[k], first, count, get_rounding(k), buffers[k]);
    });
    for_each_bit(traits.writes & reduced_mask, [&](int k) {
      traits.access[k] == Access::sum ? cursors[k].accumulate_sums(count, get_buffer(k))
                                      : cursors[k].accumulate_maxima(count, get_buffer(k));
    });
  }
};

}  // namespace mta::MTA_TARGET
