// Builds batches from an op's tensor lists.
#pragma once

#include <array>
#include <functional>
#include <set>

#include "host/overlaps.h"
#include "host/prefetch.h"
#include "host/variants.h"

namespace mta {

// The lists that form an operand, and its allowed formats. The tensors' dtypes select one.
struct OperandSource {
  int list, aux_list;  // If `aux_list` is -1, a quantized tensor is passed as a pair (codes, scales).
  std::vector<u8> formats;
  bool accepts_pairs = false;

  OperandSource(int list, int aux_list, const std::vector<std::string>& names) : list(list), aux_list(aux_list) {
    for (const auto& name : names) formats.push_back(targets.get_format_id(name));
    for (const u8 id : formats) accepts_pairs |= aux_list < 0 && get_format_info(id).elements_per_aux != kNoAux;
  }
};

// The lists that a kernel takes.
struct Signature {
  std::vector<OperandSource> operands;
  size_t list_count;
  u32 writes;
  ProgramVariants variants;
};

// Tuples, so that no callback can change a list while it is read.
class TensorLists {
  std::vector<py::tuple> lists;

 public:
  TensorLists(const py::handle& object, size_t expected) {
    const auto check_list = [](const py::handle& value, const std::string& name) {
      if (!PyList_Check(value.ptr()) && !PyTuple_Check(value.ptr()))
        throw py::type_error(name + " is a " + Py_TYPE(value.ptr())->tp_name + ", not a list");
      return py::tuple(py::reinterpret_borrow<py::object>(value));
    };
    for (const py::handle list : check_list(object, "tensor_lists")) {
      const std::string name = "tensor_lists[" + std::to_string(lists.size()) + "]";
      lists.push_back(check_list(list, name));
      if (lists.back().size() != lists[0].size())
        throw py::value_error(name + " has " + std::to_string(lists.back().size()) +
                              " tensors, but tensor_lists[0] has " + std::to_string(lists[0].size()));
    }
    if (lists.size() != expected)
      throw py::value_error("expected " + std::to_string(expected) + " tensor lists, got " +
                            std::to_string(lists.size()));
  }

  Py_ssize_t get_length() const { return lists[0].size(); }
  PyObject* get_tensor(int list, Py_ssize_t index) const { return PyTuple_GET_ITEM(lists[list].ptr(), index); }
  void prefetch_from(Py_ssize_t first) const {
    std::vector<PyObject*> objects;
    for (size_t list = 0; list < lists.size(); ++list)
      for (Py_ssize_t index = first; index < std::min<Py_ssize_t>(first + kTensorsPerPrefetch, get_length()); ++index)
        objects.push_back(get_tensor(list, index));
    prefetch_tensors(objects, false);
  }

