// Evaluates the scalar part of a body on the CPU.
#pragma once

#include "host/bound_schedule.h"

namespace mta {

// Consecutive tensors usually have the same settings and step. The previous results are then reused.
class ScalarEvaluator {
  const BoundSchedule& bound;
  const Pass& pass;
  const PassContext& context;
  const Body* body = nullptr;
  const u64* record = nullptr;
  u64 scalars[kMaxBindings];
  double inputs[kMaxBindings];

  static double read_binding(const ScalarBindings& bindings, ScalarBinding binding) {
    switch (binding.kind) {
      case ScalarBinding::kSetting:
        return bindings.get_setting(binding.index);
      case ScalarBinding::kScalar:
        return bindings.get_scalar(binding.index);
      case ScalarBinding::kAddress:
        return bindings.get_address(binding.index);
      case ScalarBinding::kSum:
        return bindings.get_sum(binding.index);
      case ScalarBinding::kTotal:
        return bindings.get_total(binding.index);
      default:
        return bindings.get_is_first(binding.index);
    }
  }

 public:
  union {
    LoopControl control;               // For a loop body.
    double outputs[2 * kMaxBindings];  // For a scalar body: pairs of a value and its store condition.
  };
  float constants[kMaxConstants];

  ScalarEvaluator(const BoundSchedule& bound, const Pass& pass, const PassContext& context)
      : bound(bound), pass(pass), context(context) {}

  ScalarBindings compute(const Body& next_body, const TensorDescriptor& descriptor, size_t instruction_set) {
    const u64* next_record = bound.get_record(pass, descriptor);
    bool has_changed = &next_body != body || next_record != record;
    body = &next_body, record = next_record;
    for (size_t i = 0; i < body->scalars.size(); ++i) scalars[i] = bound.get_scalar(descriptor, body->scalars[i]);
    const ScalarBindings bindings = {context, descriptor.header.tensor_index, record, scalars};
    for (size_t i = has_changed ? 0 : body->shared_input_count; i < body->inputs.size(); ++i) {
      const double input = read_binding(bindings, body->inputs[i]);
      has_changed = has_changed || as_word(input) != as_word(inputs[i]);
      inputs[i] = input;
    }
    if (has_changed) body->cpu_functions[instruction_set].compute(inputs, outputs, constants);
    return bindings;
  }

  void run_scalar_body(const Body& scalar_body, const TensorDescriptor& descriptor, size_t instruction_set) {
    const ScalarBindings bindings = compute(scalar_body, descriptor, instruction_set);
    for (size_t i = 0; i < scalar_body.outputs.size(); ++i) {
      const ScalarBinding binding = scalar_body.outputs[i];
      const double value = outputs[2 * i];
      if (outputs[2 * i + 1] == 0) continue;
      if (binding.kind == ScalarBinding::kScalar) bindings.set_scalar(binding.index, value);
      if (binding.kind == ScalarBinding::kSetting) bindings.set_setting(binding.index, value);
      if (binding.kind == ScalarBinding::kSum)
        context.output_buffer[descriptor.header.tensor_index].sums[binding.index] = value;
    }
  }
};

}  // namespace mta
