// The four memory layouts for a codec's codes. Each is a format: it loads and stores the values `x` that one thread
// holds of a span of one or more blocks. `Span` is the device's accessor for those elements.
#pragma once

#include "formats/mask.h"
#include "rounding.h"

namespace mta::MTA_TARGET {

// Rounds off the low `kDroppedBits` bits: to nearest if `noise` is 0, and without bias otherwise.
template <int kDroppedBits>
inline U round_off(U value, I noise) {
  return (value + (1u << (kDroppedBits - 1)) + as_unsigned(noise >> (32 - kDroppedBits))) >> kDroppedBits;
}

// Adds just under half a code in either direction, so that a representable value keeps its code despite rounding errors
// in `position`.
inline F add_dither(F position, I noise) { return mul_add(to_float(noise), (1 - 0x1p-12f) * 0x1p-32f, position); }

// Rounds a bit pattern up to a whole number of octaves. For a magnitude, that is a power of two.
inline U round_up_to_octave(U bits) { return (bits + (kOctave - 1)) & ~(kOctave - 1); }

// Returns `abs_value` with the sign of `x`.
inline F apply_sign(F x, F abs_value) { return from_bits(to_bits(abs_value) | (to_bits(x) & kSignBit)); }

struct CodecDefaults {
  static constexpr bool kIsPositive = false;  // If true, `encode` receives only magnitudes.
  static constexpr bool kUsesHashedNoise = false;
  static constexpr bool kAddsNoiseAfterSign = false;  // Otherwise `encode` adds it to the magnitude.
  // Whether kUnscalableCode means infinity only with a scale word from `mark_infinity`.
  static constexpr bool kMarksInfinityInScale = false;
  static constexpr bool kUsesBlockStatistics = false;  // Whether it defines `compute_block_scale`.
  static constexpr bool kHasEncoder = false;           // Whether it defines `make_encoder(word, absmax)`.
  // Whether it defines a cheaper `FastCodec`, which is valid for blocks whose scale word has a clear sign bit.
  static constexpr bool kHasFastCodec = false;
  // Whether it defines `compute_stable_scale`, and `make_stable_encoder` if kHasEncoder. Floats times a power of two
  // need neither.
  static constexpr bool kHasStableScale = false;
};

// What a format can require of the kernel template in an optimizer's update.
struct FormatDefaults {
  static constexpr bool kReadsAux = false;       // Whether `load` reads a second code per element, of type `Aux`.
  static constexpr bool kLosesInfinity = false;  // If true, the template calls `reset_overflowed_moments`.
  static constexpr bool kIsSalted = false;       // If true, it applies `Rounding::add_salt` for the weights.
  // If true, the CUDA template reads a rule's constants from shared memory.
  static constexpr bool kNeedsRegisters = false;
  // If true, an operand with idle elements is written by `store_masked` instead of `store`.
  static constexpr bool kHasMaskedStore = false;
};

// One code per element.
template <class Codec>
struct Plain : FormatDefaults {
  using Code = typename Codec::Code;
  static constexpr int kBlockSize = 64, kElementsPerAux = kNoAux;
  static constexpr Dtype kDtype = Codec::kDtype, kAuxDtype = Dtype::none;

  template <class Span>
  static void load(const Span& span, const Operand& operand, F* x) {
    U codes[Span::kVectorCount];
    span.template read<Code>(operand.data, codes);
    MTA_FOR_VECTORS(i) x[i] = Codec::decode(codes[i]);
  }

  template <class Span>
  static void store(const Span& span, const Operand& operand, const Rounding& rounding, const F* x) {
    U codes[Span::kVectorCount];
    MTA_FOR_VECTORS(i) codes[i] = Codec::encode(x[i], span.get_noise(rounding.select_noise<Codec>(), i));
    span.template write<Code>(operand.data, codes);
  }
};

// Two codes per element, in two tensors.
template <class Codec>
struct Paired : FormatDefaults {
  using Code = typename Codec::Code;
  using Aux = typename Codec::Aux;
  static constexpr int kBlockSize = 64, kElementsPerAux = kPerElement;
  static constexpr Dtype kDtype = Codec::kDtype, kAuxDtype = Codec::kAuxDtype;
  static constexpr bool kReadsAux = Codec::kReadsAux;

