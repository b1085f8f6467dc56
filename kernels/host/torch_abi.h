// The only code that reads torch's private memory: the Python tensor object, TensorImpl, StorageImpl and AutogradMeta.
// Their layouts differ between releases, so each offset is found on import, by searching sample tensors for known
// values. All offsets count 8-byte words.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "host/torch_api.h"

namespace mta {

class TorchAbi {
 public:
  using Handle = TorchApi::Handle;

  // The launch caches compare raw TensorImpl and StorageImpl fields, which an untested release may use differently. If
  // this is false, those fields are never read, and each call validates every tensor through torch's C functions.
  bool is_launch_cache_enabled = false;

  void initialize(const py::module_& module) {
    find_required_offsets(module);
    is_launch_cache_enabled = torch.is_tested_release() && !is_disabled_by_user() && find_metadata_offsets(module);
    if (is_launch_cache_enabled) find_gradient_offsets(module);
  }

  // The Python object holds a pointer to the TensorImpl, so that pointer's address is a valid handle. An owning handle,
  // or DLPack, would update a reference count, which triples the cost.
  Handle get_handle(PyObject* object) const { return reinterpret_cast<Handle>(object) + handle_offset; }

  // torch's C functions do not expose the lazy negation and conjugation bits. A Python call would release the GIL.
  bool has_lazy_bit(Handle handle) const { return get_dispatch_keys(handle) & lazy_keys; }

  // Passes each property of a tensor except its address to `guard`, until that returns false. This takes a fraction of
  // the time of torch's accessors. The deleter identifies copy-on-write storage. Requires `is_launch_cache_enabled`.
  template <class Guard>
  __attribute__((always_inline)) bool guard_metadata(Guard& guard, Handle handle) const {
    const u64 *words = *handle + ndim_offset, *storage = get_storage(handle), ndim = words[0];
    if (ndim > kInlineDims || !storage || !guard(u64(u32(words[kDtype])) << 32 | ndim)) return false;
    for (u64 d = 0; d < ndim; ++d)
      if (!guard(words[kSizes + d]) || !guard(words[kStrides + d])) return false;
    return guard(words[kOffset]) && guard(get_dispatch_keys(handle)) && guard(storage[nbytes_offset]) &&
           guard(storage[deleter_offset]);
  }

  // Requires `is_launch_cache_enabled`.
  u64 get_storage_address(Handle handle) const { return get_storage(handle)[address_offset]; }

  // The functions below call `prefetch(address, byte_count)` for one level of a tensor's pointer chain. The address may
  // be null. They are only hints: no result depends on the addresses, and a prefetch of any address is harmless.

  template <class Prefetch>
  static void visit_python_object(PyObject* object, Prefetch&& prefetch) {
    prefetch(object, sizeof(PyObject) + sizeof(void*));
  }

  template <class Prefetch>
  void visit_impl(PyObject* object, Prefetch&& prefetch) const {
    prefetch(get_impl(object), get_impl_prefix_bytes());
  }

  template <class Prefetch>
  void visit_impl_pointees(PyObject* object, bool is_parameter, Prefetch&& prefetch) const {
    enum { kStorage = 2, kAutogradMeta, kVersionCounter = 5 };
    void* const* impl = get_impl(object);
    if (!impl) return;
    prefetch(impl[kStorage], 64);
    if (!is_parameter) return;
    prefetch(impl[kAutogradMeta], 64);
    prefetch(impl[kVersionCounter], 24);
  }

  template <class Prefetch>
  void visit_gradient_impl(PyObject* object, Prefetch&& prefetch) const {
    void* const* impl = gradient_offset ? get_impl(object) : nullptr;
    if (impl && impl[autograd_offset])
      prefetch(static_cast<void* const*>(impl[autograd_offset])[gradient_offset], get_impl_prefix_bytes());
  }

 private:
  // TensorImpl stores the sizes and strides of up to this many dimensions inline, and more on the heap.
  static constexpr u64 kInlineDims = 5;
  // TensorImpl offsets, relative to `ndim_offset`. The dtype and the device share a word with flags and uninitialized
  // padding.
  enum : size_t { kSizes = 1, kStrides = kSizes + kInlineDims, kOffset = kStrides + kInlineDims, kDtype = kOffset + 2 };

  size_t handle_offset;                                              // In the Python object.
  size_t keys_offset, ndim_offset, storage_offset, autograd_offset;  // In TensorImpl.
  size_t address_offset, deleter_offset, nbytes_offset;              // In StorageImpl.
  size_t gradient_offset = 0;                                        // In AutogradMeta, or 0 if it is unknown.
  u64 lazy_keys;

  // The dispatch keys also encode the tensor's layout and device type.
  u64 get_dispatch_keys(Handle handle) const { return (*handle)[keys_offset]; }
  const u64* get_storage(Handle handle) const { return reinterpret_cast<const u64*>((*handle)[storage_offset]); }
  size_t get_impl_prefix_bytes() const { return (keys_offset + 1) * sizeof(u64); }

