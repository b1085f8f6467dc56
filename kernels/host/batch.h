// The validated tensor descriptors of one call on one device. Building a batch writes to no tensor.
#pragma once

#include <memory>
#include <vector>

#include "host/targets.h"
#include "host/tensor.h"
#include "scalars.h"

namespace mta {

// A program with its settings. Several descriptors may share one.
struct ProgramInstance {
  u32 program;  // Its index in the schedule.
  // Two dicts, which the batch keeps alive. Values that change at every step are in `group` and not in `settings`.
  PyObject *settings, *group;

  bool operator==(const ProgramInstance& other) const {
    return program == other.program && settings == other.settings && group == other.group;
  }
};

// A tensor as a stack of matrices. Of a sharded tensor, a rank may hold only some of the rows or columns.
struct MatrixShape {
  i64 count;
  i64 first_extent;  // Of the tensor's first dimension.
  u32 rows, columns, global_rows, global_columns;

  static MatrixShape from_view(const TensorView& view, const Label& label) {
    MatrixShape matrix_shape = {1, view.shape[0]};
    for (int d = 0; d < view.ndim - 2; ++d) matrix_shape.count *= view.shape[d];
    const i64 rows = view.shape[view.ndim - 2], columns = view.shape[view.ndim - 1];
    if (view.is_complex || std::max<i64>(rows, 1) * std::max<i64>(columns, 1) >> 32)
      throw py::value_error(label.format() + " is " + view.format_attribute("dtype") + " of " +
                            view.format_attribute("shape") +
                            ", but values per row or column need real matrices of fewer than 2^32 elements");
    matrix_shape.rows = matrix_shape.global_rows = u32(rows);
    matrix_shape.columns = matrix_shape.global_columns = u32(columns);
    return matrix_shape;
  }
};

// The tensors at one index of the tensor lists, or one parameter with its gradient and state.
struct TensorDescriptor {
  DescriptorHeader header;
  u32 instance, first_operand, first_scalar;
  u8 operand_count, scalar_count;
  bool unscales_gradient;  // Whether the update also unscales the gradient in place.
  bool is_matrix;          // Whether `matrix_shape` is set. Only factored programs need it.
  u8 variant;              // The index of its ProgramVariant.
  u8 input_count;          // The number of last operands that `bind_inputs` sets.
  MatrixShape matrix_shape;
};

// One operand of a descriptor, as the caller passed it.
struct OperandView {
  TensorView data, aux;
  u8 format;
  Label label, aux_label;

  bool has_blocks() const { return get_format_info(format).elements_per_aux > kPerElement; }
  // Packed codes are flat, in the memory order of the descriptor's other operands.
  bool is_packed() const { return get_format_info(format).is_packed; }
  bool has_elementwise_aux() const { return get_format_info(format).elements_per_aux == kPerElement; }
};

inline i64 count_packed_bytes(i64 value_count) { return (value_count + 1) / 2; }

inline i64 count_scales(const FormatInfo& format, i64 value_count) {
  return format.elements_per_aux == kPerTensor ? 1
                                               : (value_count + format.elements_per_aux - 1) / format.elements_per_aux;
}

// The part of a batch that references no Python object, and so can be cached between steps.
struct DescriptorTable {
  std::vector<TensorDescriptor> descriptors;
  std::vector<Operand> operands;
  std::vector<u8> formats;  // By operand.
  std::vector<u64> scalars;
  std::vector<std::pair<uintptr_t, uintptr_t>> written_ranges;  // Disjoint address ranges, in ascending order.
};

// An array per descriptor that Python reads or writes between two passes.
struct ScratchArray {
  u8 format;
  std::vector<char*> addresses;
};

struct TensorBatch {
  Device device_id;
  py::object device;
  const std::shared_ptr<DescriptorTable> table;
  std::vector<TensorDescriptor>& descriptors = table->descriptors;
  std::vector<ProgramInstance> instances;
  py::list owners;           // Per descriptor: its parameter, or its first tensor.
  py::list written_tensors;  // Tensors whose version counter must be incremented.
  py::list copy_backs;       // Callbacks that copy dense temporaries back to their operands.
  std::vector<py::object> references;
  std::vector<ScratchArray> scratch_arrays;
  bool has_temporaries = false, has_bound_inputs = false;

  explicit TensorBatch(const TensorView& view)
      : TensorBatch(view.device, py::handle(view.object).attr("device"), std::make_shared<DescriptorTable>()) {}
  TensorBatch(Device device_id, py::object device, std::shared_ptr<DescriptorTable> table)
      : device_id(device_id), device(std::move(device)), table(std::move(table)) {}