  template <class Span>
  static void load(const Span& span, const Operand& operand, F* x) {
    U codes[Span::kVectorCount], aux[Span::kVectorCount] = {};
    span.template read<Code>(operand.data, codes);
    if (kReadsAux) span.template read_aux<Aux>(operand.aux, aux);
    MTA_FOR_VECTORS(i) x[i] = Codec::decode(codes[i], aux[i]);
  }

  template <class Span>
  static void store(const Span& span, const Operand& operand, const Rounding&, const F* x) {
    U codes[Span::kVectorCount], aux[Span::kVectorCount];
    MTA_FOR_VECTORS(i) Codec::encode(x[i], codes[i], aux[i]);
    span.template write<Code>(operand.data, codes);
    span.template write<Aux>(operand.aux, aux);
  }
};

// A scaled codec is constructed from a 32-bit scale word, which its `compute_scale(absmax)` derives from the bits of
// the largest magnitude. For a block, it may define `compute_block_scale(statistics, noise)` instead. A value that is
// too large to scale gets the codec's kUnscalableCode.
//
// A thread may hold several blocks. Per-block values then have one block in each lane, so that their long chain of
// shuffles and divisions runs once for all blocks; `select_block` broadcasts one block's value to all lanes.
template <class Codec>
struct Scaled : FormatDefaults {
  using Code = typename Codec::Code;
  static constexpr int kBlockSize = Codec::kBlockSize;
  static constexpr Dtype kDtype = Codec::kDtype;
  static constexpr bool kHasMaskedStore = Codec::kHasStableScale;

  template <class Span>
  static void decode(const Span& span, const Operand& operand, U scales, F* x) {
    if constexpr (Codec::kHasFastCodec && Span::kIsFastPath)
      if (!span.has_lane_at_least(scales, kSignBit))
        return Scaled<typename Codec::FastCodec>::decode(span, operand, scales, x);
    const Codec codecs(scales);
    for (int block = 0; block < Span::kBlockCount; ++block, x += Span::kVectorCount) {
      const Codec codec = span.select_block(codecs, block);
      if constexpr (kIsPacked<Code> && sizeof(U) == 16 * sizeof(u32)) {  // One register holds all 16 values.
        span.get_block(block).template look_up_codes<Code>(operand.data, [&](U code) { return codec.decode(code); }, x);
        continue;
      }
      U codes[Span::kVectorCount];
      span.get_block(block).template read<Code>(operand.data, codes);
      MTA_FOR_VECTORS(i) x[i] = codec.decode(codes[i]);
    }
  }

  template <bool kIsMasked>
  static Codec make_encoder(U scales, U absmax) {
    if constexpr (Codec::kHasEncoder && kIsMasked) return Codec::make_stable_encoder(scales, absmax);
    if constexpr (Codec::kHasEncoder) return Codec::make_encoder(scales, absmax);
    return Codec(scales);
  }

  template <bool kAllScalable, class Span, class Mask>
  static void encode(const Span& span, const Operand& operand, const Rounding& rounding, U scales, U absmax, const F* x,
                     const Mask& mask) {
    const Codec codecs = make_encoder<Mask::kIsEnabled>(scales, absmax);
    const Noise generator = rounding.select_noise<Codec>();
    U noise = as_unsigned(span.get_noise(generator, 0));
    for (int block = 0; block < Span::kBlockCount; ++block, x += Span::kVectorCount) {
      const Codec codec = span.select_block(codecs, block);
      const Mask block_mask = mask.get_block(span, block);
      const U scale = span.select_block(scales, block);
      U codes[Span::kVectorCount];
      MTA_FOR_VECTORS(i) {
        const F value = Codec::kIsPositive && !kAllScalable ? magnitude(x[i]) : x[i];
        const U code = codec.encode(value, block_mask.template select_noise<Codec>(as_signed(noise), i, scale));
        noise += generator.stride * u32(sizeof(U) / sizeof(u32));  // A thread's vectors are consecutive.
        codes[i] = kAllScalable                                 ? code
                   : get_magnitude_bits(x[i]) < kUnscalableBits ? code
                                                                : broadcast(Codec::kUnscalableCode);
      }
      span.get_block(block).template write<Code>(operand.data, codes);
    }
  }
};

// Statistics of the magnitudes in each block of a span, as bit patterns.
template <class Span, int kBlockSize, bool kAllScalable, bool kIsPositive>
struct BlockStatistics {
  const Span& span;
  const F* x;
  const U absmax = find_absmax();

