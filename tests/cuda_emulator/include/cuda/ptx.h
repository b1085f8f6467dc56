// Shadows kernels/cuda/ptx.h, and defines NVRTC's built-ins for the host compiler.
#pragma once

#define MTA_UNROLL
#define MTA_NO_UNROLL
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct Index {
  unsigned x;
};

extern "C" {
extern Index threadIdx, blockIdx;
void __syncthreads();
void __syncwarp();
unsigned long long emulator_shuffle(unsigned long long value, int lane_mask);
void emulator_log_store(const void* address, int bytes);
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  unsigned long long word = 0;
  __builtin_memcpy(&word, &value, sizeof value);
  word = emulator_shuffle(word, lane_mask);
  __builtin_memcpy(&value, &word, sizeof value);
  return value;
}

template <class T>
T __shfl_sync(unsigned mask, T value, unsigned source_lane) {
  return __shfl_xor_sync(mask, value, (source_lane ^ threadIdx.x) % 32);
}

inline int __any_sync(unsigned mask, int predicate) {
  for (int distance = 1; distance < 32; distance *= 2) predicate |= __shfl_xor_sync(mask, predicate, distance);
  return predicate;
}

inline void __threadfence() {}
inline unsigned atomicAdd(unsigned* dst, unsigned value) { return (*dst += value) - value; }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline int __float2int_rz(float x) {
  return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : x < -0x1p31f ? -0x7fffffff - 1 : int(x);
}
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline float fabsf(float x) { return __builtin_fabsf(x); }
inline float __fdividef(float x, float divisor) {
  return x / (fabsf(divisor) > 0x1p126f ? divisor * 0x1p127f : divisor);
}
inline float sqrtf(float x) { return __builtin_sqrtf(x); }
extern "C" {
double sqrt(double), fabs(double), exp(double), log(double), tanh(double);
double pow(double, double), atan2(double, double), copysign(double, double);
float expf(float), logf(float), tanhf(float), powf(float, float), atan2f(float, float), copysignf(float, float);
double expm1(double), log1p(double), sin(double), cos(double), floor(double), rint(double), fmod(double, double);
float expm1f(float), log1pf(float), sinf(float), cosf(float), floorf(float), rintf(float), fmodf(float, float);
}

namespace mta::cuda {

#if defined(__aarch64__)
using Half = __fp16;  // On aarch64, C++ has _Float16 only from GCC 13 on.
#else
using Half = _Float16;
#endif
inline float half_to_float(unsigned code) { return __builtin_bit_cast(Half, static_cast<unsigned short>(code)); }
inline unsigned float_to_half(float x) { return __builtin_bit_cast(unsigned short, Half(x)); }

inline unsigned permute_bytes(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const unsigned byte = bytes >> (selector & 7) * 8 & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  return permute_bytes(low, high, selector & 0x7777);
}

// A GPU faults on an access that is not aligned to its size.
template <int kCount>
void load_words(const void* src, unsigned* words) {
  if (reinterpret_cast<unsigned long>(src) % (4 * kCount)) __builtin_trap();
  __builtin_memcpy(words, src, 4 * kCount);
}

template <int kCount>
void store_words(void* dst, const unsigned* words) {
  if (reinterpret_cast<unsigned long>(dst) % (4 * kCount)) __builtin_trap();
  __builtin_memcpy(dst, words, 4 * kCount);
  emulator_log_store(dst, 4 * kCount);
}

template <class T>
T* assume_global(T* address) {
  return address;
}

}  // namespace mta::cuda
