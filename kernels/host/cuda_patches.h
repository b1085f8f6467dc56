// Decides which tensors kernels/cuda/patches.h reduces, and lays out their partial results.
#pragma once

#include "bits.h"
#include "factored_grid.h"
#include "host/bound_schedule.h"

namespace mta {

// The partial results of one tensor's patches for one reduced operand.
struct PartialResults {
  float* values;
  void* target;
  SliceLayout slices;
  i64 slice_count;
};

inline PatchGrid get_patch_grid(const TensorDescriptor& descriptor) {
  return {descriptor.matrix_shape.rows, descriptor.matrix_shape.columns};
}

inline u32 count_patches(const TensorDescriptor& descriptor) {
  const PatchGrid grid = get_patch_grid(descriptor);
  return u32(descriptor.matrix_shape.count) * grid.count_vertical() * grid.count_horizontal();
}

// A smaller matrix would leave most threads of a patch idle.
inline bool has_patch_shape(const TensorDescriptor& descriptor, const Body& body) {
  const PatchGrid grid = get_patch_grid(descriptor);
  return body.iteration_domain.rows && body.iteration_domain.columns && descriptor.header.size > 0 &&
         descriptor.header.size >> 32 == 0 && grid.rows >= kPatchRows / 4 && grid.columns >= kTileSize / 2 &&
         grid.columns % 8 == 0 && std::none_of(body.operands.begin(), body.operands.end(), [](const OperandRef& ref) {
           return ref.axes.is_per_slice;
         });
}

inline bool can_reduce_patches(const BoundSchedule& bound, const TensorDescriptor& descriptor, const Body& body) {
  if (!has_patch_shape(descriptor, body)) return false;
  uintptr_t address_bits = 0;
  for (int k = 0; k < body.traits.operand_count; ++k) {
    const Operand operand = bound.get_operand(descriptor, body, k);
    address_bits |= uintptr_t(operand.data) | (body.traits.access[k] == Access::direct ? uintptr_t(operand.aux) : 0);
  }
  return address_bits % 16 == 0;
}

inline size_t count_partial_results(const TensorDescriptor& descriptor, Axes target) {
  const SliceLayout shape = get_patch_grid(descriptor).get_partials_shape(target.columns);
  return size_t(descriptor.matrix_shape.count) * shape.length * shape.stride;
}

// An upper bound, because the workspace addresses are not yet known.
inline size_t count_partial_results(const TensorDescriptor& descriptor, const Body& body) {
  size_t count = 0;
  if (has_patch_shape(descriptor, body))
    for_each_bit(body.reduced_mask, [&](int k) { count += count_partial_results(descriptor, body.operands[k].axes); });
  return count;
}

// Points `operand` at new partial results, allocated from `workspace`.
inline PartialResults redirect_to_partials(const TensorDescriptor& descriptor, Axes target, Operand& operand,
                                           float*& workspace) {
  const PatchGrid grid = get_patch_grid(descriptor);
  SliceLayout slices = grid.get_partials_shape(target.columns);
  if (!target.rows && !target.columns) slices = {slices.length * slices.stride, 1};
  const PartialResults partials = {workspace, operand.data, slices, BoundSchedule::count_elements(descriptor, target)};
  operand = {workspace, __builtin_bit_cast(void*, grid)};
  workspace += count_partial_results(descriptor, target);
  return partials;
}

}  // namespace mta
