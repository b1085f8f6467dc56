// Reading a tensor follows a chain of pointers, and after a backward pass each dereference misses the cache. Those
// misses, not the instructions, dominate the cost of a small tensor. Prefetching one level of many tensors at a time
// overlaps them.
#pragma once

#include <vector>

#include "host/tensor.h"

namespace mta {

constexpr size_t kTensorsPerPrefetch = 32;

// Calls `visit` with the address of each cache line.
template <class Visitor>
inline void for_each_cache_line(const void* src, size_t byte_count, Visitor visit) {
  if (!src) return;  // An unmapped address costs a page table walk every time.
  const auto begin = reinterpret_cast<uintptr_t>(src);
  for (uintptr_t cache_line = begin & ~uintptr_t(63); cache_line < begin + byte_count; cache_line += 64)
    visit(reinterpret_cast<const void*>(cache_line));
}

inline void prefetch_bytes(const void* src, size_t byte_count) {
  for_each_cache_line(src, byte_count, [](const void* cache_line) { __builtin_prefetch(cache_line); });
  asm volatile("");  // GCC drops calls to a function that only prefetches.
}

inline void prefetch_tensors(const std::vector<PyObject*>& objects, bool are_parameters) {
  for (PyObject* object : objects) torch_abi.visit_python_object(object, prefetch_bytes);
  for (PyObject* object : objects) torch_abi.visit_impl(object, prefetch_bytes);
  for (PyObject* object : objects) torch_abi.visit_impl_pointees(object, are_parameters, prefetch_bytes);
}

constexpr size_t kDictKeysBytes = 120;

inline const void* get_dict_keys(PyObject* dict) {
  return dict && PyDict_Check(dict) ? reinterpret_cast<PyDictObject*>(dict)->ma_keys : nullptr;
}

// Appends the values of each dict that is not null.
inline void prefetch_values(const std::vector<PyObject*>& dicts, std::vector<PyObject*>& values) {
  for (PyObject* dict : dicts) prefetch_bytes(get_dict_keys(dict), kDictKeysBytes);
  for (PyObject* dict : dicts) {
    PyObject* value;
    for (Py_ssize_t position = 0; dict && PyDict_Next(dict, &position, nullptr, &value);) values.push_back(value);
  }
}

// The cache lines that each descriptor's objects occupied in an earlier step. With no pointers to follow, a later step
// can prefetch them far ahead, one descriptor at a time, and overlap the misses with its work.
class PrefetchList {
  std::vector<const void*> cache_lines;
  std::vector<u32> descriptor_offsets = {0};

 public:
  // Exceeds the number of tensors whose gradients and dicts are looked up together.
  static constexpr size_t kPrefetchDistance = kTensorsPerPrefetch + 8;

  void operator()(const void* src, size_t byte_count) {
    for_each_cache_line(src, byte_count, [&](const void* cache_line) { cache_lines.push_back(cache_line); });
  }

  void add_tensor(PyObject* object, bool is_parameter) {
    torch_abi.visit_python_object(object, *this);
    torch_abi.visit_impl(object, *this);
    torch_abi.visit_impl_pointees(object, is_parameter, *this);
  }

  // Includes its slots, or the first items of a tuple.
  void add_object(PyObject* object) {
    if (object) (*this)(object, Py_TYPE(object)->tp_basicsize + 3 * Py_TYPE(object)->tp_itemsize);
  }

  void add_dict(PyObject* dict) {
    (*this)(dict, sizeof(PyDictObject));
    (*this)(get_dict_keys(dict), kDictKeysBytes);
  }

  void end_descriptor() { descriptor_offsets.push_back(u32(cache_lines.size())); }

  // Into the L2 cache, because the lines of so many descriptors do not fit in the L1.
  void prefetch_descriptor(size_t index) const {
    if (index + 1 >= descriptor_offsets.size()) return;
    for (u32 i = descriptor_offsets[index], end = descriptor_offsets[index + 1]; i < end; ++i)
      __builtin_prefetch(cache_lines[i], 0, 2);
    asm volatile("");
  }
};

}  // namespace mta