  void* const* get_impl(PyObject* object) const {
    return is_plain(object) ? reinterpret_cast<void* const*>(*get_handle(object)) : nullptr;
  }

  static bool is_disabled_by_user() {
    const char* value = std::getenv("MTA_DISABLE_LAUNCH_CACHE");
    return value && *value && std::string_view(value) != "0";
  }

  // Returns `end` if `value` is not found. The search stops at its match, which is inside the object.
  static size_t find_word(const u64* words, size_t first, size_t end, u64 value) {
    return std::find(words + first, words + end, value) - words;
  }

  static py::object make_sample(const py::module_& module, int size) {
    return module.attr("empty")(size, py::arg("dtype") = module.attr("complex64"), py::arg("device") = "cpu");
  }

  // No tensor can be read without these two, so a failure raises ImportError.
  void find_required_offsets(const py::module_& module) {
    const py::object plain = make_sample(module, 0), lazy = module.attr("_neg_view")(plain.attr("conj")());
    const size_t object_words = torch.tensor->tp_basicsize / sizeof(u64);
    handle_offset =
        find_word(reinterpret_cast<const u64*>(plain.ptr()), 1, object_words, plain.attr("_cdata").cast<u64>());
    if (handle_offset == object_words) torch.throw_not_found("the private pointer from a tensor to its TensorImpl");

    const auto query_keys = [&](const py::object& sample) {
      return module.attr("_C").attr("_dispatch_keys")(sample).attr("raw_repr")().cast<u64>();
    };
    constexpr size_t kSearchedWords = 32;
    keys_offset = find_word(*get_handle(lazy.ptr()), 1, kSearchedWords, query_keys(lazy));
    if (keys_offset == kSearchedWords || get_dispatch_keys(get_handle(plain.ptr())) != query_keys(plain))
      torch.throw_not_found("the private field of TensorImpl that holds the dispatch keys");
    lazy_keys = query_keys(lazy) & ~query_keys(plain);
  }

  // Finds the shape, strides, storage offset, dtype and device of a tensor, and the address and size of its storage.
  bool find_metadata_offsets(const py::module_& module) {
    const py::object sample =
        make_sample(module, 1234).attr("as_strided")(py::make_tuple(3, 5, 7), py::make_tuple(101, 17, 2), 53);
    const py::object storage = sample.attr("untyped_storage")();
    const u64* impl = *get_handle(sample.ptr());
    const size_t end = keys_offset + 1;
    const u64 ndim_and_sizes[] = {3, 3, 5, 7};
    ndim_offset = std::search(impl, impl + end, std::begin(ndim_and_sizes), std::end(ndim_and_sizes)) - impl;
    storage_offset = find_word(impl, 0, end, storage.attr("_cdata").cast<u64>());
    if (ndim_offset + kDtype >= end || storage_offset == end) return false;
    const u64* words = impl + ndim_offset;
    const u32 dtype_and_device = u32(torch.complex64) | u32(torch.cpu) << 16 | 0xffu << 24;  // The device index is -1.
    if (words[kStrides] != 101 || words[kOffset] != 53 || u32(words[kDtype]) != dtype_and_device) return false;

    const auto* storage_impl = reinterpret_cast<const u64*>(impl[storage_offset]);
    constexpr size_t kSearchedWords = 10;
    const u64 address = storage.attr("data_ptr")().cast<u64>();
    address_offset = find_word(storage_impl, 0, kSearchedWords, address);
    nbytes_offset = find_word(storage_impl, address_offset, kSearchedWords, storage.attr("nbytes")().cast<u64>());
    if (nbytes_offset == kSearchedWords) return false;
    // The deleter and its argument, which is the address again, follow in an order that depends on the C++ library.
    deleter_offset = address_offset + (storage_impl[address_offset + 1] == address ? 2 : 1);
    return storage_impl[2 * address_offset + 3 - deleter_offset] == address;
  }

  // Assigning the first gradient allocates the AutogradMeta, so its pointer is the one word that stops being null.
  void find_gradient_offsets(const py::module_& module) {
    const py::object sample = make_sample(module, 0), gradient = make_sample(module, 0);
    const u64* impl = *get_handle(sample.ptr());
    const std::vector<u64> before(impl, impl + keys_offset);
    sample.attr("grad") = gradient;
    autograd_offset = 0;
    while (autograd_offset < keys_offset && (before[autograd_offset] || !impl[autograd_offset])) ++autograd_offset;
    if (autograd_offset == keys_offset) return;
    constexpr size_t kSearchedWords = 8;
    const auto* autograd = reinterpret_cast<const u64*>(impl[autograd_offset]);
    const size_t offset = find_word(autograd, 1, kSearchedWords, gradient.attr("_cdata").cast<u64>());
    if (offset < kSearchedWords) gradient_offset = offset;
  }
};

inline TorchAbi torch_abi;

}  // namespace mta
