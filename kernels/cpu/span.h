// A format's memory accessor on the CPU: one thread holds all the vectors of a span.
#pragma once

#include "rounding.h"

namespace mta::MTA_TARGET {

// For quantized operands, to amortize the latency of computing block scales. Others stream faster with the smaller
// tile.
constexpr int kLongTileSize = 4 * kTileSize;

// Into the L2 cache, which can have more requests in flight than the L1.
__attribute__((always_inline)) inline void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// Reduces kCount vectors to one whose lane j is the reduction of all lanes of vector j % kCount.
template <int kCount, int kDistance = 1, class Combine>
inline U reduce_each(U* vectors, Combine combine) {
  if constexpr (kDistance == kLanes) {
    return vectors[0];
  } else if constexpr (kCount == 1) {
    vectors[0] = combine(vectors[0], swap_lanes<kDistance>(vectors[0]));
    return reduce_each<1, 2 * kDistance>(vectors, combine);
  } else {
    const auto is_odd = (get_lane_indices() & kDistance) != 0u;
    MTA_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      const U even = vectors[2 * i], odd = vectors[2 * i + 1];
      vectors[i] = combine(is_odd ? odd : even, swap_lanes<kDistance>(is_odd ? even : odd));
    }
    return reduce_each<kCount / 2, 2 * kDistance>(vectors, combine);
  }
}

// Each lane loads the word that holds its 4-bit code, and shifts that code to the low bits.
inline U widen_packed(const u8* src) {
  U words = broadcast(kLanes < 8 ? u32(read_unaligned<u16>(src)) : read_unaligned<u32>(src));
  if constexpr (kLanes > 8) words = get_lane_indices() < 8u ? words : broadcast(read_unaligned<u32>(src + 4));
  return words >> (get_lane_indices() % 8u * 4u);
}

// kBlockCount blocks of kBlockSize elements. Unless kIsFull, it is one block with only `count` elements, and reads
// zeros after them.
template <int kBlockSize, int kBlockCount_, bool kIsFull>
struct Span {
  static constexpr int kBlockCount = kBlockCount_, kVectorCount = kBlockSize / kLanes;
  static constexpr bool kIsFastPath = kBlockCount > 1;

  i64 first;
  int count = kBlockSize;

  Span<kBlockSize, 1, kIsFull> get_block(int index) const { return {first + index * kBlockSize, count}; }

  template <class T>
  void read(const void* tensor, U* codes) const {
    if constexpr (kIsPacked<T>) {
      read_packed(tensor, codes);
      MTA_UNROLL
      for (int i = 0; i < kVectorCount; ++i) codes[i] = extract_nibble(T{}, codes[i], broadcast(28u));
    } else {
      read_unpacked<T>(tensor, codes);
    }
  }

  // Sets each element of `x` to `decode` of its 4-bit code.
  template <class T, class Decoder>
  void look_up_codes(const void* tensor, Decoder decode, F* x) const {
    const auto table = decode(extract_nibble(T{}, get_lane_indices(), broadcast(28u)));
    U codes[kVectorCount];
    read_packed(tensor, codes);
    MTA_UNROLL
    for (int i = 0; i < kVectorCount; ++i) x[i] = permute_lanes(table, codes[i]);
  }

  // Each code lies in the low four bits of its lane, and the others are arbitrary.
  void read_packed(const void* tensor, U* codes) const {
    const u8* src = static_cast<const u8*>(tensor) + first / 2;
    prefetch(src + kLongTileSize);
    u8 padded[kBlockSize / 2];
    if (!kIsFull) {
      __builtin_memset(padded, 0, sizeof padded);
      src = static_cast<u8*>(__builtin_memcpy(padded, src, (count + 1) / 2));
    }
    MTA_UNROLL
    for (int i = 0; i < kVectorCount; ++i) codes[i] = widen_packed(src + i * kLanes / 2);
  }

  template <class T>
  void read_unpacked(const void* tensor, U* codes) const {
    const T* src = static_cast<const T*>(tensor) + first;
    T padded[kBlockSize];
    if (!kIsFull) {
      __builtin_memset(padded, 0, sizeof padded);
      src = static_cast<T*>(__builtin_memcpy(padded, src, count * sizeof(T)));
    }
    MTA_UNROLL
    for (int i = 0; i < kVectorCount; ++i) codes[i] = widen(src + i * kLanes);
  }

  // The generated loop prefetches only `data`, not `aux`.
  template <class T>
  void read_aux(const void* tensor, U* codes) const {
    const char* prefetch_address = static_cast<const char*>(tensor) + first * sizeof(T) + kLongTileSize * sizeof(u16);
    MTA_UNROLL
    for (u32 i = 0; i < kBlockSize * sizeof(T); i += 64) prefetch(prefetch_address + i);
    read<T>(tensor, codes);
  }

  // Codes must be within the range of T, except that an i16 is truncated to its low 16 bits.
  template <class T>
  void write(void* tensor, const U* codes) const {
    if constexpr (kIsPacked<T>) {
      write_packed(tensor, codes);
    } else {
      write_unpacked<T>(tensor, codes);
    }
  }

