// Reads the tensor metadata that a kernel needs.
#pragma once

#include <algorithm>
#include <cstdio>

#include "host/torch_abi.h"

namespace mta {

// Names a tensor in an error message. It is formatted only when an error is raised.
struct Label {
  const char* pattern;
  Py_ssize_t outer, inner;

  std::string format() const {
    char buffer[160];
    std::snprintf(buffer, sizeof buffer, pattern, outer, inner);
    return buffer;
  }
};

struct Device {
  int32_t type, index;

  bool is_cpu() const { return type == torch.cpu; }
  bool operator==(const Device& other) const { return type == other.type && index == other.index; }
  bool operator!=(const Device& other) const { return !(*this == other); }
};

inline py::object call_method(PyObject* object, PyObject* name) {
  return steal_result(PyObject_CallMethodNoArgs(object, name));
}

// The metadata of a tensor. It borrows the tensor, its shape and its strides.
struct TensorView {
  PyObject* object = nullptr;
  char* data;
  i64 numel;
  const int64_t *shape, *strides;
  Device device;
  int ndim, itemsize;
  Dtype dtype;
  bool is_complex;  // A pair of fp32 values.
  bool is_contiguous;
  bool needs_copy;  // It is misaligned, or lazily negated or conjugated.

  i64 count_values() const { return is_complex ? 2 * numel : numel; }
  std::string format_attribute(const char* attribute) const { return py::str(py::handle(object).attr(attribute)); }

  bool has_same_shape(const TensorView& other) const {
    if (ndim != other.ndim) return false;
    for (int d = 0; d < ndim; ++d)
      if (shape[d] != other.shape[d]) return false;
    return true;
  }

  // Whether it is contiguous in some permutation of its dimensions.
  bool is_dense() const {
    if (is_contiguous) return true;
    for (i64 expected = 1; expected < numel;) {
      int d = 0;
      while (d < ndim && (shape[d] == 1 || strides[d] != expected)) ++d;
      if (d == ndim) return false;
      expected *= shape[d];
    }
    return true;
  }

  // `order` is a dense view, or null for row-major.
  bool has_memory_order(const TensorView* order) const {
    if (!order || order->is_contiguous) return is_contiguous;
    if (!has_same_shape(*order)) return false;
    for (int d = 0; d < ndim; ++d)
      if (shape[d] != 1 && strides[d] != order->strides[d]) return false;
    return true;
  }
};

// torch must not do this implicitly, in get_data_ptr. mta/runtime/copy_on_write.py says why.
__attribute__((noinline)) inline void materialize_if_shared(PyObject* object, i64 offset_in_bytes) {
  char* data;
  if (torch.get_const_data_ptr(torch_abi.get_handle(object), &data) || !data) return;
  const py::int_ address(reinterpret_cast<uintptr_t>(data - offset_in_bytes));
  if (PyDict_GetItem(torch.shared_storage_ids.ptr(), address.ptr())) torch.materialize(py::handle(object));
}

// Returns false unless `object` is a plain, strided CPU or CUDA tensor whose storage holds all its elements.
inline bool try_read_view(PyObject* object, TensorView& view) {
  if (!is_plain(object)) return false;
  const TorchApi::Handle handle = torch_abi.get_handle(object);
  int32_t layout, dtype;
  int64_t ndim, offset, storage_bytes;
  // The later calls would print a message for a tensor that fails these two checks.
  if (torch.get_layout(handle, &layout) || layout != torch.strided) return false;
  if (torch.get_device_type(handle, &view.device.type) || (!view.device.is_cpu() && view.device.type != torch.cuda))
    return false;
  view.device.index = 0;
  if ((!view.device.is_cpu() && torch.get_device_index(handle, &view.device.index)) ||
      torch.get_dtype(handle, &dtype) || torch.get_dim(handle, &ndim) || torch.get_sizes(handle, &view.shape) ||
      torch.get_strides(handle, &view.strides) || torch.get_storage_size(handle, &storage_bytes) ||
      torch.get_storage_offset(handle, &offset))
    return false;
  const int itemsize = torch.dtypes[u8(dtype)].itemsize;
  i64 numel = 1, last = offset;
  bool is_contiguous = true;
  for (int64_t d = ndim - 1; d >= 0; --d) {
    is_contiguous &= view.shape[d] == 1 || view.strides[d] == numel;
    numel *= view.shape[d];
    last += (view.shape[d] - 1) * view.strides[d];
  }
  if (numel != 0 && (last + 1) * itemsize > storage_bytes) return false;
  if (PyDict_GET_SIZE(torch.shared_storage_ids.ptr())) materialize_if_shared(object, offset * itemsize);
  if (torch.get_data_ptr(handle, &view.data) || (numel != 0 && !view.data)) return false;
  view.object = object;
  view.numel = numel;
  view.ndim = int(ndim);
  view.itemsize = itemsize;
  view.dtype = torch.dtypes[u8(dtype)].dtype;
  view.is_complex = dtype == torch.complex64;
  view.is_contiguous = is_contiguous || numel == 0;
  view.needs_copy = (reinterpret_cast<uintptr_t>(view.data) & (view.itemsize - 1)) || torch_abi.has_lazy_bit(handle);
  return true;
}

// Reads only the shape and the strides, of a tensor that has no memory.
inline bool try_read_shape(PyObject* object, TensorView& view) {
  if (!object || !is_plain(object)) return false;
  const TorchApi::Handle handle = torch_abi.get_handle(object);
  int64_t ndim;
  if (torch.get_dim(handle, &ndim) || torch.get_sizes(handle, &view.shape) || torch.get_strides(handle, &view.strides))
    return false;
  view.ndim = int(ndim);
  view.numel = 1;
  view.is_contiguous = true;
  for (int d = view.ndim - 1; d >= 0; view.numel *= view.shape[d--])
    view.is_contiguous &= view.shape[d] == 1 || view.strides[d] == view.numel;
  view.is_contiguous |= view.numel == 0;
  return true;
}

// Unwraps a subclass into `owner`, and raises for an unsupported tensor.
inline void read_view(PyObject* object, const Label& label, py::object& owner, TensorView& view) {
  if (!is_plain(object))
    object = (owner = torch.helpers.attr("unwrap_tensor")(py::handle(object), label.format())).ptr();
  if (try_read_view(object, view)) return;
  torch.helpers.attr("check_supported")(py::handle(object), label.format());
  throw py::type_error(label.format() + " has no memory that a kernel can access");
}

// Loops over many tensors use `read_view`, because copying a view that was just written stalls the processor.
inline TensorView make_view(PyObject* object, const Label& label, py::object& owner) {
  TensorView view;
  read_view(object, label, owner, view);
  return view;
}

}  // namespace mta
