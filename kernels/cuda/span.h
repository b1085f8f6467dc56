// A format's memory accessor on CUDA. A warp holds one tile, and adjacent threads share a quantization block.
#pragma once

#include "rounding.h"

namespace mta::cuda {

constexpr int kWarpSize = 32;
constexpr int kElementsPerThread = kTileSize / kWarpSize;

// A thread's codes of one tensor, packed as they are in memory. Narrow codes leave the last words unused.
struct PackedCodes {
  u32 words[kElementsPerThread];

  template <class T>
  U get_code(int i) const {
    if constexpr (kIsPacked<T>) {
      return extract_nibble(T{}, words[0], 28 - 4 * i);
    } else {
      if constexpr (sizeof(T) == 4) return words[i];
      if constexpr (sizeof(T) == 2) return U(T(words[i / 2] >> (i % 2 * 16)));
      // One instruction selects the byte and zero-extends or sign-extends it.
      const u32 byte = i % 4, filler = T(-1) < 0 ? 8 + byte : 4;
      return permute_bytes(words[i / 4], 0, filler * 0x1110 + byte);
    }
  }

  template <class T>
  void unpack(U* codes) const {
    MTA_UNROLL
    for (int i = 0; i < kElementsPerThread; ++i) codes[i] = get_code<T>(i);
  }

  template <class T>
  static PackedCodes pack(const U* codes) {
    PackedCodes packed;
    MTA_UNROLL
    for (int i = 0; i < kElementsPerThread * int(sizeof(T)) / 4; ++i) {
      if constexpr (sizeof(T) == 4) packed.words[i] = codes[i];
      if constexpr (sizeof(T) == 2) packed.words[i] = pack_low_halves(codes[2 * i], codes[2 * i + 1]);
      if constexpr (sizeof(T) == 1) packed.words[i] = pack_low_bytes(codes + 4 * i);
    }
    return packed;
  }

  // The low four bits of each code.
  static u32 pack_nibbles(const U* codes) {
    const U even[] = {codes[0], codes[2], codes[4], codes[6]}, odd[] = {codes[1], codes[3], codes[5], codes[7]};
    return (pack_low_bytes(even) & 0x0f0f0f0f) | (pack_low_bytes(odd) << 4 & 0xf0f0f0f0);
  }

 private:
  static u32 pack_low_halves(U first, U second) { return __byte_perm(first, second, 0x5410); }
  static u32 pack_low_bytes(const U* codes) {
    return permute_bytes(permute_bytes(codes[0], codes[1], 0x40), permute_bytes(codes[2], codes[3], 0x40), 0x5410);
  }
};

// A thread's loaded data of one operand, before decoding.
struct FetchedOperand {
  PackedCodes codes, aux;
  U scale;
};

struct alignas(16) Quad {
  u32 words[4];
};

// The calling warp's shared memory for one tile of 32-bit codes.
inline Quad* get_transpose_buffer() {
  __shared__ Quad buffers[kCudaThreads / kWarpSize][kTileSize / 4];
  return buffers[threadIdx.x / kWarpSize];
}

// The 8 consecutive elements of one thread. kIsAligned guarantees that the whole warp is within the tensor and that
// every operand is aligned. Otherwise each access checks both, and reads zeros after `count` elements.
template <int kBlockSize, bool kIsAligned>
struct Span {
  static constexpr int kBlockCount = 1, kVectorCount = kElementsPerThread;
  static constexpr bool kIsFastPath = kIsAligned;

  i64 first;
  int count;  // Elements from `first` to the end of the chunk. It may be negative, or more than the thread holds.

  template <class Format>
  void fetch_operand(const Operand& operand, FetchedOperand& fetched) const {
    fetched.codes = fetch<typename Format::Code>(operand.data);
    if constexpr (Format::kReadsAux) fetched.aux = fetch<typename Format::Aux>(operand.aux);
    if constexpr (Format::kElementsPerAux > kPerElement)
      fetched.scale = fetch_scale<typename Format::Scale>(operand.aux);
  }

  template <class T>
  PackedCodes fetch(const void* tensor) const {
    if constexpr (kIsPacked<T>) {
      return {{fetch_nibbles(assume_global(static_cast<const u8*>(tensor) + u64(first) / 2))}};
    } else {
      return fetch_unpacked<T>(tensor);
    }
  }

  u32 fetch_nibbles(const u8* src) const {
    u32 word = 0;
    if (can_access_word(src)) {
      load_words<1>(src, &word);
      return word;
    }
    MTA_UNROLL
    for (int i = 0; i < kElementsPerThread / 2; ++i) word |= 2 * i < count ? u32(src[i]) << 8 * i : 0;
    return word;
  }

  template <class T>
  PackedCodes fetch_unpacked(const void* tensor) const {
    const T* src = assume_global(static_cast<const T*>(tensor) + first);
    PackedCodes packed;
    if (can_access_vector(src)) {
      MTA_UNROLL
      for (int i = 0; i < kAccessCount<T>; ++i)
        load_words<kWordsPerAccess<T>>(src + i * 4, packed.words + i * kWordsPerAccess<T>);
      return packed;
    }
    U codes[kElementsPerThread];
    MTA_UNROLL
    for (int i = 0; i < kElementsPerThread; ++i) codes[i] = i < count ? U(src[i]) : 0;
    return PackedCodes::pack<T>(codes);
  }

