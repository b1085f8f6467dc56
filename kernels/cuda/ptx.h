// The only CUDA code that a host compiler cannot build. tests/cuda_emulator has a replacement for this header.
#pragma once

#define MTA_UNROLL _Pragma("unroll")
#define MTA_NO_UNROLL _Pragma("unroll 1")

namespace mta::cuda {

inline float half_to_float(unsigned code) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(static_cast<unsigned short>(code)));
  return x;
}

inline unsigned float_to_half(float x) {
  unsigned short code;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(x));
  return code;
}

// Each hex digit of `selector` selects a byte of the two words. With 8 added, it replicates that byte's sign bit.
inline unsigned permute_bytes(unsigned low, unsigned high, unsigned selector) {
  unsigned result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// One access to 1, 2 or 4 aligned words. From C++, the compiler sometimes makes one access for each word.
template <int kCount>
inline void load_words(const void* src, unsigned* words) {
  if constexpr (kCount == 1) asm volatile("ld.global.u32 %0, [%1];" : "=r"(words[0]) : "l"(src));
  if constexpr (kCount == 2)
    asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(src));
  if constexpr (kCount == 4)
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(src));
}

template <int kCount>
inline void store_words(void* dst, const unsigned* words) {
  if constexpr (kCount == 1) asm volatile("st.global.u32 [%0], %1;" ::"l"(dst), "r"(words[0]));
  if constexpr (kCount == 2) asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(dst), "r"(words[0]), "r"(words[1]));
  if constexpr (kCount == 4)
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(dst), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                 "r"(words[3]));
}

// Lets the compiler use global loads and stores on an address from the launch table.
template <class T>
inline T* assume_global(T* address) {
  __builtin_assume(__isGlobal(address));
  return address;
}

}  // namespace mta::cuda
