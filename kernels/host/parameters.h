// Builds batches from an optimizer's parameters and state, and validates every tensor.
#pragma once

#include "host/bound_schedule.h"
#include "host/lists.h"
#include "host/optimizer_inputs.h"

namespace mta {

// The index of a parameter's batch, and the storage of its state.
struct Placement {
  const Storage* storage;
  u32 batch;
  u8 variant;
};

class ParameterReader {
  const OptimizerInputs& inputs;
  const OperandSource grad_source{0, -1, {"fp32", "fp16", "bf16"}};
  OverlapCheck overlaps;
  const size_t param_count = inputs.params.size();
  // Reused for each parameter.
  OperandView operands[kMaxOperands];
  std::vector<TensorView> fp32_state;

  static bool is_usable(PyObject* tensor, TensorView& view) {
    return tensor && try_read_view(tensor, view) && !view.needs_copy;
  }
  static bool find_view(PyObject* state, const py::object& key, TensorView& view) {
    return is_usable(find_state_value(state, key), view);
  }

  // `shape_template` has the shape and the strides of the decoded values.
  static bool is_valid_state(const TensorView& view, const TensorView& shape_template, Dtype dtype,
                             const TensorView& param, bool paged, bool is_row_major) {
    if (!has_code_dtype(view, dtype) || view.is_complex != param.is_complex || !shape_template.has_same_shape(param) ||
        !shape_template.has_memory_order(param.is_dense() && !is_row_major ? &param : nullptr))
      return false;
    if (!paged || param.device.is_cpu()) return view.device == param.device;
    return view.device.is_cpu() && (!view.numel || call_method(view.object, torch.is_pinned).ptr() == Py_True);
  }

  bool find_operands(PyObject* state, const Storage& storage, bool is_row_major) {
    const TensorView& param = operands[1].data;
    for (size_t i = 0; i < storage.fields.size(); ++i) {
      const Field& field = storage.fields[i];
      const FormatInfo& format = get_format_info(field.format);
      OperandView& operand = operands[1 + i];
      operand.format = field.format;
      operand.aux.object = nullptr;
      operand.label = operand.aux_label = operands[1].label;
      const auto [codes, aux, shape_template, intermediates] =
          FieldTensors(state, field, storage.paged && !param.device.is_cpu());
      if (i > 0) {
        TensorView shape_view;
        if (!is_usable(codes, operand.data)) return false;
        if (format.is_packed && !(try_read_shape(shape_template, shape_view) && operand.data.is_contiguous &&
                                  operand.data.numel == count_packed_bytes(param.numel)))
          return false;
        if (!is_valid_state(operand.data, format.is_packed ? shape_view : operand.data, format.dtype, param,
                            storage.paged, is_row_major))
          return false;
      }
      if (format.elements_per_aux == kNoAux) continue;
      if (!is_usable(aux, operand.aux)) return false;
      if (operand.has_elementwise_aux()
              ? !is_valid_state(operand.aux, operand.aux, format.aux_dtype, param, storage.paged, is_row_major)
              : operand.aux.dtype != format.aux_dtype || !operand.aux.is_contiguous ||
                    operand.aux.numel != count_scales(format, param.numel) || operand.aux.device != param.device)
        return false;
    }
    return true;
  }

  // A master that aliases its weight uses no memory, and need not be removed.
  static bool has_unused_master(PyObject* state, const Storage& storage, const TensorView& param) {
    for (const py::object& key : storage.unused_master_keys) {
      TensorView view;
      if (PyObject* master = find_state_value(state, key);
          master && !(try_read_view(master, view) && view.data == param.data))
        return true;
    }
    return false;
  }

  bool find_fp32_state(PyObject* state, const py::object& key, i64 size, Device device) {
    TensorView& view = fp32_state.emplace_back();
    return find_view(state, key, view) && view.dtype == Dtype::float32 && !view.is_complex && view.numel == size &&
           view.is_contiguous && view.device == device;
  }

