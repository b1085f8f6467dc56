// A launch cache records the tensor properties that its descriptors depend on as guards. A later call only compares
// them.
#pragma once

#include <utility>

#include "host/batch.h"
#include "host/prefetch.h"

namespace mta {

// The two visitors of guard values. Both return whether the cache entry is still valid.
struct GuardRecorder {
  static constexpr bool kIsRecording = true;
  std::vector<u64>& guards;
  PrefetchList& prefetch_list;

  bool operator()(u64 value) {
    guards.push_back(value);
    return true;
  }
};

// It needs no bounds check, because the guards that have matched so far determine which are visited next.
struct GuardChecker {
  static constexpr bool kIsRecording = false;
  const u64* next;

  bool operator()(u64 value) { return *next++ == value; }
};

// Also makes `batch` retain the tensor.
template <class Guard>
__attribute__((always_inline)) inline bool guard_tensor(Guard& guard, PyObject* object, TensorBatch& batch,
                                                        bool is_parameter = false) {
  if (!object || !is_plain(object)) return false;
  if constexpr (Guard::kIsRecording) guard.prefetch_list.add_tensor(object, is_parameter);
  const TorchApi::Handle handle = torch_abi.get_handle(object);
  batch.references.push_back(py::reinterpret_borrow<py::object>(object));
  return torch_abi.guard_metadata(guard, handle) && guard(torch_abi.get_storage_address(handle));
}

// The part of a batch that outlives the call which built it.
struct CachedBatch {
  Device device_id;
  py::object device;
  std::shared_ptr<DescriptorTable> table;

  explicit CachedBatch(const TensorBatch& batch)
      : device_id(batch.device_id), device(batch.device), table(batch.table) {}

  // An earlier call's batch may still be running in another thread, or be referenced by a frame that a debugger
  // retains.
  void unshare() {
    if (table.use_count() > 1) table = std::make_shared<DescriptorTable>(*table);
  }

  std::shared_ptr<TensorBatch> make_batch() const {
    const auto batch = std::make_shared<TensorBatch>(device_id, device, table);
    // An operand has up to two tensors.
    batch->references.reserve(2 * table->operands.size() + table->scalars.size() + 2);
    return batch;
  }
};

// Limits how often guards are recorded, which wastes time if the tensors differ in every call.
class MissCounter {
  u64 consecutive_misses = 0;

 public:
  void reset() { consecutive_misses = 0; }
  bool should_record() { return ++consecutive_misses <= 2 || consecutive_misses % 16 == 0; }
};

}  // namespace mta
