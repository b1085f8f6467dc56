// A schedule bound to a batch and to the values of its settings. Both backends launch from this.
#pragma once

#include "host/settings.h"

namespace mta {

class BoundSchedule {
  std::vector<u64> records;
  std::vector<u32> record_offsets;  // By pass, then by program instance.
  ReductionResults* reduction_buffers = nullptr;
  float* workspace = nullptr;

  void check_descriptors() {
    for (const ProgramInstance& instance : batch->instances)
      if (instance.program >= schedule->requirements.size())
        throw py::value_error("the batch uses program " + std::to_string(instance.program) +
                              ", which the schedule lacks");
    bool has_workspace = false;
    for (const ProgramRequirements& requirements : schedule->requirements)
      has_workspace |= !requirements.factored_arrays.empty();
    for (const TensorDescriptor& descriptor : batch->descriptors) {
      const ProgramRequirements& requirements = get_requirements(descriptor);
      if (descriptor.operand_count < requirements.operand_count ||
          descriptor.scalar_count < requirements.scalar_count || (requirements.is_matrix && !descriptor.is_matrix) ||
          (descriptor.header.size && batch->scratch_arrays.size() < requirements.scratch_count))
        throw py::value_error(
            "tensor " + std::to_string(descriptor.header.tensor_index) +
            " of the batch lacks an operand, scalar, matrix shape or scratch array that its program needs");
      if (descriptor.input_count && !batch->has_bound_inputs)
        throw py::type_error("the rule has step_inputs, but this step got none");
      if (requirements.has_slices &&
          descriptor.header.size >> 32 >= std::max<i64>(descriptor.matrix_shape.first_extent, 1))
        throw py::value_error("tensor " + std::to_string(descriptor.header.tensor_index) +
                              " of the batch has 2^32 elements or more per index of its first dimension");
      if (!has_workspace) continue;
      workspace_offsets.push_back(workspace_size);
      for (const Axes axes : requirements.factored_arrays) workspace_size += get_padded_size(descriptor, axes);
    }
  }

  void encode_settings(const py::dict& arguments) {
    SettingsEncoder encoder(*batch, arguments);
    record_offsets.reserve(schedule->passes.size() * batch->instances.size());
    for (const Pass& pass : schedule->passes) {
      const Body* last_body = nullptr;
      size_t last_offset = 0;
      for (const ProgramInstance& instance : batch->instances) {
        if (const Body* body = pass.bodies[instance.program].get()) {
          const size_t start = records.size();
          records.resize(start + body->settings.size());
          const u64* previous = body == last_body ? records.data() + last_offset : nullptr;
          encoder.write_record(*body, instance, previous, records.data() + start) ? void(last_offset = start)
                                                                                  : records.resize(start);
          last_body = body;
        }
        record_offsets.push_back(u32(last_offset));
      }
    }
  }

  // Padding aligns every workspace array for the widest access.
  static i64 get_padded_size(const TensorDescriptor& descriptor, Axes axes) {
    return (count_elements(descriptor, axes) + 3) / 4 * 4;
  }

 public:
  const std::shared_ptr<TensorBatch> batch;
  const std::shared_ptr<Schedule> schedule;
  // Whether Python accesses the reduction results between passes. If so, no two passes may share a launch.
  const bool has_all_reduce;
  std::vector<i64> workspace_offsets;  // By descriptor, in floats. Empty if no program needs a workspace.
  i64 workspace_size = 0;

  BoundSchedule(std::shared_ptr<TensorBatch> batch_, std::shared_ptr<Schedule> schedule_, const py::dict& arguments,
                bool has_all_reduce)
      : batch(std::move(batch_)), schedule(std::move(schedule_)), has_all_reduce(has_all_reduce) {
    check_descriptors();
    encode_settings(arguments);
  }

  size_t get_reduction_buffer_bytes() const {
    return schedule->buffer_count * (batch->descriptors.size() + 1) * sizeof(ReductionResults);
  }
  size_t get_bytes() const { return get_reduction_buffer_bytes() + workspace_size * sizeof(float); }

  // `memory` holds the reduction buffers, followed by the workspace.
  void assign_memory(char* memory) {
    reduction_buffers = reinterpret_cast<ReductionResults*>(memory);
    workspace = reinterpret_cast<float*>(memory + get_reduction_buffer_bytes());
  }

  PassContext make_context(const Pass& pass) const {
    PassContext context = {reduction_buffers};
    context.tensor_count = u32(batch->descriptors.size());
    if (pass.buffer_index >= 0)
      context.output_buffer = reduction_buffers + size_t(pass.buffer_index) * (context.tensor_count + 1);
    return context;
  }

  const ProgramRequirements& get_requirements(const TensorDescriptor& descriptor) const {
    return schedule->requirements[batch->instances[descriptor.instance].program];
  }

  const Body* get_body(const Pass& pass, const TensorDescriptor& descriptor) const {
    const Body* body = pass.bodies[batch->instances[descriptor.instance].program].get();
    return body && body->is_first_tensor_only && descriptor.header.tensor_index != 0 ? nullptr : body;
  }

  const u64* get_record(const Pass& pass, const TensorDescriptor& descriptor) const {
    return records.data() +
           record_offsets[(&pass - schedule->passes.data()) * batch->instances.size() + descriptor.instance];
  }

