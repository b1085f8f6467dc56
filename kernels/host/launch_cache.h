// Caches an optimizer's tensor descriptors between steps.
//
// The result of ParameterReader depends on only a few properties of each tensor. The cache records those as guards, and
// a later step only compares them. If all match, the descriptors are unchanged except for the gradients' addresses. The
// cache references no tensor, so it keeps no memory alive.
#pragma once

#include "host/guards.h"
#include "host/parameters.h"

namespace mta {

class LaunchCache {
  using BatchList = std::vector<std::shared_ptr<TensorBatch>>;
  using InvalidStates = decltype(ParameterReader::invalid_states);

  std::vector<u64> guards;  // Empty if nothing is cached.
  std::vector<Placement> placements;
  PrefetchList prefetch_list;
  std::vector<CachedBatch> cached_batches;
  std::vector<std::shared_ptr<Layout>> layouts;  // Retained, so that no other layout reuses their addresses.
  MissCounter misses;

  // A gradient may be a new tensor at every step, so this sets `address` instead of guarding it.
  template <class Guard>
  __attribute__((always_inline)) static bool guard_gradient(Guard& guard, PyObject* object, TensorBatch& batch,
                                                            void*& address) {
    if (!is_plain(object) || !torch_abi.guard_metadata(guard, torch_abi.get_handle(object))) return false;
    char* data;
    // The low bits of the address determine whether the elements are aligned.
    if (torch.get_const_data_ptr(torch_abi.get_handle(object), &data) || !guard(data ? uintptr_t(data) % 4 : 4))
      return false;
    address = data;
    batch.references.push_back(py::reinterpret_borrow<py::object>(object));
    return true;
  }

  template <class Guard>
  __attribute__((always_inline)) static bool guard_state(Guard& guard, const ParamEntry& param_entry,
                                                         const Layout& layout, const Storage& storage,
                                                         TensorBatch& batch) {
    for (const Field& field : storage.fields) {
      const auto [codes, aux, shape_template, intermediates] =
          FieldTensors(param_entry.state.ptr(), field, storage.paged && !batch.device_id.is_cpu());
      if constexpr (Guard::kIsRecording)
        for (PyObject* object : intermediates) guard.prefetch_list.add_object(object);
      if (!field.key.is_none() && !guard_tensor(guard, codes, batch)) return false;
      if (get_format_info(field.format).elements_per_aux != kNoAux && !guard_tensor(guard, aux, batch)) return false;
    }
    for (const auto& factored_state : layout.factored)
      if (!guard_tensor(guard, find_state_value(param_entry.state.ptr(), factored_state.first), batch)) return false;
    for (const auto& scalar : layout.scalars)
      if (!guard_tensor(guard, find_state_value(param_entry.counter.ptr(), scalar.first), batch)) return false;
    return true;
  }

