// Iterates over an optimizer's parameters that have a gradient, and prefetches their state.
#pragma once

#include "host/batch.h"
#include "host/param_ranges.h"
#include "host/prefetch.h"

namespace mta {

// The consecutive parameters of one ParamRange that a step visits.
struct ActiveRange {
  const ParamRange* range;
  py::dict group;
  size_t first, count;  // Indices into OptimizerInputs::params.
  size_t range_index;   // The index of `range`.
  size_t offset;        // The index of its first parameter within `range`.
  u32 seed;             // Of its first parameter.

  ProgramInstance get_instance(u8 variant) const {
    return {range->variants[variant].program, range->settings.ptr(), group.ptr()};
  }
};

// Looks up parameters in a dict. Hashing a tensor is a Python call, so it first tries the dict's next key.
class InOrderLookup {
  PyObject* dict;
  Py_ssize_t position = 0;

 public:
  explicit InOrderLookup(const py::dict& dict) : dict(dict.ptr()) {}

  PyObject* advance_if_next(PyObject* param) {
    Py_ssize_t next_position = position;
    PyObject *key, *value;
    if (!PyDict_Next(dict, &next_position, &key, &value) || key != param) return nullptr;
    position = next_position;
    return value;
  }

  // Returns the value for `param`, or null.
  PyObject* find(PyObject* param) {
    PyObject* value = advance_if_next(param);
    if (!value) value = PyDict_GetItemWithError(dict, param);
    if (!value && PyErr_Occurred()) throw py::error_already_set();
    return value;
  }
};

// One parameter that has a gradient.
struct ParamEntry {
  const ActiveRange* active_range;
  u32 param_index;  // Its index in OptimizerInputs::params.
  PyObject* param;
  py::object grad = {}, state = {}, counter = {};

  size_t get_offset() const { return active_range->offset + param_index - active_range->first; }
  // Its index among all parameters of the optimizer, regardless of which ones this step visits.
  u32 get_seed() const { return active_range->seed + param_index - active_range->first; }
};

// ParamSlice in mta/runtime/launch.py describes the members.
using ParamSlice = std::tuple<size_t, size_t, size_t, u32>;

// Everything that a step reads from its optimizer.
struct OptimizerInputs {
  std::vector<ActiveRange> active_ranges;
  std::vector<py::object> params;  // A copy, so that no callback can change a list while it is read.
  py::dict state;
  py::dict counters;      // Holds the step counts and the other scalars. It is usually `state` itself.
  py::object local_pair;  // Returns the plain weight and gradient of a tensor subclass, and its global shape.
  bool calls_local_pair_for_all = false;  // Whether `local_pair` is also called for plain tensors.

  mutable std::vector<py::object> local_pairs;  // By parameter index.

  OptimizerInputs(const ParamRanges& param_ranges, const py::sequence& groups, py::dict state, py::dict counters,
                  py::object local_pair, const std::optional<std::vector<ParamSlice>>& param_slices)
      : state(std::move(state)), counters(std::move(counters)), local_pair(std::move(local_pair)) {
    active_ranges.reserve(param_slices ? param_slices->size() : param_ranges.all.size());
    if (param_slices)
      for (const ParamSlice& param_slice : *param_slices) add_active_range(param_ranges, groups, param_slice);
    else
      for (size_t range_index = 0; range_index < param_ranges.all.size(); ++range_index)
        add_active_range(param_ranges, groups, {range_index, 0, SIZE_MAX, u32(params.size())});
  }

  // Calls `local_pair` once per step and parameter, because it runs a collective for a gradient that is a partial sum.
  py::handle get_local_pair(const ParamEntry& param_entry) const {
    if (local_pairs.empty()) local_pairs.resize(params.size());
    py::object& pair = local_pairs[param_entry.param_index];
    if (!pair) pair = local_pair(py::handle(param_entry.param), param_entry.grad);
    return pair;
  }

  // Stops and returns false as soon as `visit` returns false. A caller with a PrefetchList prefetches everything but
  // the gradients itself.
  template <class Visitor>
  bool visit_entries(bool has_prefetch_list, Visitor visit) const {
    InOrderLookup lookups[] = {InOrderLookup(state), InOrderLookup(counters)};
    std::vector<ParamEntry> param_entries;
    std::vector<PyObject*> objects, dicts;
    const auto visit_pending = [&] {
      look_up_entries(param_entries, has_prefetch_list, lookups, objects, dicts);
      for (const ParamEntry& param_entry : param_entries)
        if (!param_entry.grad.is_none() && !visit(param_entry)) return false;
      param_entries.clear();
      return true;
    };
    param_entries.reserve(std::min(params.size(), kTensorsPerPrefetch));
    for (const ActiveRange& active_range : active_ranges) {
      for (u32 param_index = active_range.first; param_index < active_range.first + active_range.count; ++param_index) {
        param_entries.push_back({&active_range, param_index, params[param_index].ptr()});
        if (param_entries.size() == kTensorsPerPrefetch && !visit_pending()) return false;
      }
    }
    return visit_pending();
  }