  void write_packed(void* tensor, const U* codes) const {
    u8* dst = static_cast<u8*>(tensor) + first / 2;
    u8 padded[kBlockSize / 2];
    MTA_UNROLL
    for (int i = 0; i < kVectorCount; i += kVectorsPerPack)
      narrow_packed((kIsFull ? dst : padded) + i * kLanes / 2, codes + i);
    if (!kIsFull) __builtin_memcpy(dst, padded, (count + 1) / 2);
  }

  template <class T>
  void write_unpacked(void* tensor, const U* codes) const {
    T* dst = static_cast<T*>(tensor) + first;
    T padded[kBlockSize];
    MTA_UNROLL
    for (int i = 0; i < kVectorCount; i += kVectorsPerNarrow<T>)
      narrow((kIsFull ? dst : padded) + i * kLanes, codes + i);
    if (!kIsFull) __builtin_memcpy(dst, padded, count * sizeof(T));
  }

  template <class T>
  U read_scales(const void* scales) const {
    const T* src = static_cast<const T*>(scales) + u64(first) / kBlockSize;
    __builtin_prefetch(src + 64);
    if constexpr (kBlockCount == kLanes) return widen(src);
    U words = {};
    MTA_UNROLL
    for (int i = 0; i < kBlockCount; ++i) words = get_lane_indices() == u32(i) ? broadcast(u32(src[i])) : words;
    return words;
  }

  template <class T>
  void write_scales(void* scales, U words) const {
    const U copies[] = {words, words, words, words};
    T padded[kVectorsPerNarrow<T> * kLanes];
    narrow(padded, copies);
    __builtin_memcpy(static_cast<T*>(scales) + u64(first) / kBlockSize, padded, kBlockCount * sizeof(T));
  }

  // Broadcasts lane `index` of each vector in `per_block`, which is a vector or a struct of vectors.
  template <class Vectors>
  Vectors select_block(const Vectors& per_block, int index) const {
    Vectors selected = per_block;
    MTA_UNROLL
    for (u32 i = 0; i < sizeof(Vectors) / sizeof(U); ++i)
      reinterpret_cast<U*>(&selected)[i] = broadcast(reinterpret_cast<const U*>(&per_block)[i][index]);
    return selected;
  }

  U reduce_block_maxima(U* per_block) const {
    return reduce_each<kBlockCount>(per_block, [](U a, U b) { return maximum(a, b); });
  }
  U reduce_block_sums(U* per_block) const {
    return reduce_each<kBlockCount>(per_block, [](U a, U b) { return a + b; });
  }
  bool has_lane_at_least(U x, u32 limit) const { return is_any_at_least(x, limit); }
  I get_noise(Noise generator, int vector) const {
    return generator.generate(u32(first), get_lane_indices() + u32(vector * kLanes));
  }
  I get_block_noise(Noise generator) const { return generator.generate(u32(first), get_lane_indices() * kBlockSize); }
};

// Moves one tile between a tensor and fp32 values in the L1 cache.
struct TileCodec {
  void (*load)(Operand, i64 first, int count, F* values);
  using Store = void (*)(Operand, i64 first, int count, const Rounding&, const F* values);
  Store store, store_masked;
};

template <class Format>
struct FormatTileCodec {
  static constexpr int kBlockSize = Format::kBlockSize;
  static constexpr int kBlocksPerSpan = Format::kElementsPerAux <= kPerElement ? 1
                                        : kLongTileSize / kBlockSize < kLanes  ? kLongTileSize / kBlockSize
                                                                               : kLanes;

  template <class Values, class Visitor>
  static void for_each_span(i64 first, int count, Values* values, Visitor visit) {
    const auto visit_span = [&](auto span, int size) {
      visit(span, values);
      first += size, count -= size, values += size / kLanes;
    };
    while (count >= kBlocksPerSpan * kBlockSize)
      visit_span(Span<kBlockSize, kBlocksPerSpan, true>{first}, kBlocksPerSpan * kBlockSize);
    while (count >= kBlockSize) visit_span(Span<kBlockSize, 1, true>{first}, kBlockSize);
    if (count > 0) visit_span(Span<kBlockSize, 1, false>{first, count}, kBlockSize);
  }

  __attribute__((flatten)) static void load(Operand operand, i64 first, int count, F* __restrict values) {
    for_each_span(first, count, values, [&](auto span, F* x) { Format::load(span, operand, x); });
  }

  template <bool kIsMasked>
  __attribute__((flatten)) static void store(Operand operand, i64 first, int count, const Rounding& shared_rounding,
                                             const F* __restrict values) {
    const Rounding rounding = shared_rounding;  // The compiler must assume that a byte store aliases the original.
    for_each_span(first, count, values, [&](auto span, const F* x) {
      if constexpr (kIsMasked) {
        Format::store_masked(span, span, operand, rounding, x);
      } else {
        Format::store(span, operand, rounding, x);
      }
    });
  }

  static constexpr TileCodec kFunctions = {load, store<false>, store<Format::kHasMaskedStore>};
};

}  // namespace mta::MTA_TARGET