  // Returns the smallest nonzero magnitude. It has the largest unsigned negation, while zero has the smallest.
  U find_minimum() const {
    U negated[Span::kBlockCount] = {};
    for_each_magnitude([&](int block, U abs_value) { negated[block] = maximum(negated[block], 0u - abs_value); });
    return minimum(0u - span.reduce_block_maxima(negated), absmax);
  }

  // Returns the mean distance of the bit patterns below `absmax`, which is the logarithm of a ratio. No code can
  // represent a value that is `max_range` or more below, so such a value, and zero, adds nothing.
  U compute_log_range(u32 max_range) const {
    const U offset = max_range - absmax;  // Out-of-range values wrap around with it, and count as `absmax`.
    U sums[Span::kBlockCount] = {};
    for_each_magnitude([&](int block, U abs_value) {
      sums[block] += minimum(abs_value + span.select_block(offset, block), max_range) / u32(kBlockSize);
    });
    return max_range - span.reduce_block_sums(sums);
  }

  // False only if no block's log range exceeds `limit`. With many blocks per thread, it takes half the time of
  // `compute_log_range`.
  bool may_exceed_log_range(u32 limit) const {
    if constexpr (Span::kBlockCount == 1) return true;
    U sums[Span::kBlockCount] = {};
    MTA_UNROLL
    for (int block = 0; block < Span::kBlockCount; ++block) {
      const F* values = x + block * Span::kVectorCount;
      MTA_FOR_VECTORS(i) if (i % 2) sums[block] += (get_key(values[i - 1]) + get_key(values[i])) / u32(kBlockSize);
    }
    return span.has_lane_at_least(absmax - span.reduce_block_sums(sums), limit - kBlockSize);
  }

  U count_above(U limits) const {
    U counts[Span::kBlockCount] = {};
    for_each_magnitude([&](int block, U abs_value) {
      counts[block] = abs_value > span.select_block(limits, block) ? counts[block] + 1u : counts[block];
    });
    return span.reduce_block_sums(counts);
  }

  // Returns the statistics of other values of the same span.
  BlockStatistics with_values(const F* values) const { return {span, values}; }

 private:
  U find_absmax() const {
    U maxima[Span::kBlockCount] = {};
    for_each_magnitude([&](int block, U abs_value) { maxima[block] = maximum(maxima[block], abs_value); });
    return span.reduce_block_maxima(maxima);
  }

  template <class Visitor>
  void for_each_magnitude(Visitor visit) const {
    MTA_UNROLL
    for (int block = 0; block < Span::kBlockCount; ++block) {
      MTA_FOR_VECTORS(i) visit(block, get_key(x[block * Span::kVectorCount + i]));
    }
  }

  // In a positive moment, a set sign bit reads as a value too large to scale, so it need not be cleared.
  static U get_key(F value) {
    return !kAllScalable ? get_scalable_bits(value) : kIsPositive ? to_bits(value) : get_magnitude_bits(value);
  }
};

// One scale word per block of consecutive elements. A bfloat16 scale is the upper half of the word.
template <class Codec>
struct Blockwise : Scaled<Codec> {
  using Scale = typename Codec::Scale;
  static constexpr int kElementsPerAux = Codec::kBlockSize;
  static constexpr Dtype kAuxDtype = Codec::kScaleDtype;
  static constexpr bool kNeedsRegisters = true;
  static constexpr int kShift = 32 - 8 * int(sizeof(Scale));

  template <class Span>
  static void load(const Span& span, const Operand& operand, F* x) {
    Scaled<Codec>::decode(span, operand, span.template read_scales<Scale>(operand.aux) << kShift, x);
  }

  template <class Span, class Mask = NoMask>
  static void store(const Span& span, const Operand& operand, const Rounding& rounding, const F* x,
                    const Mask& mask = {}) {
    if constexpr (Span::kIsFastPath)  // One test of the maxima replaces a test of each value.
      if (try_store<true>(span, operand, rounding, x, mask)) return;
    for (int block = 0; block < Span::kBlockCount; ++block)
      try_store<false>(span.get_block(block), operand, rounding, x + block * Span::kVectorCount,
                       mask.get_block(span, block));
  }