 private:
  // Clamps `param_slice` to the current length of the group's list.
  void add_active_range(const ParamRanges& param_ranges, const py::sequence& groups, const ParamSlice& param_slice) {
    const auto [range_index, offset, max_count, seed] = param_slice;
    const ParamRange& range = param_ranges.all.at(range_index);
    const py::object group = groups[range.group_index];
    const py::object group_params = get_params(group);
    const size_t size = PySequence_Fast_GET_SIZE(group_params.ptr()), first = std::min(range.first + offset, size);
    const size_t end = range.end < 0 ? size : std::clamp(size_t(range.end), first, size);
    const size_t count = std::min(end - first, max_count);
    active_ranges.push_back({&range, group, params.size(), count, range_index, offset, seed});
    for (size_t i = first; i < first + count; ++i)
      params.push_back(py::reinterpret_borrow<py::object>(PySequence_Fast_GET_ITEM(group_params.ptr(), i)));
  }

  // `objects` and `dicts` are reusable temporary buffers.
  void look_up_entries(std::vector<ParamEntry>& param_entries, bool has_prefetch_list, InOrderLookup* lookups,
                       std::vector<PyObject*>& objects, std::vector<PyObject*>& dicts) const {
    const bool has_separate_counters = !state.is(counters);
    objects.clear();
    if (!has_prefetch_list) {
      for (const ParamEntry& param_entry : param_entries) objects.push_back(param_entry.param);
      prefetch_tensors(objects, true);
      objects.clear();
    }
    for (const ParamEntry& param_entry : param_entries)
      torch_abi.visit_gradient_impl(param_entry.param, prefetch_bytes);
    dicts.clear();
    for (ParamEntry& param_entry : param_entries) {
      param_entry.grad = steal_result(PyObject_GetAttr(param_entry.param, torch.grad));
      if (param_entry.grad.is_none()) {
        lookups[0].advance_if_next(param_entry.param);
        lookups[1].advance_if_next(param_entry.param);
        continue;
      }
      param_entry.state = param_entry.counter = py::reinterpret_borrow<py::object>(lookups[0].find(param_entry.param));
      if (has_separate_counters)
        param_entry.counter = py::reinterpret_borrow<py::object>(lookups[1].find(param_entry.param));
      objects.push_back(param_entry.grad.ptr());
      dicts.push_back(param_entry.state.ptr());
      if (has_separate_counters) dicts.push_back(param_entry.counter.ptr());
    }
    if (!has_prefetch_list) prefetch_values(dicts, objects);
    prefetch_tensors(objects, false);
  }
};

// The plain tensors that a kernel gets for a parameter and its gradient, unless they are subclasses that only add
// methods. `read_view` unwraps those.
struct LocalPair {
  py::handle pair;
  PyObject *weight, *grad;

  LocalPair(const ParamEntry& param_entry, const OptimizerInputs& inputs)
      : weight(param_entry.param), grad(param_entry.grad.ptr()) {
    if (is_plain(weight) && !inputs.calls_local_pair_for_all) return;
    pair = inputs.get_local_pair(param_entry);
    weight = PyTuple_GET_ITEM(pair.ptr(), 0);
    grad = PyTuple_GET_ITEM(pair.ptr(), 1);
  }

  // These describe a sharded parameter across all ranks. For a plain tensor they return `fallback`.
  i64 get_global_size(i64 fallback) const {
    if (!pair) return fallback;
    PyObject* shape = get_global_shape();
    i64 size = 1;
    for (Py_ssize_t d = 0; d < PyTuple_GET_SIZE(shape); ++d) size *= PyLong_AsLongLong(PyTuple_GET_ITEM(shape, d));
    return size;
  }

  i64 get_global_extent(int dim_from_end, i64 fallback) const {
    const Py_ssize_t d = pair ? PyTuple_GET_SIZE(get_global_shape()) - dim_from_end : -1;
    return d < 0 ? fallback : PyLong_AsLongLong(PyTuple_GET_ITEM(get_global_shape(), d));
  }

 private:
  PyObject* get_global_shape() const {
    PyObject* shape = PyTuple_GET_ITEM(pair.ptr(), 2);
    if (!PyTuple_Check(shape)) throw py::type_error("local_pair must return the global shape as a tuple");
    return shape;
  }
};

}  // namespace mta
