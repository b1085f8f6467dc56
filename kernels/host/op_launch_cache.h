// Caches the descriptors of an op's tensor lists between calls, as host/launch_cache.h does for an optimizer.
#pragma once

#include "host/guards.h"
#include "host/lists.h"

namespace mta {

class OpLaunchCache {
  // A trainer may call one op for each of its groups in turn. For short lists, validation is as fast as checking
  // guards.
  static constexpr size_t kMaxEntries = 8;
  static constexpr Py_ssize_t kMinListLength = 4;

  // Threads share an op, and any allocation of a Python object may run a finalizer that releases the GIL. So a call
  // holds its snapshot, and another call replaces that snapshot as a whole.
  struct Snapshot {
    CachedBatch cached_batch;
    std::vector<u64> guards = {};
    PrefetchList prefetch_list = {};
  };

  struct CacheEntry {
    const void* first_tensor;  // Of the last list. It and `list_length` are the cache key.
    Py_ssize_t list_length;
    std::shared_ptr<Snapshot> snapshot = {};
    MissCounter misses = {};
  };

  const Signature signature;
  std::vector<std::shared_ptr<CacheEntry>> cache_entries;  // The newest last.

  // Fills `batch` for this call, from the cached descriptors.
  template <class Guard>
  bool visit_guards(Guard guard, const PrefetchList& prefetch_list, const TensorLists& lists,
                    TensorBatch& batch) const {
    const py::dict no_settings;
    for (size_t index = 0; index < PrefetchList::kPrefetchDistance; ++index) prefetch_list.prefetch_descriptor(index);
    for (Py_ssize_t index = 0; index < lists.get_length(); ++index) {
      prefetch_list.prefetch_descriptor(index + PrefetchList::kPrefetchDistance);
      for (size_t k = 0; k < signature.operands.size(); ++k) {
        for (const int list : {signature.operands[k].list, signature.operands[k].aux_list}) {
          if (list < 0) continue;
          if (!guard_tensor(guard, lists.get_tensor(list, index), batch)) return false;
          if (signature.writes >> k & 1) batch.written_tensors.append(py::handle(lists.get_tensor(list, index)));
        }
      }
      if constexpr (Guard::kIsRecording) guard.prefetch_list.end_descriptor();
      TensorDescriptor& descriptor = batch.descriptors[index];
      batch.assign_descriptor(descriptor,
                              {signature.variants[descriptor.variant].program, no_settings.ptr(), no_settings.ptr()},
                              lists.get_tensor(0, index));
    }
    return true;
  }

  std::shared_ptr<CacheEntry> find_entry(const TensorLists& lists) {
    const void* first_tensor = lists.get_tensor(signature.list_count - 1, 0);
    for (const auto& cache_entry : cache_entries)
      if (cache_entry->first_tensor == first_tensor && cache_entry->list_length == lists.get_length())
        return cache_entry;
    return nullptr;
  }

  void record_snapshot(CacheEntry& cache_entry, const TensorLists& lists, const TensorBatch& batch) const {
    cache_entry.snapshot.reset();
    if (batch.has_temporaries) return;
    const auto snapshot = std::make_shared<Snapshot>(Snapshot{CachedBatch(batch)});
    if (visit_guards(GuardRecorder{snapshot->guards, snapshot->prefetch_list}, PrefetchList(), lists,
                     *snapshot->cached_batch.make_batch()))
      cache_entry.snapshot = snapshot;
  }

 public:
  u64 hit_count = 0;

  explicit OpLaunchCache(Signature signature) : signature(std::move(signature)) {}

  std::vector<std::shared_ptr<TensorBatch>> get_batches(const py::handle& object, bool allows_multiple_devices) {
    const TensorLists lists(object, signature.list_count);
    if (lists.get_length() < kMinListLength || !torch_abi.is_launch_cache_enabled)
      return build_batches(signature, lists, allows_multiple_devices).all;
    std::shared_ptr<CacheEntry> cache_entry = find_entry(lists);
    if (const auto snapshot = cache_entry ? cache_entry->snapshot : nullptr) {
      snapshot->cached_batch.unshare();
      const auto batch = snapshot->cached_batch.make_batch();
      if (visit_guards(GuardChecker{snapshot->guards.data()}, snapshot->prefetch_list, lists, *batch)) {
        cache_entry->misses.reset();
        ++hit_count;
        return {batch};
      }
    }
    const auto batches = build_batches(signature, lists, allows_multiple_devices).all;
    // A snapshot is recorded from the second call with the same key on.
    if (cache_entry && batches.size() == 1 && cache_entry->misses.should_record())
      record_snapshot(*cache_entry, lists, *batches[0]);
    if (!cache_entry && cache_entries.size() == kMaxEntries) cache_entries.erase(cache_entries.begin());
    if (!cache_entry)
      cache_entries.push_back(
          std::make_shared<CacheEntry>(CacheEntry{lists.get_tensor(signature.list_count - 1, 0), lists.get_length()}));
    return batches;
  }
};

}  // namespace mta