  // An empty batch has one descriptor with no elements, so that it still produces global reductions and outputs.
  static std::shared_ptr<TensorBatch> create_empty(const TensorView& on_device, const ProgramInstance& instance) {
    const auto batch = std::make_shared<TensorBatch>(on_device);
    batch->add_instance(instance);
    batch->descriptors.push_back({{}, 0, 0, 0, 255, 255, false, true, 0, 0, {}});
    batch->table->operands.resize(255);
    batch->table->formats.resize(255, targets.fp32);
    batch->table->scalars.resize(255);
    return batch;
  }

  size_t size() const { return owners.size(); }

  void* retain_tensor(const TensorView& view) {
    references.push_back(py::reinterpret_borrow<py::object>(view.object));
    return view.data;
  }

  // Adds the next scratch array. `offsets` count elements of `memory`.
  void add_scratch_array(const TensorView& memory, const std::vector<i64>& offsets) {
    check_device(memory, {"the scratch array", 0, 0});
    const u8 format = memory.dtype == Dtype::float32    ? targets.fp32
                      : memory.dtype == Dtype::bfloat16 ? targets.bf16
                                                        : targets.get_format_id("fp16");
    if (memory.dtype != get_format_info(format).dtype || !memory.is_contiguous || memory.needs_copy ||
        offsets.size() != size())
      throw py::value_error("a scratch array needs contiguous floats of 16 or 32 bits and " + std::to_string(size()) +
                            " offsets, but got " + memory.format_attribute("dtype") + " of " +
                            memory.format_attribute("shape") + " and " + std::to_string(offsets.size()) + " offsets");
    ScratchArray array = {format, std::vector<char*>(descriptors.size())};
    char* const start = static_cast<char*>(retain_tensor(memory));
    for (size_t index = 0; index < offsets.size(); ++index) {
      if (offsets[index] < 0 || offsets[index] > memory.numel - descriptors[index].header.size)
        throw py::value_error("offsets[" + std::to_string(index) + "] is " + std::to_string(offsets[index]) +
                              ", so its tensor exceeds the scratch array of " + std::to_string(memory.numel) +
                              " elements");
      array.addresses[index] = start + offsets[index] * get_format_info(format).itemsize;
    }
    scratch_arrays.push_back(std::move(array));
  }

  // `inputs` has the step inputs of each descriptor in turn.
  void bind_inputs(const std::vector<TensorView>& inputs) {
    auto input = inputs.begin();
    for (const TensorDescriptor& descriptor : descriptors) {
      const i64 size = descriptor.matrix_shape.first_extent;
      for (int k = descriptor.operand_count - descriptor.input_count; k < descriptor.operand_count; ++k, ++input) {
        if (input == inputs.end() || input->dtype != Dtype::float32 || !input->is_contiguous || input->needs_copy ||
            input->numel != size || input->device != device_id)
          throw py::value_error("tensor " + std::to_string(descriptor.header.tensor_index) +
                                " of the batch needs step inputs of " + std::to_string(size) +
                                " contiguous float32 elements on its device");
        table->operands[descriptor.first_operand + k].data = retain_tensor(*input);
      }
    }
    has_bound_inputs = true;
  }

  // The descriptor of an empty batch has none.
  const ScratchArray* find_scratch_array(u32 index) const {
    return index < scratch_arrays.size() ? &scratch_arrays[index] : nullptr;
  }

  bool may_write(const void* address) const {
    const auto target = reinterpret_cast<uintptr_t>(address);
    const auto& written_ranges = table->written_ranges;
    const auto found = std::partition_point(written_ranges.begin(), written_ranges.end(),
                                            [&](const auto& range) { return range.second <= target; });
    return found != written_ranges.end() && found->first <= target;
  }

  void check_device(const TensorView& view, const Label& label) const {
    if (view.device != device_id)
      throw py::value_error(label.format() + " is on " + view.format_attribute("device") +
                            ", but the other tensors of its batch are on " + std::string(py::str(device)));
  }

  void add_instance(const ProgramInstance& instance) {
    instances.push_back(instance);
    for (PyObject* dict : {instance.settings, instance.group})
      references.push_back(py::reinterpret_borrow<py::object>(dict));
  }

  TensorDescriptor& add_descriptor(const ProgramInstance& instance, u32 seed, PyObject* owner) {
    TensorDescriptor& descriptor = descriptors.emplace_back();
    descriptor.header.tensor_index = u32(descriptors.size() - 1);
    descriptor.header.seed = seed;
    descriptor.first_operand = u32(table->operands.size());
    descriptor.first_scalar = u32(table->scalars.size());
    assign_descriptor(descriptor, instance, owner);
    return descriptor;
  }

  // Must be called for each descriptor in order. Matrices and vectors may alternate between two instances.
  void assign_descriptor(TensorDescriptor& descriptor, const ProgramInstance& instance, PyObject* owner) {
    const auto matches = [&](size_t distance) {
      return distance <= instances.size() && instances[instances.size() - distance] == instance;
    };
    const size_t distance = matches(1) ? 1 : matches(2) ? 2 : (add_instance(instance), 1);
    descriptor.instance = u32(instances.size() - distance);
    if (PyList_Append(owners.ptr(), owner)) throw py::error_already_set();
  }

