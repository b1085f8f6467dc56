// The extension's interface to torch's stable C functions and Python objects. It resolves them by name on import, so it
// needs neither torch's headers nor its C++ ABI, and one binary works with every release.
#pragma once

#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <cstdio>
#include <string>
#include <utility>

#include "table.h"

namespace mta {

namespace py = pybind11;

// Takes ownership of the result of a Python C function, and throws if that function has failed.
inline py::object steal_result(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline PyObject* intern_string(const char* text) {
  return steal_result(PyUnicode_InternFromString(text)).release().ptr();
}

// In the order of Dtype.
constexpr const char* kDtypeNames[] = {"none",  "float32",       "float16",     "bfloat16", "int8",  "uint8", "int16",
                                       "int32", "float8_e4m3fn", "float8_e5m2", "float64",  "int64", "bool"};

// The range of torch releases, as (major, minor), that the test suite has passed on.
using Release = std::pair<int, int>;
constexpr Release kOldestTestedRelease = {2, 11}, kNewestTestedRelease = {2, 16};

// Initialized once, on import, and never released.
class TorchApi {
 public:
  // The tensor argument of the C functions: the address of a pointer to the TensorImpl. See TorchAbi::get_handle.
  using Handle = const u64* const*;

  template <class Result>
  using Getter = int (*)(Handle, Result*);  // Returns 0 on success.

  Getter<int32_t> get_layout, get_device_type, get_device_index, get_dtype;
  Getter<int64_t> get_dim, get_storage_offset, get_storage_size;
  Getter<const int64_t*> get_sizes, get_strides;
  Getter<char*> get_data_ptr, get_const_data_ptr;  // `get_data_ptr` materializes copy-on-write storage.
  int32_t strided, cpu, cuda, complex64;
  // Indexed by torch's dtype code. An unsupported dtype has an itemsize of 1.
  struct {
    Dtype dtype = Dtype::none;
    u8 itemsize = 1;
  } dtypes[256];

  PyTypeObject *tensor, *parameter;
  py::handle helpers;  // mta.runtime.tensors, for slow paths that are simpler in Python.
  py::handle increment_version;
  py::handle shared_storage_ids, materialize;  // From mta.runtime.copy_on_write.
  PyObject *grad, *is_pinned;

  void initialize(const py::module_& module) {
    version = py::str(module.attr("__version__"));
    tensor = reinterpret_cast<PyTypeObject*>(py::object(module.attr("Tensor")).release().ptr());
    parameter = reinterpret_cast<PyTypeObject*>(py::object(module.attr("nn").attr("Parameter")).release().ptr());
    helpers = py::module_::import("mta.runtime.tensors").release();
    const py::module_ copy_on_write = py::module_::import("mta.runtime.copy_on_write");
    shared_storage_ids = py::object(copy_on_write.attr("shared_storage_ids")).release();
    materialize = py::object(copy_on_write.attr("materialize")).release();
    increment_version = py::object(module.attr("_C").attr("_increment_version")).release();
    grad = intern_string("grad");
    is_pinned = intern_string("is_pinned");
    resolve_functions(module);
  }

  bool is_tested_release() const {
    Release release;
    return std::sscanf(version.c_str(), "%d.%d", &release.first, &release.second) == 2 &&
           kOldestTestedRelease <= release && release <= kNewestTestedRelease;
  }

  [[noreturn]] void throw_not_found(const std::string& description) const {
    const auto format = [](Release each) { return std::to_string(each.first) + "." + std::to_string(each.second); };
    throw py::import_error("fused-optim cannot find " + description + " in torch " + version +
                           "; it is tested with torch " + format(kOldestTestedRelease) + " to " +
                           format(kNewestTestedRelease));
  }

 private:
  std::string version;

  void resolve_functions(const py::module_& module) {
    const py::bytes path = py::module_::import("os").attr("fsencode")(module.attr("_C").attr("__file__"));
    void* const library = dlopen(std::string(path).c_str(), RTLD_LAZY | RTLD_NOLOAD);
    const auto resolve = [&](auto& function, const std::string& name, const std::string& prefix = "aoti_torch_") {
      void* const address = dlsym(library, (prefix + name).c_str());
      if (!address) throw_not_found("the C function " + prefix + name);
      function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(address);
    };
    const auto get_constant = [&](const std::string& name) {
      int32_t (*function)();
      resolve(function, name);
      return function();
    };
    resolve(get_layout, "get_layout");
    resolve(get_device_type, "get_device_type");
    resolve(get_device_index, "get_device_index");
    resolve(get_dtype, "get_dtype");
    resolve(get_dim, "get_dim");
    resolve(get_storage_offset, "get_storage_offset");
    resolve(get_storage_size, "get_storage_size");
    resolve(get_sizes, "get_sizes");
    resolve(get_strides, "get_strides");
    resolve(get_data_ptr, "get_data_ptr");
    resolve(get_const_data_ptr, "get_const_data_ptr", "torch_");
    size_t (*get_element_size)(int32_t dtype);
    resolve(get_element_size, "dtype_element_size");
    strided = get_constant("layout_strided");
    cpu = get_constant("device_type_cpu");
    cuda = get_constant("device_type_cuda");
    complex64 = get_constant("dtype_complex64");
    const auto add_dtype = [&](int32_t code, Dtype dtype) { dtypes[code] = {dtype, u8(get_element_size(code))}; };
    for (size_t i = 1; i < std::size(kDtypeNames); ++i)
      add_dtype(get_constant(std::string("dtype_") + kDtypeNames[i]), Dtype(i));
    add_dtype(complex64, Dtype::float32);
  }
};

inline TorchApi torch;

inline bool is_plain(PyObject* object) { return Py_TYPE(object) == torch.tensor || Py_TYPE(object) == torch.parameter; }

}  // namespace mta
