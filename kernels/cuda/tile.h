// One thread's part of a tile: fetches the operands, decodes them, and applies the loop body.
#pragma once

#include "cuda/accumulator.h"
#include "cuda/broadcast.h"
#include "cuda/span.h"

namespace mta::cuda {

// The values that one thread computes for its block, before any element is read.
template <class Body>
struct BlockState {
  Body body;
  NoiseSeeds seeds;
  float inverse_scale, absmax[Body::kOperandCount];
  bool is_enabled;

  void prepare(const ScalarBindings& bindings, u32 seed) {
    LoopControl control;
    body.prepare(bindings, control);
    is_enabled = control.is_enabled != 0;
    if constexpr (Body::kRoundsStochastically) seeds = NoiseSeeds::create(seed, control.step);
    if constexpr (Body::kUnscalesGradient) inverse_scale = float(control.inverse_scale);
    MTA_UNROLL
    for (int k = 0; k < Body::kOperandCount; ++k)
      if (Body::kHasAbsmax >> k & 1) absmax[k] = control.absmax[k];
  }

  Rounding get_rounding(int k) const {
    return Body::kRoundsStochastically ? seeds.make_rounding(k, Body::kHasAbsmax >> k & 1 ? absmax[k] : -1)
                                       : Rounding{};
  }
};

// kIsAligned has the same meaning as in Span.
template <bool kIsAligned, class Body, class... Formats>
struct Tile {
  static constexpr int kOperandCount = Body::kOperandCount;
  using Values = F[kOperandCount][kElementsPerThread];

  const Operand* operands;
  i64 first;
  int count;

  // The tile starts at element `begin`, and the tensor has `remaining` elements from there on.
  Tile(const Operand* operands, i64 begin, int remaining = kTileSize) : operands(operands) {
    const int start = threadIdx.x % kWarpSize * kElementsPerThread;
    first = begin + start;
    count = kIsAligned ? kElementsPerThread : remaining - start;
  }

  // Whether `operands` of a tensor of `size` elements satisfy kIsAligned.
  static bool is_aligned(const Operand* operands, i64 size) {
    u64 address_bits = 0;
    bool can_broadcast = true;
    MTA_UNROLL
    for (int k = 0; k < kOperandCount; ++k) {
      if (Body::kFactored >> k & 1) {
        can_broadcast &= Factored::is_aligned(operands[k], Body::kPerColumn >> k & 1, size);
      } else {
        address_bits |= u64(operands[k].data) | u64(operands[k].aux);
      }
    }
    return can_broadcast && address_bits % 16 == 0;
  }

  // All loads are issued before any is decoded, so that a tile waits for memory once and not once per operand.
  void fetch(FetchedOperand* fetched) const { fetch_from<0, Formats...>(fetched); }

  // Whether the first operand is zero in the whole tile.
  bool is_gradient_zero() const { return is_first_operand_zero<Formats...>(); }

  void scale_gradient(float factor) const { scale_first_operand<Formats...>(factor); }

  // Decodes what was fetched, applies the body and stores the results.
  void run(const BlockState<Body>& state, const FetchedOperand* fetched, Accumulator& accumulator) const {
    Values values;
    decode(fetched, values);
    u32 salt = 0;
    if constexpr (Body::kIsUpdate && (Formats::kIsSalted || ...)) salt = compute_tile_salt(values);
    apply_body(state, values, accumulator);
    store<0, Formats...>(state, salt, fetched, values);
  }

  void decode(const FetchedOperand* fetched, Values& values) const { decode_from<0, Formats...>(fetched, values); }

  void apply_body(const BlockState<Body>& state, Values& values, Accumulator& accumulator) const {
    MTA_UNROLL
    for (int i = 0; i < kElementsPerThread; ++i) {
      if (!kIsAligned && i >= count) continue;  // Padding stays zero, and adds nothing to a sum.
      F x[kOperandCount];
      MTA_UNROLL
      for (int k = 0; k < kOperandCount; ++k) x[k] = values[k][i];
      state.body.apply(x, accumulator);
      if constexpr (Body::kUnscalesGradient) x[kGradient] *= state.inverse_scale;
      if constexpr (Body::kIsUpdate && (Formats::kLosesInfinity || ...))
        reset_overflowed_moments(x + kFirstMoment, Body::kMomentCount);
      MTA_UNROLL
      for (int k = 0; k < kOperandCount; ++k) values[k][i] = x[k];
    }
  }