  template <class T>
  U fetch_scale(const void* scales) const {
    return kIsAligned || count > 0 ? U(assume_global(static_cast<const T*>(scales))[u64(first) / kBlockSize]) : 0;
  }

  template <class T>
  void write(void* tensor, const U* codes) const {
    if constexpr (kIsPacked<T>) {
      write_nibbles(assume_global(static_cast<u8*>(tensor) + u64(first) / 2), PackedCodes::pack_nibbles(codes));
    } else if constexpr (sizeof(T) == 4) {
      write_words(assume_global(static_cast<u32*>(tensor) + first), codes);
    } else {
      write_unpacked<T>(tensor, codes);
    }
  }

  // A thread's 32-bit codes fill one 32-byte sector, but a store has at most 16 bytes, and partial sectors cross PCIe
  // at a fifth of its bandwidth. So the warp transposes the tile, and each of its two stores is contiguous.
  void write_words(u32* dst, const U* codes) const {
    Quad* const quads = get_transpose_buffer();
    const int lane = threadIdx.x % kWarpSize;
    __syncwarp();  // The other lanes have read the previous tile.
    quads[2 * lane] = {{codes[0], codes[1], codes[2], codes[3]}};
    quads[2 * lane + 1] = {{codes[4], codes[5], codes[6], codes[7]}};
    __syncwarp();
    const auto store_half = [&](int half) {
      const Quad& quad = quads[half * kWarpSize + lane];
      const int offset = half * kTileSize / 2 - 4 * lane;
      if (kIsAligned || (count - offset >= 4 && reinterpret_cast<u64>(dst) % 16 == 0))
        return store_words<4>(dst + offset, Quad(quad).words);
      MTA_NO_UNROLL
      for (int i = 0; i < 4 && offset + i < count; ++i) dst[offset + i] = quad.words[i];
    };
    store_half(0);
    store_half(1);
  }

  void write_nibbles(u8* dst, u32 word) const {
    if (can_access_word(dst)) return store_words<1>(dst, &word);
    MTA_UNROLL
    for (int i = 0; i < kElementsPerThread / 2; ++i)
      if (2 * i < count) dst[i] = u8(word >> 8 * i);
  }

  template <class T>
  void write_unpacked(void* tensor, const U* codes) const {
    T* dst = assume_global(static_cast<T*>(tensor) + first);
    if (can_access_vector(dst)) {
      store_words<kWordsPerAccess<T>>(dst, PackedCodes::pack<T>(codes).words);
    } else {
      MTA_UNROLL
      for (int i = 0; i < kElementsPerThread; ++i)
        if (i < count) dst[i] = T(codes[i]);
    }
  }

  template <class T>
  void write_scales(void* scales, U scale) const {
    __syncwarp();  // The block's other threads have read the old scale.
    if ((kIsAligned || count > 0) && threadIdx.x % (kBlockSize / kElementsPerThread) == 0)
      assume_global(static_cast<T*>(scales))[u64(first) / kBlockSize] = T(scale);
  }

  const Span& get_block(int) const { return *this; }
  template <class T>
  const T& select_block(const T& value, int) const {
    return value;
  }

  U reduce_block_maxima(const U* thread_value) const {
    return reduce_block_threads(*thread_value, [](U a, U b) { return maximum(a, b); });
  }
  U reduce_block_sums(const U* thread_value) const {
    return reduce_block_threads(*thread_value, [](U a, U b) { return a + b; });
  }

  bool has_lane_at_least(U x, u32 limit) const { return __any_sync(kFullWarpMask, x >= limit); }
  I get_noise(Noise generator, int i) const { return generator.generate(u32(first), U(i)); }
  I get_block_noise(Noise generator) const { return generator.generate(u32(first) / kBlockSize * kBlockSize, 0); }

 private:
  // Reduces across the threads that share a quantization block.
  template <class Combine>
  static U reduce_block_threads(U x, Combine combine) {
    MTA_UNROLL
    for (int distance = 1; distance < kBlockSize / kElementsPerThread; distance *= 2)
      x = combine(x, __shfl_xor_sync(kFullWarpMask, x, distance));
    return x;
  }

  // The widest access has 16 bytes, so fp32 takes two of four elements each.
  template <class T>
  static constexpr int kAccessCount = sizeof(T) < 4 ? 1 : 2;
  template <class T>
  static constexpr int kWordsPerAccess = kElementsPerThread * int(sizeof(T)) / kAccessCount<T> / 4;

  template <class T>
  bool can_access_vector(const T* address) const {
    return kIsAligned ||
           (count >= kElementsPerThread && reinterpret_cast<u64>(address) % (4 * kWordsPerAccess<T>) == 0);
  }

  bool can_access_word(const u8* address) const {
    return kIsAligned || (count >= kElementsPerThread && reinterpret_cast<u64>(address) % 4 == 0);
  }
};

// The accessor for a format's `load`. It reads the codes that are already in registers.
template <class Base>
struct FetchedSpan : Base {
  const FetchedOperand& fetched;

  template <class T>
  void read(const void*, U* codes) const {
    fetched.codes.unpack<T>(codes);
  }

  template <class T>
  void read_aux(const void*, U* codes) const {
    fetched.aux.unpack<T>(codes);
  }

  template <class T>
  U read_scales(const void*) const {
    return fetched.scale;
  }

  const FetchedSpan& get_block(int) const { return *this; }
};

}  // namespace mta::cuda