  // Returns false if the state is missing or does not match the layout.
  bool add_parameter(const ParamEntry& param_entry) {
    const ParamRange& range = *param_entry.active_range->range;
    PyObject *param = param_entry.param, *state = param_entry.state.ptr(), *counter = param_entry.counter.ptr();
    const Py_ssize_t index = range.first + param_entry.get_offset(), group_index = range.group_index;
    OperandView &gradient = operands[kGradient], &weight = operands[kWeight];
    weight.aux.object = nullptr;
    weight.label = {"param_groups[%zd]['params'][%zd]", group_index, index};
    gradient.label = {"param_groups[%zd]['params'][%zd].grad", group_index, index};
    const LocalPair local(param_entry, inputs);
    py::object owners[2];
    read_view(local.weight, weight.label, owners[0], weight.data);
    read_view(local.grad, gradient.label, owners[1], gradient.data);
    select_format(grad_source, weight);
    gradient.format = select_format(grad_source, gradient);
    check_same_complexness(gradient.data, gradient.label, weight.data, weight.label);
    if (!gradient.data.has_same_shape(weight.data))
      throw py::value_error(gradient.label.format() + " has shape " + gradient.data.format_attribute("shape") +
                            ", but the parameter has " + weight.data.format_attribute("shape"));
    TensorBatch& batch = batches.get_or_create(weight.data, param_count, 4);
    batch.check_device(gradient.data, gradient.label);
    overlaps.add(weight.data, true, weight.label);
    if (!weight.data.is_dense())
      torch.helpers.attr("check_no_self_overlap")(py::handle(weight.data.object), weight.label.format());

    const u8 variant_index = range.variants.select(weight.data, weight.label);
    const ProgramVariant& variant = range.variants[variant_index];
    const Layout& layout = *range.layouts[variant_index];
    const bool is_large = local.get_global_size(weight.data.numel) >= layout.min_large_size && !weight.data.is_complex;
    const Storage& storage = layout.by_dtype[int(weight.data.dtype) - int(Dtype::float32)][is_large];
    const int count = int(storage.fields.size()) + 1;
    if (count > kMaxOperands)
      throw py::value_error(weight.label.format() + " needs " + std::to_string(count) +
                            " operands for its gradient, weight and moments; the limit is " +
                            std::to_string(kMaxOperands));

    TensorDescriptor shape_descriptor = {};
    if (layout.is_factored) {
      check_matrix(weight.data, weight.label);
      shape_descriptor.matrix_shape = MatrixShape::from_view(weight.data, weight.label);
      shape_descriptor.matrix_shape.global_rows = u32(local.get_global_extent(2, shape_descriptor.matrix_shape.rows));
      shape_descriptor.matrix_shape.global_columns =
          u32(local.get_global_extent(1, shape_descriptor.matrix_shape.columns));
    }
    fp32_state.clear();
    if (!find_operands(state, storage, layout.is_factored) || has_unused_master(state, storage, weight.data))
      return false;
    for (const auto& [key, axes] : layout.factored)
      if (!find_fp32_state(state, key, BoundSchedule::count_elements(shape_descriptor, axes), batch.device_id))
        return false;
    for (const auto& [key, size] : layout.scalars)
      if (!find_fp32_state(counter, key, size, batch.device_id)) return false;

    const Label state_label{"state[param_groups[%zd]['params'][%zd]]", group_index, index};
    for (const TensorView& view : fp32_state) overlaps.add(view, true, state_label);
    for (int k = kWeight; k < count; ++k)
      for (const TensorView* view : {&operands[k].data, &operands[k].aux})
        if (view->object && view != &weight.data) overlaps.add(*view, true, state_label);

    TensorDescriptor& descriptor =
        batch.add_descriptor(param_entry.active_range->get_instance(variant_index), param_entry.get_seed(), param);
    descriptor.is_matrix = layout.is_factored;
    descriptor.matrix_shape = shape_descriptor.matrix_shape;
    const u32 write_mask = (1u << count) - 2;  // Every operand but the gradient.
    batch.add_operand_views(operands, count, weight.data.count_values(), write_mask, descriptor.is_matrix);
    for (size_t i = 0; i < fp32_state.size(); ++i)
      i < layout.factored.size() ? void(batch.add_operand(targets.fp32, batch.retain_tensor(fp32_state[i])))
                                 : batch.add_scalar(fp32_state[i]);
    if (variant.reads_sizes)
      batch.add_sizes(weight.data.ndim,
                      [&](int d) { return local.get_global_extent(weight.data.ndim - d, weight.data.shape[d]); });
    if (variant.input_count) {
      descriptor.input_count = u8(variant.input_count), descriptor.matrix_shape.first_extent = weight.data.shape[0];
      for (u32 i = 0; i < variant.input_count; ++i) batch.add_operand(targets.fp32, nullptr);
    }
    batch.written_tensors.append(py::handle(param));
    if (weight.data.object != param) batch.written_tensors.append(py::handle(weight.data.object));
    placements.push_back({&storage, batches.find_index(batch), variant_index});
    return true;
  }

 public:
  TensorBatches batches;
  std::vector<Placement> placements;
  std::vector<std::pair<size_t, size_t>> invalid_states;  // Pairs of a ParamRange's index and an offset within it.

  explicit ParameterReader(const OptimizerInputs& inputs) : inputs(inputs) {
    placements.reserve(param_count);
    inputs.visit_entries(false, [&](const ParamEntry& param_entry) {
      if (!add_parameter(param_entry))
        invalid_states.emplace_back(param_entry.active_range->range_index, param_entry.get_offset());
      return true;
    });
    overlaps.finish(batches);
  }
};

}  // namespace mta
