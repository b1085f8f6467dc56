// Encodes the numbers and tensors that a body reads by name as a record of words (scalars.h).
#pragma once

#include "host/batch.h"
#include "host/schedule.h"

namespace mta {

class SettingsEncoder {
  TensorBatch& batch;
  const py::dict& arguments;
  std::vector<std::pair<PyObject*, u64>> encoded_tensors;  // Several passes read the same tensors, some via a copy.
  PyObject* last_settings = nullptr;
  std::vector<char> is_from_group;  // For each setting of the last record.

  // Canonicalizes NaN, whose payload could otherwise match a PointerTag.
  static u64 encode_number(double value) { return value == value ? as_word(value) : 0x7ff8ull << kAddressBits; }

  static std::optional<PointerTag> get_pointer_tag(const TensorView& view) {
    if (view.is_complex || view.needs_copy) return {};
    switch (view.dtype) {
      case Dtype::float32:
        return kFloat;
      case Dtype::float64:
        return kDouble;
      case Dtype::int32:
        return kInt;
      case Dtype::int64:
        return kLong;
      case Dtype::boolean:
        return kBool;
      default:
        return {};
    }
  }

  // A tensor on the batch's device is read there, when the kernel runs. If the kernel may write it, a copy is read.
  u64 encode_input_tensor(const SettingRef& setting, PyObject* tensor) {
    TensorView view;
    if (!setting.is_per_tensor && try_read_view(tensor, view) && view.numel == 1 && view.device == batch.device_id &&
        get_pointer_tag(view) && !batch.may_write(view.data))
      return make_tagged_pointer(*get_pointer_tag(view), batch.retain_tensor(view));
    const size_t size = setting.is_per_tensor ? batch.size() : 1;
    const py::object converted = torch.helpers.attr("convert_input")(py::handle(tensor), setting.name, size,
                                                                     setting.is_per_tensor, batch.device);
    if (!try_read_view(converted.ptr(), view)) return encode_number(converted.cast<double>());
    if (size == 0) return 0;
    return make_tagged_pointer(setting.is_per_tensor ? kFloatPerTensor : *get_pointer_tag(view),
                               batch.retain_tensor(view));
  }

  u64 encode_output_tensor(const SettingRef& setting, PyObject* tensor) {
    const std::string name = setting.name;
    const Label label = {name.c_str(), 0, 0};
    py::object owner;
    const TensorView view = make_view(tensor, label, owner);
    batch.check_device(view, label);
    const i64 size = setting.is_per_tensor ? batch.size() : 1;
    if (view.numel != size || !view.is_contiguous || !get_pointer_tag(view) ||
        (setting.is_per_tensor && view.dtype != Dtype::float32))
      throw py::value_error(name + " is " + view.format_attribute("dtype") + " of " + view.format_attribute("shape") +
                            "; expected " + std::to_string(size) +
                            (setting.is_per_tensor ? " contiguous float32" : " real number"));
    return size ? make_tagged_pointer(setting.is_per_tensor ? kFloatPerTensor : *get_pointer_tag(view),
                                      batch.retain_tensor(view))
                : 0;
  }

  u64 encode(const SettingRef& setting, PyObject* value) {
    if (!value || value == Py_None) {
      if (setting.is_written) return 0;
      if (setting.fallback) return encode_number(*setting.fallback);
      if (!value) throw py::type_error("the setting " + std::string(setting.name) + " is missing");
    }
    if (setting.is_written) return encode_output_tensor(setting, value);
    if (PyFloat_CheckExact(value)) return encode_number(PyFloat_AS_DOUBLE(value));
    if (!PyObject_TypeCheck(value, torch.tensor)) {
      const double number = PyFloat_AsDouble(value);
      if (number != -1 || !PyErr_Occurred()) return encode_number(number);
      PyErr_Clear();
      throw py::type_error(std::string(setting.name) + " must be a number or a tensor, not " +
                           std::string(py::repr(value)));
    }
    if (setting.is_per_tensor) return encode_input_tensor(setting, value);
    for (const auto& [tensor, word] : encoded_tensors)
      if (tensor == value) return word;
    const u64 word = encode_input_tensor(setting, value);
    if (encoded_tensors.size() < 16) encoded_tensors.emplace_back(value, word);
    return word;
  }

 public:
  SettingsEncoder(TensorBatch& batch, const py::dict& arguments) : batch(batch), arguments(arguments) {}

  // Writes the record of `instance`. `previous` is the record of the last call if that had the same body, or null.
  // Returns false if the two are equal. Launch arguments are the same for all instances, and most groups differ only in
  // the values of `instance.group`.
  bool write_record(const Body& body, const ProgramInstance& instance, const u64* previous, u64* record) {
    const bool shares_settings = previous && instance.settings == last_settings;
    last_settings = instance.settings;
    is_from_group.resize(body.settings.size());
    for (size_t i = 0; i < body.settings.size(); ++i) {
      const SettingRef& setting = body.settings[i];
      PyObject* name = setting.name.ptr();
      if (setting.is_argument) {
        record[i] = previous ? previous[i] : encode(setting, PyDict_GetItem(arguments.ptr(), name));
      } else if (shares_settings && !is_from_group[i]) {
        record[i] = previous[i];
      } else {
        PyObject* value = shares_settings ? nullptr : PyDict_GetItem(instance.settings, name);
        is_from_group[i] = !value;
        record[i] = encode(setting, value ? value : PyDict_GetItem(instance.group, name));
      }
    }
    return !previous || !std::equal(record, record + body.settings.size(), previous);
  }
};

}  // namespace mta