 private:
  template <class Format>
  using FormatSpan = Span<Format::kBlockSize, kIsAligned>;

  template <int k, class Format, class... Rest>
  void fetch_from(FetchedOperand* fetched) const {
    const FormatSpan<Format> span{first, count};
    if constexpr ((Body::kReads & Body::kFactored) >> k & 1) {
      fetched[k].codes = Factored::fetch(span, operands[k], Body::kPerColumn >> k & 1);
    } else if constexpr (Body::kReads >> k & 1) {
      span.template fetch_operand<Format>(operands[k], fetched[k]);
    }
    if constexpr (sizeof...(Rest) > 0) fetch_from<k + 1, Rest...>(fetched);
  }

  template <int k, class Format, class... Rest>
  void decode_from(const FetchedOperand* fetched, Values& values) const {
    if constexpr (Body::kReads >> k & 1)
      Format::load(FetchedSpan<FormatSpan<Format>>{{first, count}, fetched[k]}, operands[k], values[k]);
    // Padding affects salts and block scales, and a code of 0 need not decode to zero.
    MTA_UNROLL
    for (int i = 0; i < kElementsPerThread; ++i)
      if (!(Body::kReads >> k & 1) || (!kIsAligned && i >= count)) values[k][i] = 0;
    if constexpr (sizeof...(Rest) > 0) decode_from<k + 1, Rest...>(fetched, values);
  }

  template <int k, class Format, class... Rest>
  void store(const BlockState<Body>& state, u32 salt, const FetchedOperand* fetched, const Values& values) const {
    if constexpr (Body::kWrites >> k & 1) {
      const Rounding rounding = state.get_rounding(k);
      const FormatSpan<Format> span{first, count};
      if constexpr (Format::kHasMaskedStore && (Body::kHasIdleElements & Body::kReads) >> k & 1) {
        Format::store_masked(span, FetchedSpan<FormatSpan<Format>>{span, fetched[k]}, operands[k], rounding, values[k]);
      } else {
        Format::store(span, operands[k], Format::kIsSalted ? rounding.add_salt(salt) : rounding, values[k]);
      }
    }
    if constexpr (sizeof...(Rest) > 0) store<k + 1, Rest...>(state, salt, fetched, values);
  }

  static u32 compute_tile_salt(const Values& values) {
    u32 salt = 0;
    MTA_UNROLL
    for (int i = 0; i < kElementsPerThread; ++i) salt += compute_salt(values[kGradient][i], values[kWeight][i]);
    MTA_UNROLL
    for (int distance = 1; distance < kWarpSize; distance *= 2) salt += __shfl_xor_sync(kFullWarpMask, salt, distance);
    return salt;
  }

  template <class First, class...>
  void scale_first_operand(float factor) const {
    FetchedOperand fetched;
    Values values;
    fetch_from<0, First>(&fetched);
    decode_from<0, First>(&fetched, values);
    MTA_UNROLL
    for (int i = 0; i < kElementsPerThread; ++i) values[0][i] *= factor;
    First::store(FormatSpan<First>{first, count}, operands[0], {}, values[0]);
  }

  template <class First, class...>
  bool is_first_operand_zero() const {
    FetchedOperand fetched;
    Values values;
    fetch_from<0, First>(&fetched);
    decode_from<0, First>(&fetched, values);
    U nonzero_bits = 0;
    MTA_UNROLL
    for (int i = 0; i < kElementsPerThread; ++i) nonzero_bits |= get_magnitude_bits(values[0][i]);
    return !__any_sync(kFullWarpMask, nonzero_bits != 0);
  }
};

}  // namespace mta::cuda