  // These append to the last descriptor.
  Operand& add_operand(u8 format, void* data) {
    ++descriptors.back().operand_count;
    table->formats.push_back(format);
    return table->operands.emplace_back(Operand{data, nullptr});
  }

  void add_scalar(const TensorView& fp32) {
    ++descriptors.back().scalar_count;
    table->scalars.push_back(make_tagged_pointer(kFloat, retain_tensor(fp32)));
  }

  // The sizes are the last scalars, in reverse order. `get_size` takes the index of a dimension.
  template <class GetSize>
  void add_sizes(int ndim, GetSize get_size) {
    descriptors.back().scalar_count += ndim;
    for (int d = ndim - 1; d >= 0; --d) table->scalars.push_back(as_word(double(get_size(d))));
  }

  // Each view has `size` values. One that is not in the descriptor's memory order is copied to a temporary.
  void add_operand_views(const OperandView* views, int count, i64 size, u32 writes, bool must_be_row_major) {
    const TensorView* order = select_memory_order(views, count, writes, must_be_row_major);
    descriptors.back().header.size = size;
    for (int k = 0; k < count; ++k) {
      const OperandView& view = views[k];
      const TensorView* data_order = view.is_packed() ? nullptr : order;
      Operand& operand = add_operand(view.format, get_ordered_data(view.data, data_order, writes >> k & 1, view.label));
      if (view.has_elementwise_aux()) {
        operand.aux = get_ordered_data(view.aux, order, writes >> k & 1, view.aux_label);
      } else if (view.aux.object) {
        operand.aux = get_ordered_data(view.aux, nullptr, writes >> k & 1, view.aux_label);
      }
    }
  }

 private:
  // Quantization blocks follow the memory order of their codes, so that order takes precedence. Returns null for
  // row-major.
  static const TensorView* select_memory_order(const OperandView* views, int count, u32 writes,
                                               bool must_be_row_major) {
    const auto get_order = [](const TensorView& view) {
      return view.is_contiguous || !view.is_dense() ? nullptr : &view;
    };
    const OperandView* quantized = nullptr;
    for (int k = 0; k < count; ++k) {
      if (!views[k].has_blocks() || views[k].is_packed()) continue;
      if (!quantized) quantized = &views[k];
      if (get_order(views[k].data) ? !views[k].data.has_memory_order(get_order(quantized->data))
                                   : get_order(quantized->data) != nullptr)
        throw py::value_error(views[k].label.format() + " and " + quantized->label.format() +
                              " are quantized in blocks, and must have the same memory order");
    }
    if (must_be_row_major && quantized && get_order(quantized->data))
      throw py::value_error(
          quantized->label.format() +
          " is quantized, and must be row-major when used with int4 or with row or column reductions");
    if (must_be_row_major) return nullptr;
    const TensorView* order = get_order(quantized ? quantized->data : views[writes ? __builtin_ctz(writes) : 0].data);
    for (int k = 0; order && k < count; ++k) {
      if (views[k].is_packed()) continue;
      if (views[k].data.has_same_shape(*order) &&
          (!views[k].has_elementwise_aux() || views[k].aux.has_same_shape(*order)))
        continue;
      if (!quantized) return nullptr;
      throw py::value_error(views[k].label.format() + " must have the shape of " + quantized->label.format() + ", " +
                            order->format_attribute("shape") + ", which is quantized and not row-major");
    }
    return order;
  }

  void* get_ordered_data(const TensorView& view, const TensorView* order, bool is_written, const Label& label) {
    if (!view.needs_copy && view.has_memory_order(order)) return retain_tensor(view);
    has_temporaries = true;
    const py::object temporary = torch.helpers.attr("make_dense_copy")(
        py::handle(view.object), py::handle(order ? order->object : Py_None), label.format(),
        is_written ? py::handle(copy_backs) : py::handle(Py_None));
    py::object unused;
    return retain_tensor(make_view(temporary.ptr(), label, unused));
  }
};

// One batch per device, in order of first occurrence.
struct TensorBatches {
  std::vector<std::shared_ptr<TensorBatch>> all;

  u32 find_index(const TensorBatch& batch) const {
    u32 index = 0;
    while (all[index].get() != &batch) ++index;
    return index;
  }

  TensorBatch& get_or_create(const TensorView& view, size_t expected_count, size_t operands) {
    for (const auto& batch : all)
      if (batch->device_id == view.device) return *batch;
    TensorBatch& batch = *all.emplace_back(std::make_shared<TensorBatch>(view));
    batch.descriptors.reserve(expected_count);
    batch.table->operands.reserve(expected_count * operands);
    batch.table->formats.reserve(expected_count * operands);
    batch.references.reserve(expected_count * (operands + 1));
    return batch;
  }
};

}  // namespace mta