  static Label make_label(int list, Py_ssize_t index) { return {"tensor_lists[%zd][%zd]", list, index}; }
};

// If the format is known, FP8 codes may have dtype uint8. Optimizers store them so, because torch cannot unpickle FP8.
inline bool has_code_dtype(const TensorView& view, Dtype codes) {
  return view.dtype == codes || (view.dtype == Dtype::uint8 && (codes == Dtype::e4m3 || codes == Dtype::e5m2));
}

inline u8 select_format(const OperandSource& source, const OperandView& operand) {
  for (const u8 id : source.formats)
    if ((source.formats.size() == 1 ? has_code_dtype(operand.data, get_format_info(id).dtype)
                                    : get_format_info(id).dtype == operand.data.dtype) &&
        get_format_info(id).aux_dtype == (operand.aux.object ? operand.aux.dtype : Dtype::none) &&
        (get_format_info(id).elements_per_aux != kNoAux) == bool(operand.aux.object))
      return id;
  std::set<std::string> dtypes, aux_dtypes;
  for (const u8 id : source.formats) {
    if ((get_format_info(id).elements_per_aux != kNoAux) != bool(operand.aux.object)) continue;
    dtypes.insert(kDtypeNames[int(get_format_info(id).dtype)]);
    if (get_format_info(id).dtype == operand.data.dtype)
      aux_dtypes.insert(kDtypeNames[int(get_format_info(id).aux_dtype)]);
  }
  const bool is_aux_invalid = !aux_dtypes.empty();
  std::string message = (is_aux_invalid ? operand.aux_label : operand.label).format() + " has dtype " +
                        (is_aux_invalid ? operand.aux : operand.data).format_attribute("dtype") + "; expected one of:";
  for (const auto& name : is_aux_invalid ? aux_dtypes : dtypes) message += " " + name;
  py::set_error(torch.helpers.attr("UnsupportedDtype"), message.c_str());
  throw py::error_already_set();
}

inline void check_size(const TensorView& view, const Label& label, i64 expected, const Label& reference_label) {
  if (view.numel != expected)
    throw py::value_error(label.format() + " has " + std::to_string(view.numel) + " elements, but " +
                          reference_label.format() + " calls for " + std::to_string(expected));
}

inline void check_same_complexness(const TensorView& view, const Label& label, const TensorView& other,
                                   const Label& other_label) {
  if (view.is_complex != other.is_complex)
    throw py::type_error(label.format() + " has dtype " + view.format_attribute("dtype") + ", but " +
                         other_label.format() + " has " + other.format_attribute("dtype"));
}

inline void add_ranges(OverlapCheck& overlaps, const OperandView* operands, int count, u32 writes) {
  for (int k = 0; k < count; ++k) {
    const TensorView& view = operands[k].data;
    const bool is_written = writes >> k & 1;
    bool in_place = false;  // An input may alias an output of the same descriptor exactly.
    for (int j = 0; j < count && !is_written; ++j)
      in_place |= (writes >> j & 1) && operands[j].data.data == view.data && operands[j].data.itemsize == view.itemsize;
    if (!in_place) overlaps.add(view, is_written, operands[k].label);
    if (operands[k].aux.object) overlaps.add(operands[k].aux, is_written, operands[k].aux_label);
  }
}

inline void check_matrix(const TensorView& view, const Label& label) {
  if (view.ndim < 2)
    throw py::value_error(label.format() + " has shape " + view.format_attribute("shape") +
                          ", but values per row or column need two dimensions. Distinguish matrices from vectors with "
                          "`if x.dim() >= 2`");
}

inline TensorBatches build_batches(const Signature& signature, const TensorLists& lists, bool allows_multiple_devices) {
  const int count = int(signature.operands.size());
  if (count == 0 || count > kMaxOperands)
    throw py::value_error("a kernel takes 1 to " + std::to_string(kMaxOperands) + " lists, not " +
                          std::to_string(count));
  const py::dict no_settings;
  TensorBatches batches;
  OverlapCheck overlaps;
  std::vector<OperandView> operands(count);
  std::vector<py::object> owners(2 * count);
  for (Py_ssize_t index = 0; index < lists.get_length(); ++index) {
    if (index % kTensorsPerPrefetch == 0) lists.prefetch_from(index);
    TensorBatch* batch = nullptr;
    const OperandView& first = operands[0];
    const auto read_tensor = [&](PyObject* object, const Label& label, bool is_written, py::object& owner,
                                 TensorView& view) {
      if (batch && object == first.data.object) {
        view = first.data;
      } else {
        read_view(object, label, owner, view);
      }
      if (!batch)
        batch = allows_multiple_devices || index == 0 ? &batches.get_or_create(view, lists.get_length(), count)
                                                      : batches.all[0].get();
      batch->check_device(view, label);
      if (is_written) batch->written_tensors.append(py::handle(object));
    };
    for (int k = 0; k < count; ++k) {
      const OperandSource& source = signature.operands[k];
      OperandView& operand = operands[k];
      PyObject *data = lists.get_tensor(source.list, index),
               *aux = source.aux_list < 0 ? nullptr : lists.get_tensor(source.aux_list, index);
      operand.label = TensorLists::make_label(source.list, index);
      operand.aux_label = TensorLists::make_label(source.aux_list, index);
      if (source.accepts_pairs && PyTuple_Check(data) && PyTuple_GET_SIZE(data) == 2) {
        aux = PyTuple_GET_ITEM(data, 1), data = PyTuple_GET_ITEM(data, 0);
        operand.aux_label = {"tensor_lists[%zd][%zd][1]", source.list, index};
      }
      read_tensor(data, operand.label, signature.writes >> k & 1, owners[2 * k], operand.data);
      operand.aux.object = nullptr;
      if (aux) read_tensor(aux, operand.aux_label, signature.writes >> k & 1, owners[2 * k + 1], operand.aux);
      operand.format = select_format(source, operand);
    }
    // Packed codes have no shape. They follow the descriptor's other tensors in row-major order.
    const auto first_unpacked =
        std::find_if_not(operands.begin(), operands.end(), std::mem_fn(&OperandView::is_packed));
    const OperandView& reference = first_unpacked == operands.end() ? first : *first_unpacked;
    const i64 numel = reference.data.numel * (reference.is_packed() ? 2 : 1);
    bool has_packed = false;
    for (const OperandView& operand : operands) {
      has_packed |= operand.is_packed();
      check_size(operand.data, operand.label, operand.is_packed() ? count_packed_bytes(numel) : numel, reference.label);
      check_same_complexness(operand.data, operand.label, reference.data, reference.label);
      if (!operand.aux.object) continue;
      check_same_complexness(operand.aux, operand.aux_label, operand.data, operand.label);
      check_size(operand.aux, operand.aux_label, count_scales(get_format_info(operand.format), numel), operand.label);
    }
    if (signature.writes) add_ranges(overlaps, operands.data(), count, signature.writes);
    const u8 variant_index = signature.variants.select(reference.data, reference.label);
    const ProgramVariant& variant = signature.variants[variant_index];
    TensorDescriptor& descriptor = batch->add_descriptor({variant.program, no_settings.ptr(), no_settings.ptr()},
                                                         u32(index), lists.get_tensor(0, index));
    descriptor.variant = variant_index;
    if (variant.is_factored) check_matrix(reference.data, reference.label);
    if (variant.is_factored || signature.variants.size() > 2)
      for (const OperandView& operand : operands)
        if (!operand.is_packed() && !operand.data.has_same_shape(reference.data))
          throw py::value_error(operand.label.format() + " has shape " + operand.data.format_attribute("shape") +
                                ", but " + reference.label.format() + " has " +
                                reference.data.format_attribute("shape"));
    if (variant.reads_sizes) batch->add_sizes(reference.data.ndim, [&](int d) { return reference.data.shape[d]; });
    if (variant.is_factored) {
      descriptor.is_matrix = true;
      descriptor.matrix_shape = MatrixShape::from_view(reference.data, reference.label);
    }
    const i64 size = reference.data.is_complex ? 2 * numel : numel;
    batch->add_operand_views(operands.data(), count, size, signature.writes, descriptor.is_matrix || has_packed);
  }
  overlaps.finish(batches);
  return batches;
}

}  // namespace mta
