// Selects the gradients that an update can unscale in its own pass.
#pragma once

#include "host/batch.h"

namespace mta {

// Returns the gradients of `batch` that the caller must unscale: those that the update reads from a copy, and those
// that share memory, where one descriptor would read values that another has already unscaled.
inline py::list fuse_unscaling(TensorBatch& batch) {
  struct Gradient {
    uintptr_t begin, end;
    TensorDescriptor* descriptor;
    py::object grad, local;
  };
  std::vector<Gradient> candidates;
  candidates.reserve(batch.descriptors.size());
  py::list unfused;
  for (size_t index = 0; index < batch.size(); ++index) {
    TensorDescriptor& descriptor = batch.descriptors[index];
    py::object grad =
        steal_result(PyObject_GetAttr(PyList_GET_ITEM(batch.owners.ptr(), descriptor.header.tensor_index), torch.grad));
    py::object local;
    TensorView view;
    const bool is_subclass = !is_plain(grad.ptr()) && PyObject_TypeCheck(grad.ptr(), torch.tensor);
    if (is_subclass) read_view(grad.ptr(), {"a gradient", 0, 0}, local, view);
    const bool is_strided = is_subclass || try_read_view(grad.ptr(), view);
    if (is_strided && view.data == batch.table->operands[descriptor.first_operand + kGradient].data &&
        view.count_values() == descriptor.header.size) {
      const auto begin = reinterpret_cast<uintptr_t>(view.data);
      candidates.push_back({begin, begin + view.numel * view.itemsize, &descriptor, std::move(grad), std::move(local)});
    } else {
      unfused.append(grad);
    }
  }

  std::stable_sort(candidates.begin(), candidates.end(),
                   [](const Gradient& a, const Gradient& b) { return a.begin < b.begin; });
  uintptr_t max_end = 0;
  for (size_t i = 0; i < candidates.size(); ++i) {
    const Gradient& gradient = candidates[i];
    if (max_end > gradient.begin || (i + 1 < candidates.size() && candidates[i + 1].begin < gradient.end)) {
      unfused.append(gradient.grad);
    } else {
      gradient.descriptor->unscales_gradient = true;
      batch.written_tensors.append(gradient.grad);
      if (gradient.local) batch.written_tensors.append(gradient.local);
    }
    max_end = std::max(max_end, gradient.end);
  }
  return unfused;
}

}  // namespace mta
