// Scalar access for generated code: settings, per-tensor state, and the reduction results of earlier passes. On the CPU
// only the host code includes this header, so it is compiled for one instruction set.
#pragma once

#include "table.h"

namespace mta {

// A word holds either a double or a tagged pointer to a number. The tag is in the upper 16 bits. As a double, such a
// word is a NaN that arithmetic never produces.
enum PointerTag : u64 { kFloat = 0xfff9, kDouble, kInt, kLong, kBool, kFloatPerTensor };
constexpr int kAddressBits = 48;

inline double as_double(const u64& word) { return reinterpret_cast<const double&>(word); }
inline u64 as_word(const double& number) { return reinterpret_cast<const u64&>(number); }

template <class T>
inline T* untag_pointer(u64 word) {
  return reinterpret_cast<T*>(word & ((1ull << kAddressBits) - 1));
}

inline u64 make_tagged_pointer(PointerTag tag, const void* address) { return u64(tag) << kAddressBits | u64(address); }

inline double read_number(u64 word, u32 tensor_index) {
  const u64 tag = word >> kAddressBits;
  if (tag < kFloat) return as_double(word);
  if (tag == kFloat) return *untag_pointer<float>(word);
  if (tag == kDouble) return *untag_pointer<double>(word);
  if (tag == kInt) return *untag_pointer<int>(word);
  if (tag == kLong) return double(*untag_pointer<i64>(word));
  if (tag == kBool) return *untag_pointer<bool>(word);
  return untag_pointer<float>(word)[tensor_index];
}

// Does nothing if `word` is not a tagged pointer.
inline void write_number(u64 word, u32 tensor_index, double number) {
  const u64 tag = word >> kAddressBits;
  if (tag == kFloat) *untag_pointer<float>(word) = float(number);
  if (tag == kDouble) *untag_pointer<double>(word) = number;
  if (tag == kInt) *untag_pointer<int>(word) = int(number);
  if (tag == kLong) *untag_pointer<i64>(word) = i64(number);
  if (tag == kBool) *untag_pointer<bool>(word) = number != 0;
  if (tag == kFloatPerTensor) untag_pointer<float>(word)[tensor_index] = float(number);
}

inline ReductionResults make_identity_results() {
  const double lowest = as_double(0xfff0ull << kAddressBits);
  return {{}, {lowest, lowest, lowest, lowest}};
}

template <int kSumCount = kSumsPerPass, int kMaximumCount = kMaximaPerPass>
inline void combine_results(ReductionResults& result, const ReductionResults& other) {
  for (int i = 0; i < kSumCount; ++i) result.sums[i] += other.sums[i];
  for (int i = 0; i < kMaximumCount; ++i)
    if (other.maxima[i] > result.maxima[i] || other.maxima[i] != other.maxima[i]) result.maxima[i] = other.maxima[i];
}

// The scalars of one tensor. mta/scheduling/bodies.py assigns the indices.
struct ScalarBindings {
  static constexpr int kSlotsPerPass = kSumsPerPass + kMaximaPerPass;

  const PassContext& context;
  u32 tensor_index;
  const u64* record;   // The encoded settings.
  const u64* scalars;  // The per-tensor scalars.

  double get_setting(int index) const { return read_number(record[index], tensor_index); }
  double get_scalar(int index) const { return read_number(scalars[index], tensor_index); }
  double get_address(int index) const { return as_double(scalars[index]); }
  double get_sum(int index) const { return read_reduction(index, tensor_index); }
  double get_total(int index) const { return read_reduction(index, context.tensor_count); }
  double get_is_first(int) const { return tensor_index == 0; }

  void set_setting(int index, double number) const { write_number(record[index], tensor_index, number); }
  void set_scalar(int index, double number) const { write_number(scalars[index], tensor_index, number); }

 private:
  double read_reduction(int index, u32 tensor) const {
    return reinterpret_cast<const double*>(context.reduction_buffers +
                                           u64(index / kSlotsPerPass) * (context.tensor_count + 1) +
                                           tensor)[index % kSlotsPerPass];
  }
};

// The functions below are operations of generated code.

inline double whole_power(double base, double exponent) {
  double result = 1;
  for (u64 remaining_bits = exponent > 0 ? u64(exponent) : 0; remaining_bits; remaining_bits >>= 1, base *= base)
    if (remaining_bits & 1) result *= base;
  return result;
}

// A window is a ring buffer with a non-negative fp32 value for each recent step. The values have the same order as
// their bits.
constexpr int kWindowSize = 100;

inline bool is_all_zero(const u32* window) {
  u32 nonzero_bits = 0;
  for (int i = 0; i < kWindowSize; ++i) nonzero_bits |= window[i];
  return nonzero_bits == 0;
}

inline u32 get_float_bits(const float& number) { return reinterpret_cast<const u32&>(number); }

// Returns element `rank` of the sorted window as it will be after `value` is inserted, by radix selection.
inline double window_rank(double address, double step, double value, double rank) {
  const u32* window = untag_pointer<u32>(as_word(address));
  if (!window || is_all_zero(window)) return float(value);
  const u32 inserted = get_float_bits(float(value)), evicted = window[u64(step) % kWindowSize];
  u32 result = 0;
  for (u32 bit = 1u << 30; bit; bit >>= 1) {
    const u32 candidate = result | bit;
    int smaller_count = (inserted < candidate) - (evicted < candidate);
    for (int i = 0; i < kWindowSize; ++i) smaller_count += window[i] < candidate;
    if (smaller_count <= int(rank)) result = candidate;
  }
  return reinterpret_cast<const float&>(result);
}

// The first nonzero `value` fills the whole window.
inline double window_push(double address, double step, double value, double is_enabled) {
  u32* window = untag_pointer<u32>(as_word(address));
  if (!window || is_enabled == 0) return 0;
  const u32 inserted = get_float_bits(float(value));
  if (is_all_zero(window))
    for (int i = 0; i < kWindowSize; ++i) window[i] = inserted;
  window[u64(step) % kWindowSize] = inserted;
  return 0;
}

}  // namespace mta