  // Fills `batches` for this step, from the cached descriptors.
  template <class Guard>
  bool visit_guards(Guard outer_guard, const OptimizerInputs& inputs, BatchList& batches) const {
    if (!outer_guard(inputs.active_ranges.size())) return false;
    for (const ActiveRange& active_range : inputs.active_ranges) {
      const ParamRange& range = *active_range.range;
      if (!outer_guard(active_range.count) || !outer_guard(range.variants.size())) return false;
      for (size_t i = 0; i < range.variants.size(); ++i)
        if (!outer_guard(reinterpret_cast<uintptr_t>(range.layouts[i].get())) ||
            !outer_guard(range.variants[i].get_guard()))
          return false;
    }
    for (const CachedBatch& cached : cached_batches) batches.push_back(cached.make_batch());
    auto placement = placements.begin();
    for (size_t index = 0; index < PrefetchList::kPrefetchDistance; ++index) prefetch_list.prefetch_descriptor(index);
    const bool is_valid = inputs.visit_entries(true, [&](const ParamEntry& param_entry) {
      if (placement == placements.end() || !outer_guard(param_entry.get_seed())) return false;
      prefetch_list.prefetch_descriptor(placement - placements.begin() + PrefetchList::kPrefetchDistance);
      const auto [storage, index, variant] = *placement++;
      const Layout& layout = *param_entry.active_range->range->layouts[variant];
      TensorBatch& batch = *batches[index];
      const LocalPair local(param_entry, inputs);
      TensorDescriptor& descriptor = batch.descriptors[PyList_GET_SIZE(batch.owners.ptr())];
      void*& grad = batch.table->operands[descriptor.first_operand + kGradient].data;
      Guard guard = outer_guard;  // A local copy stays in registers.
      if (layout.is_factored && !guard(local.get_global_extent(1, -1))) return false;
      if (local.pair && param_entry.active_range->range->variants[variant].reads_sizes)
        for (int dim_from_end = 1; dim_from_end <= variant; ++dim_from_end)  // Such a variant's index is its ndim.
          if (!guard(local.get_global_extent(dim_from_end, -1))) return false;
      if (!guard(local.get_global_size(-1)) || !guard_tensor(guard, local.weight, batch, true) ||
          !guard_gradient(guard, local.grad, batch, grad) || !guard_state(guard, param_entry, layout, *storage, batch))
        return false;
      if constexpr (Guard::kIsRecording) {
        // Many trainers reuse their gradient tensors.
        torch_abi.visit_python_object(param_entry.grad.ptr(), guard.prefetch_list);
        guard.prefetch_list.add_dict(param_entry.state.ptr());
        if (!param_entry.counter.is(param_entry.state)) guard.prefetch_list.add_dict(param_entry.counter.ptr());
        guard.prefetch_list.end_descriptor();
      }
      if constexpr (!Guard::kIsRecording) outer_guard = guard;
      descriptor.unscales_gradient = false;
      batch.assign_descriptor(descriptor, param_entry.active_range->get_instance(variant), param_entry.param);
      batch.written_tensors.append(py::handle(param_entry.param));
      if (local.weight != param_entry.param) batch.written_tensors.append(py::handle(local.weight));
      return true;
    });
    return is_valid && placement == placements.end();
  }

  bool try_reuse(const OptimizerInputs& inputs, BatchList& batches) {
    if (guards.empty()) return false;
    for (CachedBatch& cached : cached_batches) cached.unshare();
    return visit_guards(GuardChecker{guards.data()}, inputs, batches);
  }

  void record_guards(const OptimizerInputs& inputs, const ParameterReader& reader) {
    guards.clear();
    cached_batches.clear();
    layouts.clear();
    if (!torch_abi.is_launch_cache_enabled) return;
    for (const auto& batch : reader.batches.all) {
      if (batch->has_temporaries) return;
      cached_batches.emplace_back(*batch);
    }
    for (const ActiveRange& active_range : inputs.active_ranges)
      layouts.insert(layouts.end(), active_range.range->layouts.begin(), active_range.range->layouts.end());
    placements = reader.placements;
    std::vector<u64> recorded;
    PrefetchList new_prefetch_list;
    BatchList unused;
    if (!visit_guards(GuardRecorder{recorded, new_prefetch_list}, inputs, unused)) return;
    guards = std::move(recorded);
    prefetch_list = std::move(new_prefetch_list);
  }

 public:
  u64 hit_count = 0;

  // Also returns the parameters whose state is missing or does not match their layout. They have no descriptors.
  std::pair<BatchList, InvalidStates> get_batches(const OptimizerInputs& inputs) {
    if (BatchList reused; try_reuse(inputs, reused)) {
      misses.reset();
      ++hit_count;
      return {std::move(reused), {}};
    }
    const ParameterReader reader(inputs);
    if (reader.invalid_states.empty() && misses.should_record()) record_guards(inputs, reader);
    return {reader.batches.all, reader.invalid_states};
  }
};

}  // namespace mta
