// The partition of an optimizer's groups into ranges of parameters with equal settings. Python computes it, and it is
// valid until a setting changes.
#pragma once

#include "host/batch.h"
#include "host/state_layout.h"
#include "host/variants.h"

namespace mta {

// ParamRange in mta/runtime/launch.py describes the members.
struct ParamRange {
  size_t group_index;
  Py_ssize_t first, end;
  py::dict settings;
  ProgramVariants variants;
  std::vector<std::shared_ptr<Layout>> layouts;

  explicit ParamRange(const py::handle& object) {
    py::object python_variants;
    std::tie(group_index, first, end, settings, python_variants, layouts) =
        object.cast<std::tuple<size_t, Py_ssize_t, Py_ssize_t, py::dict, py::object, decltype(layouts)>>();
    variants = ProgramVariants(python_variants);
    if (layouts.size() != variants.size()) throw py::value_error("a ParamRange needs one layout per variant");
  }
};

// Returns a list or a tuple.
inline py::object get_params(const py::handle& group) {
  static PyObject* const key = intern_string("params");
  return steal_result(PySequence_Fast(group[key].ptr(), "a group's 'params' must be a list"));
}

// Its guards compare addresses, so it retains the settings. It retains no group and no parameter.
class ParamRanges {
  std::vector<const void*> guards;
  std::vector<bool> is_setting;  // For each key of each group.
  std::vector<py::object> references;

  template <class IsSetting, class Guard>
  static bool visit_guards(const py::sequence& groups, const py::dict& overrides, IsSetting is_setting, Guard guard) {
    PyObject *key, *value;
    for (size_t index = 0, count = groups.size(); index < count; ++index) {
      const py::object group = groups[index];
      if (!PyDict_Check(group.ptr())) return false;
      for (Py_ssize_t position = 0; PyDict_Next(group.ptr(), &position, &key, &value);)
        if (!guard(key, true) || (is_setting(key) && !guard(value, true))) return false;
      if (!guard(nullptr, false)) return false;
      // Only overrides make the ranges depend on the order of the parameters.
      if (overrides.empty()) continue;
      const py::object params = get_params(group);
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(params.ptr()); ++i)
        if (!guard(PySequence_Fast_GET_ITEM(params.ptr(), i), false)) return false;
      if (!guard(nullptr, false)) return false;
    }
    for (Py_ssize_t position = 0; PyDict_Next(overrides.ptr(), &position, &key, &value);)
      if (!guard(key, false) || !guard(value, true)) return false;
    return guard(Py_None, false);
  }

 public:
  const std::vector<ParamRange> all;

  explicit ParamRanges(const py::list& param_ranges) : all(param_ranges.begin(), param_ranges.end()) {}

  // Afterwards, `check_guards` is true while `setting_keys` map to the same objects in each group. Those objects must
  // be immutable.
  void install_guards(const py::sequence& groups, const py::dict& overrides, const py::frozenset& setting_keys) {
    const auto classify_key = [&](PyObject* key) { return is_setting.emplace_back(setting_keys.contains(key)); };
    visit_guards(groups, overrides, classify_key, [&](PyObject* object, bool is_retained) {
      guards.push_back(object);
      if (is_retained) references.push_back(py::reinterpret_borrow<py::object>(object));
      return true;
    });
  }

  bool check_guards(const py::sequence& groups, const py::dict& overrides) const {
    auto next = guards.begin();
    auto next_is_setting = is_setting.begin();  // Advanced only for a key that has just matched.
    return visit_guards(
        groups, overrides, [&](PyObject*) { return bool(*next_is_setting++); },
        [&](PyObject* object, bool) { return next != guards.end() && *next++ == object; });
  }
};

}  // namespace mta