  static i64 count_elements(const TensorDescriptor& descriptor, Axes axes) {
    if (axes.rows && axes.columns) return descriptor.header.size;
    if (axes.is_per_slice) return descriptor.matrix_shape.first_extent;
    return descriptor.matrix_shape.count * (axes.rows ? descriptor.matrix_shape.rows : 1) *
           (axes.columns ? descriptor.matrix_shape.columns : 1);
  }

  // Returns the offset of a descriptor's workspace array `index`, in floats.
  i64 get_workspace_offset(const TensorDescriptor& descriptor, u32 index) const {
    i64 offset = workspace_offsets[descriptor.header.tensor_index];
    for (u32 i = 0; i < index; ++i)
      offset += get_padded_size(descriptor, get_requirements(descriptor).factored_arrays[i]);
    return offset;
  }

  static SliceLayout get_slice_layout(const TensorDescriptor& descriptor, Axes domain_axes, Axes operand_axes) {
    if (operand_axes.is_per_slice)
      return {u32(count_elements(descriptor, domain_axes) / std::max<i64>(descriptor.matrix_shape.first_extent, 1)), 1};
    const u32 rows = domain_axes.rows ? descriptor.matrix_shape.rows : 1,
              columns = domain_axes.columns ? descriptor.matrix_shape.columns : 1;
    return operand_axes.columns ? SliceLayout{rows, columns}
                                : SliceLayout{operand_axes.rows ? columns : rows * columns, 1};
  }

  Operand get_operand(const TensorDescriptor& descriptor, const Body& body, int k) const {
    const OperandRef& ref = body.operands[k];
    if (ref.is_scratch()) {
      const ScratchArray* array = batch->find_scratch_array(ref.index);
      return {array ? array->addresses[descriptor.header.tensor_index] : nullptr, nullptr};
    }
    Operand operand = ref.is_workspace ? Operand{workspace + get_workspace_offset(descriptor, ref.index), nullptr}
                                       : batch->table->operands[descriptor.first_operand + ref.index];
    if (body.traits.access[k] != Access::direct)
      operand.aux = __builtin_bit_cast(void*, get_slice_layout(descriptor, body.iteration_domain, ref.axes));
    return operand;
  }

  u8 get_format(const TensorDescriptor& descriptor, const Body& body, int k) const {
    const OperandRef& ref = body.operands[k];
    if (ref.is_scratch()) {
      const ScratchArray* array = batch->find_scratch_array(ref.index);
      return array ? array->format : targets.fp32;
    }
    return ref.is_workspace ? targets.fp32 : batch->table->formats[descriptor.first_operand + ref.index];
  }

  u64 get_scalar(const TensorDescriptor& descriptor, ScalarRef ref) const {
    const DescriptorTable& table = *batch->table;
    if (ref.kind == ScalarRef::kState) return table.scalars[descriptor.first_scalar + ref.index];
    if (ref.kind == ScalarRef::kRows) return as_word(double(descriptor.matrix_shape.global_rows));
    if (ref.kind == ScalarRef::kColumns) return as_word(double(descriptor.matrix_shape.global_columns));
    if (ref.kind == ScalarRef::kSize)
      return table.scalars[descriptor.first_scalar + descriptor.scalar_count - 1 - ref.index];
    const u32 k = descriptor.first_operand + ref.index;
    return get_format_info(table.formats[k]).elements_per_aux == kPerTensor
               ? make_tagged_pointer(kFloat, table.operands[k].aux)
               : 0;
  }
};

// Runs the passes of one BoundSchedule. Only the CUDA driver can make it fail.
struct Runner {
  virtual ~Runner() = default;
  virtual void run(size_t first_pass, size_t end_pass) = 0;
};

// One device.
struct Backend {
  py::object allocate;  // Takes a number of doubles, and returns a tensor on the device.

  virtual ~Backend() = default;
  virtual size_t get_workspace_bytes(const BoundSchedule&) const { return 0; }
  // Compiles any body that is not yet compiled.
  virtual std::unique_ptr<Runner> create_runner(const BoundSchedule&, char* workspace) = 0;
};

class Launch {
  const std::shared_ptr<Backend> backend;
  std::unique_ptr<Runner> runner;

 public:
  BoundSchedule bound;
  // Kernels point into it. It may be freed once they are enqueued, because torch reuses memory in stream order.
  py::object memory = py::none();

  Launch(std::shared_ptr<TensorBatch> batch, std::shared_ptr<Schedule> schedule, const py::dict& arguments,
         std::shared_ptr<Backend> backend_, bool has_all_reduce)
      : backend(std::move(backend_)), bound(std::move(batch), std::move(schedule), arguments, has_all_reduce) {
    TensorView view = {};
    if (const size_t bytes = bound.get_bytes() + backend->get_workspace_bytes(bound)) {
      memory = backend->allocate((bytes + sizeof(double) - 1) / sizeof(double));
      py::object owner;
      read_view(memory.ptr(), {"the workspace", 0, 0}, owner, view);
    }
    bound.assign_memory(view.data);
    runner = backend->create_runner(bound, view.data + bound.get_bytes());
  }

  Launch(const Launch&) = delete;

  void run(size_t first_pass, size_t end_pass) {
    const size_t pass_count = bound.schedule->passes.size();
    runner->run(std::min(first_pass, pass_count), std::min(end_pass, pass_count));
    if (end_pass <= pass_count) return;  // Python may still read the results of the last pass.
    for (const py::handle copy_back : bound.batch->copy_backs) copy_back();
    // Last, so that it overlaps with the GPU's execution.
    if (!bound.batch->written_tensors.empty()) torch.increment_version(bound.batch->written_tensors);
  }
};

}  // namespace mta
