// Locates each tensor that a kernel needs in a parameter's state.
#pragma once

#include <array>

#include "host/schedule.h"
#include "host/tensor.h"
#include "structmember.h"

namespace mta {

// The state keys of one operand. The weight has no `key`, and a plain format no `aux_key`.
//
// With a `tag`, the key may hold a MomentTensor whose store has that tag. The codes and scales are then the store's.
struct Field {
  u8 format;
  py::object key, aux_key, tag;
  bool needs_store;

  Field(const std::string& format, py::object key, py::object aux_key, py::object tag, bool needs_store)
      : format(targets.get_format_id(format)),
        key(std::move(key)),
        aux_key(std::move(aux_key)),
        tag(std::move(tag)),
        needs_store(needs_store) {}
};

// The state of one kind of parameter.
struct Storage {
  std::vector<Field> fields;  // The weight, then the moments.
  bool paged;
  std::vector<py::object> unused_master_keys;  // A cast, or a change of settings, can leave a master under these.
};

// The state of all parameters that run one program.
struct Layout {
  std::array<std::array<Storage, 2>, 3> by_dtype;  // fp32, fp16, bf16; each for small and for large parameters
  i64 min_large_size;
  // These are contiguous fp32 tensors. Each has a key, and a shape or a size.
  std::vector<std::pair<py::object, Axes>> factored;
  std::vector<std::pair<py::object, i64>> scalars;
  bool is_factored;  // Whether the program has values per row or column. Then all state is row-major.
};

// Returns `state[key]`, or null.
inline PyObject* find_state_value(PyObject* state, const py::object& key) {
  return state && PyDict_Check(state) ? PyDict_GetItemWithError(state, key.ptr()) : nullptr;
}

// Whether each state is empty, or has plain tensors under exactly these keys. Python would take five times as long.
inline bool has_only_plain_tensors(const py::iterable& states, const py::frozenset& keys) {
  for (const py::handle state : states) {
    if (!PyDict_CheckExact(state.ptr())) return false;
    if (const size_t size = PyDict_GET_SIZE(state.ptr()); size != 0 && size != keys.size()) return false;
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(state.ptr(), &position, &key, &value);)
      if (Py_TYPE(value) != torch.tensor || PySet_Contains(keys.ptr(), key) != 1) return PyErr_Clear(), false;
  }
  return true;
}

// Reads one of an object's `__slots__` at its offset, in a tenth of the time of `getattr`.
class SlotReader {
  const char* const name;
  PyTypeObject* type = nullptr;  // Retained, so that no other type reuses the address.
  Py_ssize_t offset = 0;

  bool bind_to_type(PyTypeObject* candidate) {
    const py::object descriptor = py::getattr(reinterpret_cast<PyObject*>(candidate), name, py::none());
    if (Py_TYPE(descriptor.ptr()) != &PyMemberDescr_Type) return false;
    const PyMemberDef& member = *reinterpret_cast<PyMemberDescrObject*>(descriptor.ptr())->d_member;
    if (member.type != T_OBJECT_EX) return false;
    Py_INCREF(candidate);
    type = candidate;
    offset = member.offset;
    return true;
  }

 public:
  explicit constexpr SlotReader(const char* name) : name(name) {}

  // A borrowed reference, or null if the object has no such slot or the slot is empty.
  PyObject* read(PyObject* object) {
    if (Py_TYPE(object) != type && !bind_to_type(Py_TYPE(object))) return nullptr;
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + offset);
  }
};

// A field's tensors, which the state keeps alive. Those that are missing are null, and so are the weight's own codes.
struct FieldTensors {
  PyObject *codes = nullptr, *aux = nullptr;
  PyObject* shape_template = nullptr;  // Of packed codes. mta.formats.encoded.Encoded describes it.
  PyObject* intermediates[3] = {};     // The objects that are dereferenced to reach a store's tensors.

  FieldTensors(PyObject* state, const Field& field, bool is_paged) {
    PyObject* value = field.key.is_none() ? nullptr : find_state_value(state, field.key);
    if (!field.tag.is_none() && (field.needs_store || is_paged)) {
      if (value && !is_plain(value)) find_in_store(value, field.tag);
      return;
    }
    codes = value;
    if (!field.aux_key.is_none()) aux = find_state_value(state, field.aux_key);
  }

 private:
  void find_in_store(PyObject* moment, const py::object& tag) {
    static SlotReader store_slot("whole_store"), tag_slot("tag"), encoded_slot("encoded");
    PyObject* const store = store_slot.read(moment);
    if (!store || tag_slot.read(store) != tag.ptr()) return;
    PyObject* const encoded = encoded_slot.read(store);
    intermediates[0] = moment, intermediates[1] = store, intermediates[2] = encoded;
    codes = PyTuple_GET_ITEM(encoded, 1);
    aux = PyTuple_GET_ITEM(encoded, 2);
    shape_template = PyTuple_GET_ITEM(encoded, 3);
  }
};

}  // namespace mta