  // `old_span` reads the codes from before the step.
  template <class Span, class OldSpan>
  static void store_masked(const Span& span, const OldSpan& old_span, const Operand& operand, const Rounding& rounding,
                           const F* x) {
    F values[Span::kBlockCount * Span::kVectorCount];
    load(old_span, operand, values);
    const U old_scales = old_span.template read_scales<Scale>(operand.aux) << kShift;
    store(span, operand, rounding, x, ElementMask::create(values, x, old_scales));
  }

  template <bool kAllScalable, class Span, class Mask>
  static bool try_store(const Span& span, const Operand& operand, const Rounding& rounding, const F* x,
                        const Mask& mask) {
    const BlockStatistics<Span, Codec::kBlockSize, kAllScalable, Codec::kIsPositive> statistics{span, x};
    const U absmax = statistics.absmax;
    U scales;
    if constexpr (Mask::kIsEnabled) {
      scales = Codec::compute_stable_scale(statistics, mask, span.get_block_noise(rounding.select_noise<Codec>()));
    } else if constexpr (Codec::kUsesBlockStatistics) {
      scales = Codec::compute_block_scale(statistics, span.get_block_noise(rounding.select_noise<Codec>()));
    } else {
      scales = Codec::compute_scale(absmax);
    }
    if constexpr (!kAllScalable && Codec::kMarksInfinityInScale) {
      U max_abs_bits = {};
      MTA_FOR_VECTORS(i) max_abs_bits = maximum(max_abs_bits, get_magnitude_bits(x[i]));
      scales = span.reduce_block_maxima(&max_abs_bits) < kUnscalableBits ? scales : Codec::mark_infinity(scales);
    }
    span.template write_scales<Scale>(operand.aux, scales >> kShift);
    if constexpr (Codec::kHasFastCodec && kAllScalable) {
      if (!span.has_lane_at_least(absmax | (scales & kSignBit), kUnscalableBits)) {
        Scaled<typename Codec::FastCodec>::template encode<true>(span, operand, rounding, scales, absmax, x, mask);
        return true;
      }
    }
    // A retry writes the scales again. If this test comes earlier, GCC spills all the values to the stack.
    if (kAllScalable && span.has_lane_at_least(absmax, kUnscalableBits)) return false;
    Scaled<Codec>::template encode<kAllScalable>(span, operand, rounding, scales, absmax, x, mask);
    return true;
  }
};

// One scale per tensor, stored as its absmax. Chunks run in any order, so all read the old absmax, and the new one is
// stored after the update.
template <class Codec>
struct Tensorwise : Scaled<Codec> {
  static constexpr int kElementsPerAux = kPerTensor;
  static constexpr Dtype kAuxDtype = Dtype::float32;
  static constexpr bool kLosesInfinity = Codec::kMarksInfinityInScale;  // The absmax has no infinity flag.

  static U load_absmax(const Operand& operand) { return to_bits(broadcast(*static_cast<const float*>(operand.aux))); }

  template <class Span>
  static void load(const Span& span, const Operand& operand, F* x) {
    Scaled<Codec>::decode(span, operand, Codec::compute_scale(load_absmax(operand)), x);
  }

  template <class Span, class Mask = NoMask>
  static void store(const Span& span, const Operand& operand, const Rounding& rounding, const F* x,
                    const Mask& mask = {}) {
    const U absmax = rounding.absmax >= 0 ? to_bits(broadcast(rounding.absmax)) : load_absmax(operand);
    Scaled<Codec>::template encode<false>(span, operand, rounding, Codec::compute_scale(absmax), absmax, x, mask);
  }

  // The scale is stable because such a step rounds `rounding.absmax` up to a power of two.
  template <class Span, class OldSpan>
  static void store_masked(const Span& span, const OldSpan& old_span, const Operand& operand, const Rounding& rounding,
                           const F* x) {
    F values[Span::kBlockCount * Span::kVectorCount];
    load(old_span, operand, values);
    store(span, operand, rounding, x, ElementMask::create(values, x, Codec::compute_scale(load_absmax(operand))));
  }
};

}  // namespace mta::MTA_TARGET

#define MTA_SCALED_FORMAT(name, ...)       \
  MTA_FORMAT(name, Blockwise<__VA_ARGS__>) \
  MTA_FORMAT(name##_per_tensor, Tensorwise<__VA_ARGS__>)
